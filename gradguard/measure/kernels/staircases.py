"""Find the operands in which a kernel is a staircase, and so needs a surrogate for a derivative.

A continuous function is, on average, as steep nearby as it is over a long way. A staircase is flat at every point, and
rises all the same.
"""

from collections.abc import Iterator
from math import inf
from typing import Any

import torch
from torch import Tensor

from gradguard import _torch
from gradguard.constants import HUGE
from gradguard.measure.kernels.trial import Trial, norm
from gradguard.replay.traits import traits_of
from gradguard.tape import rounding
from gradguard.tensors import EPSILON, at_least_float32, is_coarse, tensors_in

FLAT = 0.15
"""Of its steepness over a long way, a staircase has less than this at any point."""
CLEAR = 4
"""Roundings by which a change stands clear of rounding."""
LARGEST_EXPONENT = 88
"""Float32 overflows beyond it, so a larger logit is a mask."""


def flat_operands(trial: Trial) -> list[int]:
    """Those in which the backward follows the staircase's trend. The draws are held, as in every launch."""
    launcher = trial.launcher.finest() if trial.launcher.kernel.opaque else trial.launcher.in_float32()
    trial, dtypes = trial.through(launcher), _Dtypes(launcher.epsilon)
    with dtypes:
        leaves, outputs = launcher.traced(trial.operands)
    cotangents = [trial.pattern(out) if out.requires_grad else None for out in outputs]
    here = _joined(outputs, cotangents)  # before a backward can overwrite them
    gradients = trial.gradients(launcher.backward(leaves, outputs, cotangents))
    ways = {i: _Way(trial, i, g, cotangents, here, dtypes.coarsest) for i, g in gradients.items() if g.any()}
    return [i for i, way in ways.items() if way.rise > 0 and way.is_flat()]


def lack_of_additivity(trial: Trial) -> float:
    """A backward is linear in its upstream gradient. That of a solver is so only up to the solver's tolerance."""
    first, second = ([None if given is None else trial.pattern(given) for given in trial.cotangents] for _ in range(2))
    both = [None if a is None or b is None else a + b for a, b in zip(first, second, strict=True)]
    one, other, total = (trial.gradients(trial.launcher.gradients(trial.operands, c)) for c in (first, second, both))
    return max((float(norm(g + other[i] - total[i]) / norm(g)) for i, g in one.items() if g.any()), default=0.0)


class _Dtypes(_torch.DispatchMode):
    """A cast to 16 bits, or a product in TF32, is a staircase too, and no more than rounding."""

    def __init__(self, epsilon: float) -> None:
        super().__init__()
        self.coarsest = epsilon

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name, floats = traits_of(func).name, (out for out in tensors_in(result) if out.dtype in EPSILON)
        made = (rounding.format_of(name, out.dtype, out.device) for out in floats)
        self.coarsest = max([self.coarsest, *map(rounding.epsilon, made)])
        return result


