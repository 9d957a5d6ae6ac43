from functools import partial

import pytest

from tests.devices.kit import PRECISIONS, on_gpu
from tests.helpers import assert_passes
from tests.test_zoo import FLOAT32_ONLY, assert_located, train
from tests.zoo.faults import CASES
from tests.zoo.healthy import HEALTHY


def wherever_it_trains(cases):
    pairs = [(case, p) for case in cases for p in PRECISIONS if "16" not in p or case.name not in FLOAT32_ONLY]
    pairs = [(case, p) for case, p in pairs if (case.name, p) != ("complex_filter", "16-mixed")]  # no scaler takes it
    return pytest.mark.parametrize(("case", "precision"), pairs, ids=lambda value: getattr(value, "name", value))


@wherever_it_trains(HEALTHY)
def test_correct_models_pass(case, precision):
    run = train(case.build, case, **on_gpu(precision))
    assert_passes(run, at_least=2)
    assert all(bool(report.cuts) == case.cut for report in run.reports)


@wherever_it_trains(CASES)
def test_faults_are_located_and_their_twins_pass(case, precision):
    assert_passes(train(partial(case.build, False), case, **on_gpu(precision)), at_least=2)
    assert_located(train(partial(case.build, True), case, **on_gpu(precision)), case)
