"""A quick run of the random models. ``make fuzz`` runs thousands."""

import pytest

from tests.fuzz.trial import CRASH, FALSE_ALARM, HARM, MISSED, trial


@pytest.mark.parametrize("seed", [*range(40), 2135, 2427, 100027])  # the last have 16-bit noise around a true zero
def test_a_random_model_is_left_alone_and_its_faulty_twin_does_not_pass(seed):
    result = trial(seed)
    assert not result.outcomes & {FALSE_ALARM, HARM, CRASH, MISSED}, str(result)