class _Way:
    """A move of one operand with the signs of its gradient."""

    def __init__(
        self, trial: Trial, index: int, gradient: Tensor, cotangents: list[Tensor | None], here: Tensor, epsilon: float
    ) -> None:
        self._trial, self._index, self._cotangents = trial, index, cotangents
        self._origin = at_least_float32(trial.operands[index])
        size = float(norm(torch.where(self._origin.abs() < HUGE, self._origin, 0))) / self._origin.numel() ** 0.5 or 1.0
        self._is_probability = trial.launcher.kernel.draws and bool(((self._origin >= 0) & (self._origin <= 1)).all())
        self._signs, self._epsilon = size * gradient.sign(), epsilon
        self._move = self._signs * _sets_no_scale(self._origin)
        weights = torch.cat([cotangent.flatten() for cotangent in cotangents if cotangent is not None])
        self.rise = self.steepness = 0.0
        for length in (0.5, 2, 8, 32):  # until many entries have crossed a step
            change = (self._at(self._origin + length * self._move) - self._at(self._origin - length * self._move)) / 2
            self._length, self.rise, self.steepness = (
                length,
                float((weights * change).sum()),
                float(norm(change)) / length,
            )
            if self.steepness and (change != 0).float().mean() >= FLAT * (self._move != 0).float().mean():
                break
        # Near a pole the long way is steeper than any point of it. The backward says what slope to expect.
        claimed = self._length * float((gradient * self._move).sum())
        self.steepness *= min(1.0, max(claimed / self.rise, 1 / CLEAR**2)) if self.rise > 0 else 1.0
        # A short step has to stand clear of the rounding of both the operand and the outputs.
        self._step = CLEAR * (epsilon if is_coarse(epsilon) else CLEAR * EPSILON[torch.float32])
        self._step *= max(1.0, float(norm(here)) / (self.steepness or inf))
        # A sum such as a confident loss is what is left of terms that cancel, and those round as its operand does.
        terms = min(size, LARGEST_EXPONENT) * here.numel() ** 0.5 if here.numel() < gradient.numel() else 0.0
        self._least_step = CLEAR * CLEAR * EPSILON[torch.float32] * terms / (self.steepness or inf)
        self._step, self._rising = max(self._step, self._least_step), int(change.count_nonzero())

    def is_flat(self) -> bool:
        is_clear = bool(self.steepness) and max(self._least_step, self._step / CLEAR**2) < self._length
        return is_clear and all(slope < FLAT * self.steepness for slope in self._slopes())

    def _slopes(self) -> Iterator[float]:
        """Where it stands, along the way, far to each side, and close to zero, where a saturated function is steep."""
        yield self._slope(self._origin + self._step * self._move, 1.0)  # 16-bit values often lie right on a jump
        for _ in range(2):
            yield self._slope(
                self._origin + self._length * self._signs * (2 * self._trial.uniform(self._move) - 1), 1.0
            )
        for side in (1, -1):  # a rectifier's few active entries are the largest, which no step here moves
            yield self._slope(self._origin + side * max(self._length, 2) * self._signs.abs(), 1.0)
        yield self._slope(1e-4 * self._origin, 1e-4)

    def _slope(self, point: Tensor, scale: float) -> float:
        """Only outputs count that change twice as much over twice the step. The others have jumped."""
        step, move = self._step * scale, self._signs * _sets_no_scale(point)
        here = self._at(point)
        near, far = (self._at(point + times * step * move) for times in (1, 2))
        change = near - here
        is_smooth = (far - near - change).abs() <= change.abs() / 2
        has_jumped = ~is_smooth & ((far - here).abs() > CLEAR * self._epsilon * here.abs())
        has_jumped &= (near != here) & (far != near)  # a stair has a tread, even if all outputs take it together
        if scale == 1 and has_jumped.sum() > self._rising / 2:
            return inf  # a staircase jumps only here and there
        return float(norm(change * is_smooth)) / step

    def _at(self, values: Tensor) -> Tensor:
        values = values.clamp(EPSILON[torch.float32], 1) if self._is_probability else values
        operands = [values if i == self._index else operand for i, operand in enumerate(self._trial.operands)]
        return _joined(self._trial.launcher.outputs(operands), self._cotangents)


def _joined(outputs: list[Tensor], cotangents: list[Tensor | None]) -> Tensor:
    pairs = zip(outputs, cotangents, strict=True)
    return torch.cat(
        [at_least_float32(out.detach()).nan_to_num(0, 0, 0).flatten() for out, weight in pairs if weight is not None]
    )


def _sets_no_scale(values: Tensor) -> Tensor:
    """A quantiser's grid may follow the largest entry of each group, which is never one between its neighbours."""
    rows = torch.atleast_1d(values)
    between, by_size = ((form - form.roll(1, -1)) * (form - form.roll(-1, -1)) < 0 for form in (rows, rows.abs()))
    inside = (rows < rows.amax(-1, keepdim=True)) & (rows > rows.amin(-1, keepdim=True))  # in case rows are short
    free = next((each for each in (between & by_size, inside) if each.sum() >= 4), torch.ones_like(inside))
    return free.view(values.shape)
