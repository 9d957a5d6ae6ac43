"""Differences through code that does not run in float64.

A short step would vanish in its rounding. So it takes a much longer one of its own, and scales the response back down.
"""

from collections.abc import Callable, Iterable
from math import sqrt

import torch
from torch import Tensor

from gradguard.constants import HUGE, KERNEL_STEP, KINK, TARGET
from gradguard.errors import Abort
from gradguard.tape.operators import Arguments, Results
from gradguard.tensors import EPSILON, at_least_float32, is_dense, map_tensors, tensors_in


def by_long_steps(
    run: Callable[[Arguments], Results],
    arguments: Arguments,
    differences: dict[int, Tensor],
    stride: float,
    epsilon: float | None = None,
    *,
    is_doubted: bool = False,
) -> Results:
    """``epsilon`` is that of the rounding inside ``run``, if its results do not show it.

    ``is_doubted`` is for an error bar. An output entry that stands still is then given a change of its last digit, and
    a whole output that stands still one of the arguments' last digit, since terms may have cancelled.
    """
    moving = [tensor for tensor in tensors_in(arguments) if id(tensor) in differences]

    def at(multiple: Tensor | float) -> Results:
        def moved(tensor: Tensor) -> Tensor:
            if (change := differences.get(id(tensor))) is None:
                return tensor.clone()
            wide = at_least_float32(tensor)  # a 16-bit weight would round the step away
            return (wide + multiple * change.nan_to_num(0, 0, 0)).to(wide.dtype)

        return run(map_tensors(moved, arguments))

    here = at(0.0)
    floats = [isinstance(out, Tensor) and out.dtype in EPSILON for out in here]
    if not (moving and any(floats)):
        return [None] * len(here)
    epsilon = epsilon or max(EPSILON[out.dtype] for out, is_float in zip(here, floats, strict=True) if is_float)
    size = torch.stack([_relative_size(differences[id(tensor)], tensor) for tensor in moving]).max()
    gain = stride * KERNEL_STEP * sqrt(sqrt(epsilon)) / torch.where(size > 0, size, 1)
    found: Results = []
    for out, is_float, *samples in zip(here, floats, *(at(k * gain) for k in (-2, -1, 1, 2)), strict=True):
        if is_float and any(sample.shape != out.shape for sample in samples):
            raise Abort("the output of a kernel changes shape with its input")
        values = [at_least_float32(each) for each in (out, *samples)] if is_float else []
        slope = _slope(values[0], values[1:], epsilon, prefers_steep=stride > 0) if is_float else None
        if slope is not None and is_doubted:
            fine = min(epsilon, EPSILON[torch.float32])
            digits = torch.where(slope.any(), fine * values[0].nan_to_num(0, 0, 0), last_digit(moving, fine))
            slope = torch.where(slope == 0, digits.masked_fill_(digits.abs() > fine * HUGE, 0), slope)
        found.append(None if slope is None else slope / gain)
    return found


def last_digit(tensors: Iterable[Tensor], epsilon: float) -> Tensor | float:
    """Of their largest entries, masks aside."""
    sizes = (at_least_float32(t).abs().nan_to_num(0, 0, 0) for t in tensors if is_dense(t) and t.numel())
    return epsilon * sum(size.masked_fill_(size > HUGE, 0).max() for size in sizes)


def _relative_size(change: Tensor, values: Tensor) -> Tensor:
    moved = torch.linalg.vector_norm(change.nan_to_num(0, 0, 0))
    scale = torch.linalg.vector_norm(torch.where(change != 0, at_least_float32(values), 0).nan_to_num(0, 0, 0))
    return moved / torch.where(scale > 0, scale, max(change.numel(), 1) ** 0.5 * TARGET)  # type: ignore[no-any-return]


def _slope(here: Tensor, samples: list[Tensor], epsilon: float, *, prefers_steep: bool) -> Tensor:
    """The slope of each output entry from its values at -2, -1, 1 and 2 steps, on the side that has no kink.

    Right on a kink either side is true. One pass takes the steep ones, and that for its error bar the gentle ones.
    """
    far_left, left, right, far_right = (sample - here for sample in samples)
    magnitude = here.abs().nan_to_num(0, 0, 0)
    rounding = 2 * epsilon * (magnitude + magnitude.mean())
    bends = [bend.abs().nan_to_num(torch.inf) for bend in (far_left - 2 * left, left + right, far_right - 2 * right)]
    near = (right - left) / 2
    central = near + (near - (far_right - far_left) / 4) / 3  # Richardson's extrapolation
    central = torch.where(torch.maximum(bends[0], bends[2]) > KINK * (bends[1] + rounding), near, central)
    behind, ahead = far_left / 2 - 2 * left, 2 * right - far_right / 2
    straightest = KINK * (torch.minimum(bends[0], bends[2]) + rounding)
    kinked, both_straight = bends[1] > straightest, torch.maximum(bends[0], bends[2]) <= straightest
    is_behind = torch.where(both_straight, (behind.abs() > ahead.abs()) == prefers_steep, bends[0] < bends[2])
    one_sided = torch.where(is_behind, behind, ahead)
    return torch.where(kinked, one_sided, central).nan_to_num(0, 0, 0)
