"""A quick run of the random models. ``make fuzz`` runs thousands."""

import pytest

from tests.fuzz.trial import CRASH, FALSE_ALARM, HARM, MISSED, trial

NOISE_AROUND_A_ZERO = [2135, 2427, 100027, 1100134]
ROUNDING_INSIDE_A_KERNEL = [201280, 201781, 401060]
DRAWS_THAT_FOLLOW_A_LAYOUT = [201242]
LOST_IN_16_BITS = [200003, 200667, 1100151]
A_HELPER_USED_OFTEN = [600109]
A_SOLVER_THAT_ONE_DIRECTION_HIDES = [3300385]
A_SOLVER_THAT_STALLS_IN_16_BITS = [3400569]
AN_ESTIMATE_THAT_CANCELS_ON_THE_WAY = [3400409]
A_FAULT_THAT_A_FRESH_DIRECTION_MISSES = [3401508]
A_SLIGHT_FAULT_THAT_CANCELLATION_MAGNIFIES = [3500052]
A_STEEP_CURVE_THAT_LOOKS_FLAT = [3600665]
A_MISSING_GRADIENT_OF_A_SLIGHT_LOSS = [3401075]
ON_A_JUMP_OR_BESIDE_A_KERNEL = [3400505, 3_200_049, 3100233, 3000009, 3000065]


@pytest.mark.slow
@pytest.mark.parametrize(
    "seed",
    [
        *range(40),
        *range(41, 56, 8),  # the rest of the lookalikes
        *NOISE_AROUND_A_ZERO,
        *ROUNDING_INSIDE_A_KERNEL,
        *DRAWS_THAT_FOLLOW_A_LAYOUT,
        *LOST_IN_16_BITS,
        *A_HELPER_USED_OFTEN,
        *A_SOLVER_THAT_ONE_DIRECTION_HIDES,
        *A_SOLVER_THAT_STALLS_IN_16_BITS,
        *AN_ESTIMATE_THAT_CANCELS_ON_THE_WAY,
        *A_FAULT_THAT_A_FRESH_DIRECTION_MISSES,
        *A_STEEP_CURVE_THAT_LOOKS_FLAT,
        *A_MISSING_GRADIENT_OF_A_SLIGHT_LOSS,
        *A_SLIGHT_FAULT_THAT_CANCELLATION_MAGNIFIES,
        *ON_A_JUMP_OR_BESIDE_A_KERNEL,
    ],
)
def test_a_random_model_is_left_alone_and_its_faulty_twin_does_not_pass(seed):
    result = trial(seed)
    assert not result.outcomes & {FALSE_ALARM, HARM, CRASH, MISSED}, str(result)


@pytest.mark.slow
def test_a_kernel_whose_imbalance_is_within_its_error_bar_is_named_if_no_other_has_one():
    assert not (result := trial(3500000)).wrong, str(result)
