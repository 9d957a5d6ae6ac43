"""A kernel's backward against differences of its own forward, in its own dtype.

Each entry moves by a share of itself, so it keeps its sign and a zero stays where it is. The steps are long, to stand
clear of the rounding of the outputs. They are read back after rounding, so that of the operands does not matter.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import product
from math import hypot, inf, isfinite
from statistics import mean, stdev
from typing import NamedTuple

import torch
from torch import Tensor

from gradguard.constants import DIRECTIONS, HUGE, KERNEL_TARGET, KERNEL_TOLERANCE, MARGIN, TOLERANCE
from gradguard.measure.kernels.trial import Answer, Trial, norm
from gradguard.measurement import Gap
from gradguard.tensors import EPSILON, at_least_float32, is_coarse, rms

Move = Mapping[int, Tensor]
"""For some operands, by how much each entry moves to either side."""


class _Difference(NamedTuple):
    rise: Tensor
    made: dict[int, Tensor]
    """The move as it was after rounding."""
    grain: Tensor
    """The last digits of the outputs that changed, as a share of their changes."""
    bend: Tensor
    """How far the mean of both sides lies from the middle."""


class _Terrain:
    """The kernel around its operands. All figures stay on the device."""

    def __init__(self, trial: Trial) -> None:
        self.trial, launcher = trial, trial.launcher
        outputs, self.gradients = trial.traced()
        self._weights = {
            i: torch.where(out.isfinite(), cotangent, 0).float()
            for i, (out, cotangent) in enumerate(zip(outputs, trial.cotangents, strict=True))
            if cotangent is not None and out.requires_grad
        }
        self._middle = {i: outputs[i].detach() for i in self._weights}
        terms = [norm(weight * outputs[i].detach().nan_to_num(0, 0, 0)) for i, weight in self._weights.items()]
        self.size, self._epsilon = norm(torch.stack(terms)), max(EPSILON[outputs[i].dtype] for i in self._weights)
        self.rounding = self._epsilon / 4 * self.size
        """Of the outputs' product with the upstream gradient."""
        change = 2 * self.rounding / (KERNEL_TOLERANCE if is_coarse(launcher.epsilon) else TOLERANCE)
        self.values = {i: at_least_float32(trial.operands[i]) for i in self.gradients}
        self.extents = {i: _extent(x, change / launcher.step / norm(self.gradients[i])) for i, x in self.values.items()}
        self.reaches = {i: norm(gradient * self.extents[i]) for i, gradient in self.gradients.items()}
        self.steps = {
            i: (change / reach).nan_to_num(inf).clamp(launcher.step / 2, 2 * launcher.step)
            for i, reach in self.reaches.items()
        }

    def at_random(self, i: int) -> Tensor:
        return self.steps[i] * self.extents[i] * self.trial.pattern(self.values[i]).sign()

    def along(self, i: int, gain: float = 4) -> Tensor:
        """With the gradient's signs the changes add up, so a few entries give ``gain`` times the usual change."""
        slope, least = self.gradients[i] * self.extents[i], self.trial.launcher.step / 2
        share = gain * self.steps[i] * self.reaches[i] / slope.abs().sum()
        chosen = self.trial.uniform(slope) * least < share
        return share.nan_to_num(0).clamp(min=least).minimum(self.steps[i]) * self.extents[i] * slope.sign() * chosen

    def _moved(self, move: Move, times: float) -> list[Tensor]:
        operands = enumerate(self.trial.operands)
        return self.trial.launcher.narrow([self.values[i] + times * move[i] if i in move else x for i, x in operands])

    def read(self, move: Move, times: float = 1.0) -> _Difference:
        right, left = self._moved(move, times), self._moved(move, -times)
        more, less = (self.trial.launcher.outputs(side) for side in (right, left))
        sums = []
        for i, weight in self._weights.items():
            rises = torch.where(weight != 0, weight * (at_least_float32(more[i]) - less[i]), 0)
            changed = torch.where(rises != 0, weight * more[i], 0)
            bends = torch.where(weight != 0, weight * (at_least_float32(more[i]) - self._middle[i]), 0) - rises / 2
            sums.append(torch.stack([rises.sum(), rises.abs().sum(), changed.abs().sum(), bends.sum()]))
        rise, changes, sizes, bend = torch.stack(sums).sum(0)
        made = {i: (at_least_float32(right[i]) - left[i]).nan_to_num(0, 0, 0) / 2 for i in move}
        return _Difference(rise / 2, made, (self._epsilon * sizes / changes).nan_to_num(1), bend)

    def on_both_sides(self, move: Move, times: float = 1.0) -> dict[int, Tensor]:
        """The mean of the backward's gradients there."""
        launch, cotangents = self.trial.launcher.gradients, self.trial.cotangents
        right, left = (self.trial.gradients(launch(self._moved(move, t), cotangents)) for t in (times, -times))
        return {i: (right[i] + left[i]) / 2 for i in move}

    def against_backward(self, move: Move, *, curved: bool) -> tuple[Tensor, Tensor, Tensor]:
        """The central difference, what the backward makes of the same move, and any bend that is left out of that."""
        rise, made, _, bend = self.read(move)
        ends = self.on_both_sides(move) if curved else self.gradients
        expected = torch.stack([(_simpson(self.gradients[i], ends[i], 1) * made[i]).sum() for i in move]).sum()
        return rise, expected, bend * (not curved)


