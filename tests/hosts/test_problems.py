import pytest

from tests import slips
from tests.helpers import batches
from tests.hosts import loops


@pytest.mark.parametrize("slip", slips.SLIPS)
@pytest.mark.parametrize("host", loops.HOSTS)
def test_each_kind_in_each_host(host, slip, monkeypatch):
    monkeypatch.setattr(loops, "batches", lambda count: batches(40 if slip in (slips.stalled, slips.nothing) else 8))
    slip(monkeypatch, model := loops.Model())
    slips.assert_found(host(model, {"every_n_steps": 16, "independent_samples": True}), slip)
