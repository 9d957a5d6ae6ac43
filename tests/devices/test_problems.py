import pytest

from gradguard import GradGuard
from tests import slips
from tests.devices.kit import on_gpu
from tests.helpers import Net, batches, fit

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("slip", slips.SLIPS)
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])
def test_each_kind(slip, precision, monkeypatch):
    slip(monkeypatch, model := Net())
    fit(model, guard := GradGuard(every_n_steps=16, independent_samples=True), data=batches(18), **on_gpu(precision))
    slips.assert_found(guard, slip)