def _simpson(middle: Tensor, ends: Tensor, share: float) -> Tensor:
    """The mean of a parabola over this share of the way to both ends. It takes curvature out of a long step."""
    return middle + (ends - middle) * (share * share / 3)


def _extent(values: Tensor, of_zeros: Tensor) -> Tensor:
    """A mask does not move. A tensor of zeros has no size of its own."""
    extent = values.abs().nan_to_num(0, 0, 0)
    return torch.where(extent.amax() > 0, torch.where(extent < HUGE, extent, 0), of_zeros.nan_to_num(1).clamp(max=1))


def quickly(trial: Trial, *, curved: bool = False) -> dict[int, Answer]:
    """All operands at once along random signs, and each on its own along its gradient."""
    terrain = _Terrain(trial)
    read = partial(terrain.against_backward, curved=curved)
    readings = [read({i: terrain.at_random(i) for i in terrain.steps}) for _ in range(DIRECTIONS)]
    misfit = norm(torch.stack([rise - expected for rise, expected, _ in readings])) / DIRECTIONS**0.5
    common = misfit, terrain.rounding, terrain.size
    return {
        i: Answer([*common, step, terrain.reaches[i], *read({i: terrain.along(i)})], _quick_gap)
        for i, step in terrain.steps.items()
    }


def _quick_gap(
    misfit: float, rounding: float, size: float, step: float, reach: float, rise: float, expected: float, bend: float
) -> Gap | None:
    """Curvature could cancel a fault. Its share of the rise is taken to be that of an exponential with this bend."""
    curvature = 2 / 3 * (bend / rise) * (bend / rise) if rise else 0.0
    along = _Reading(rise, expected, hypot(rounding / 2**0.5, curvature * rise))
    return _gap(reach, size, along, misfit / step, hypot(rounding / step / DIRECTIONS**0.5, curvature * reach))


class _Reading(NamedTuple):
    rise: float
    expected: float
    error: float
    slant: float = 0.0
    """A further error with a sign, which repeats need not average out."""
    lost: float = 0.0
    """What the outputs' rounding may have swallowed. Repeats never average that out."""

    @property
    def bias(self) -> float:
        return abs(self.slant) + self.lost


def _gap(reach: float, size: float, along: _Reading, misfit: float, error: float) -> Gap | None:
    """In the units of the outputs' product with the upstream gradient, when every entry moves by its own size."""
    if not along.expected:
        return Gap(misfit, reach, hypot(reach, misfit), 1.0, error, yardstick=0.0 if reach else size) if size else None
    ratio, length_error = along.rise / along.expected, reach * along.error / abs(along.expected)
    lengthwise = abs(1 - ratio) * reach
    across = max(0.0, misfit * misfit - (2 * lengthwise) ** 2) ** 0.5 if misfit > MARGIN * error else 0.0
    true = hypot(ratio * reach, across)
    if lengthwise > max(misfit / 2, MARGIN * length_error):
        misfit, error = lengthwise, length_error
    return Gap(misfit, reach, true, ratio, error, length_error=length_error)


def carefully(trial: Trial) -> dict[int, Answer]:
    terrain = _Terrain(trial)
    return {i: Answer((), partial(lambda gap: gap, _careful_gap(terrain, i))) for i in terrain.steps}


def _careful_gap(terrain: _Terrain, i: int) -> Gap | None:
    """Rows without any gradient are also read on their own, where no other row's kinks can hide a lost one."""

    def the_best_way(draws: Iterable[Callable[[], Tensor]], shortest: float = 1.0) -> list[_Reading]:
        def share_of_error(way: tuple[Callable[[], Tensor], float]) -> float:
            moves = [way[1] * way[0]() for _ in range(2)]
            readings = [_read_carefully(terrain, i, move) for move in moves]
            error = rms(hypot(reading.error / (2 * DIRECTIONS) ** 0.5, reading.bias) for reading in readings)
            return error / (float((terrain.gradients[i] * moves[0]).abs().sum()) or way[1])

        draw, length = min(product(draws, (0.5**halvings for halvings in range(DIRECTIONS))), key=share_of_error)
        lengths = [length, shortest * length] * DIRECTIONS
        return [_Reading(*(figure / k for figure in _read_carefully(terrain, i, k * draw()))) for k in lengths]

    def misfit_in(entries: Tensor | float) -> tuple[float, float]:
        readings, step = the_best_way([lambda: entries * terrain.at_random(i)]), float(terrain.steps[i])
        return rms(r.rise - r.expected for r in readings) / step, rms(hypot(r.error, r.bias) for r in readings) / step

    # A fault is the same at any length, and the luck of a few kinks is not.
    aligned = the_best_way((partial(terrain.along, i, gain) for gain in (16, 100)), shortest=0.5)
    rises, expected, errors, slants, lost = zip(*aligned, strict=True)
    long, short = (sum(rises[half::2]) - sum(expected[half::2]) for half in range(2))
    along = _Reading(sum(rises), sum(expected), hypot(*errors, abs(sum(slants)) + sum(lost), long - short))
    misfits, idle = [misfit_in(1)], (torch.atleast_1d(terrain.gradients[i]) == 0).all(-1, keepdim=True)
    if idle.any() and not idle.all():
        misfits += [(misfit, error) for misfit, error in [misfit_in(idle)] if misfit > MARGIN * error]
    misfit, error = max(misfits, key=lambda pair: pair[0] - MARGIN * pair[1])
    return _gap(float(terrain.reaches[i]), float(terrain.size), along, misfit, error)


def _along_the_way(terrain: _Terrain, i: int, move: Tensor) -> tuple[Tensor, Tensor]:
    """The backward's mean at both ends of a move, and its fourth difference times the move."""
    ends, halfway = (terrain.on_both_sides({i: move}, times)[i] for times in (1, 0.5))
    return ends, ((ends - 4 * halfway) / 3 + terrain.gradients[i]) * move


def _read_carefully(terrain: _Terrain, i: int, move: Tensor) -> _Reading:
    """The backward's fourth difference shows kinks and its own rounding, and repeats the rounding of the forward.

    A jump in the forward shows as another misfit at half the length.
    Outputs that change by only a few last digits may all be rounded the same way, which could explain any misfit.
    """
    middle, share_moved = terrain.gradients[i], 1.0
    ends, rough = _along_the_way(terrain, i, move)
    if (kinked := rough.abs() > KERNEL_TARGET * (middle * move).abs().sum() / move.count_nonzero()).any():
        whole, move = norm(middle * move), move.masked_fill(kinked, 0)  # the entries that cross a kink stay behind
        share_moved = float(norm(middle * move) / whole) if whole else 1.0
        ends, rough = _along_the_way(terrain, i, move)
    rises, expected, grains = [], [], []
    for times in (0.5, *(terrain.trial.noise.choices.uniform(0.75, 1) for _ in range(DIRECTIONS))):
        rise, made, grain, _ = terrain.read({i: move}, times)
        rises.append(float(rise) / times)
        expected.append(float((_simpson(middle, ends, times) * made[i]).sum()) / times)
        grains.append(float(grain))
    halfway, *misfits = (rise - other for rise, other in zip(rises, expected, strict=True))
    rises, expected, grains = rises[1:], expected[1:], grains[1:]
    if not (share_moved and isfinite(sum(misfits, halfway))):
        return _Reading(0.0, 0.0, inf)
    scatter = max(stdev(misfits), float(terrain.rounding) / 2**0.5) / DIRECTIONS**0.5
    jump = max(0.0, abs(halfway - mean(misfits)) - MARGIN * float(terrain.rounding))
    lost = min(abs(mean(misfits)), mean(grains) * abs(mean(expected))) if mean(grains) > 1 / MARGIN else 0.0
    figures = mean(rises), mean(expected), hypot(scatter, jump, float(norm(rough))), float(rough.sum()), lost
    return _Reading(*(figure / share_moved for figure in figures))  # as if all entries had moved
