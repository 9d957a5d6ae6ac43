"""A kernel's backward against differences of its own forward, in its own dtype.

Each entry moves by a share of itself, so it keeps its sign and a zero stays where it is. The steps are long, to stand
clear of the rounding of the outputs. They are read back after rounding, so that of the operands does not matter.
"""

from collections.abc import Mapping
from functools import partial
from math import hypot, inf, isfinite
from statistics import mean, stdev
from typing import NamedTuple

import torch
from torch import Tensor

from gradguard.constants import DIRECTIONS, DRIFT, HUGE, KERNEL_TOLERANCE, MARGIN, TOLERANCE
from gradguard.measurement import Gap
from gradguard.methods.kernels.trial import Answer, Trial, norm
from gradguard.replay.launcher import backward_through
from gradguard.tensors import EPSILON, is_coarse, rms

Move = Mapping[int, Tensor]
"""For some operands, by how much each entry moves to either side."""


class _Terrain:
    """The kernel around its operands. All figures stay on the device."""

    def __init__(self, trial: Trial) -> None:
        self.trial, launcher = trial, trial.launcher
        leaves, _, outputs = launcher.traced(trial.operands)
        self._weights = {
            i: torch.where(out.isfinite(), cotangent, 0).float()
            for i, (out, cotangent) in enumerate(zip(outputs, trial.cotangents, strict=True))
            if cotangent is not None and out.requires_grad
        }
        terms = [norm(weight * outputs[i].detach().nan_to_num(0, 0, 0)) for i, weight in self._weights.items()]
        self.size = norm(torch.stack(terms))
        self.rounding = max(EPSILON[outputs[i].dtype] for i in self._weights) / MARGIN * self.size
        """Of the outputs' product with the upstream gradient."""
        self.gradients = trial.gradients(backward_through(leaves, outputs, trial.cotangents))
        self.values = {i: trial.operands[i].float() for i in self.gradients}
        self.extents = {i: _extent(values) for i, values in self.values.items()}
        self.reaches = {i: norm(gradient * self.extents[i]) for i, gradient in self.gradients.items()}
        change = 2 * self.rounding / (KERNEL_TOLERANCE if is_coarse(launcher.epsilon) else TOLERANCE)
        self.steps = {
            i: (change / reach).nan_to_num(inf).clamp(launcher.step / 2, 2 * launcher.step)
            for i, reach in self.reaches.items()
        }

    def at_random(self, i: int) -> Tensor:
        return self.steps[i] * self.extents[i] * self.trial.pattern(self.values[i]).sign()

    def along(self, i: int) -> Tensor:
        """With the gradient's signs the changes add up, so a few entries and a short step are enough."""
        slope, least = self.gradients[i] * self.extents[i], self.trial.launcher.step / 2
        share = MARGIN * self.steps[i] * self.reaches[i] / slope.abs().sum()
        chosen = (DRIFT * self.trial.pattern(slope)).frac().abs() * least < share
        return share.nan_to_num(0).clamp(min=least).minimum(self.steps[i]) * self.extents[i] * slope.sign() * chosen

    def _moved(self, move: Move, times: float) -> list[Tensor]:
        operands = enumerate(self.trial.operands)
        return self.trial.launcher.narrow([self.values[i] + times * move[i] if i in move else x for i, x in operands])

    def read(self, move: Move, times: float = 1.0) -> tuple[Tensor, dict[int, Tensor]]:
        """The central difference, and the move as it was after rounding."""
        right, left = self._moved(move, times), self._moved(move, -times)
        more, less = (self.trial.launcher.outputs(side) for side in (right, left))
        rises = [torch.where(w != 0, w * (more[i].float() - less[i]), 0).sum() for i, w in self._weights.items()]
        return torch.stack(rises).sum() / 2, {i: (right[i].float() - left[i]).nan_to_num(0, 0, 0) / 2 for i in move}

    def against_backward(self, move: Move) -> tuple[Tensor, Tensor]:
        """The central difference, and what the backward makes of the same move."""
        rise, made = self.read(move)
        return rise, torch.stack([(self.gradients[i] * made[i]).sum() for i in move]).sum()

    def gradient_at(self, i: int, move: Tensor, times: float) -> Tensor:
        found = self.trial.launcher.gradients(self._moved({i: move}, times), self.trial.cotangents)
        return self.trial.gradients(found)[i]


def _extent(values: Tensor) -> Tensor:
    """A mask does not move. A tensor of zeros has no size of its own."""
    extent = values.abs().nan_to_num(0, 0, 0)
    return torch.where(extent.amax() > 0, torch.where(extent < HUGE, extent, 0), 1 / DRIFT)


def quickly(trial: Trial) -> dict[int, Answer]:
    """All operands at once along random signs, and each on its own along its gradient."""
    terrain = _Terrain(trial)
    readings = [terrain.against_backward({i: terrain.at_random(i) for i in terrain.steps}) for _ in range(DIRECTIONS)]
    misfit = norm(torch.stack([rise - expected for rise, expected in readings])) / DIRECTIONS**0.5
    common = misfit, terrain.rounding, terrain.size
    return {
        i: Answer([*common, step, terrain.reaches[i], *terrain.against_backward({i: terrain.along(i)})], _quick_gap)
        for i, step in terrain.steps.items()
    }


def _quick_gap(
    misfit: float, rounding: float, size: float, step: float, reach: float, rise: float, expected: float
) -> Gap | None:
    along = _Reading(rise, expected, rounding / 2**0.5)
    return _gap(reach, size, along, misfit / step, rounding / step / DIRECTIONS**0.5)


class _Reading(NamedTuple):
    rise: float
    expected: float
    error: float


def _gap(reach: float, size: float, along: _Reading, misfit: float, error: float) -> Gap | None:
    """In the units of the outputs' product with the upstream gradient, when every entry moves by its own size."""
    if not along.expected:
        return Gap(misfit, reach, hypot(reach, misfit), 1.0, error, yardstick=0.0 if reach else size) if size else None
    ratio, length_error = along.rise / along.expected, reach * along.error / abs(along.expected)
    lengthwise = abs(1 - ratio) * reach
    across = max(0.0, misfit * misfit - (2 * lengthwise) ** 2) ** 0.5 if misfit > MARGIN * error else 0.0
    true = hypot(ratio * reach, across)
    return Gap(max(misfit, lengthwise), reach, true, ratio, max(error, length_error), length_error=length_error)


def carefully(trial: Trial) -> dict[int, Answer]:
    terrain = _Terrain(trial)
    return {i: Answer((), partial(lambda gap: gap, _careful_gap(terrain, i))) for i in terrain.steps}


def _careful_gap(terrain: _Terrain, i: int) -> Gap | None:
    def at_the_best_length(draw: partial[Tensor], count: int) -> list[_Reading]:
        tried = {length: _read_carefully(terrain, i, length * draw()) for length in (1, 1 / MARGIN)}
        best = min(tried, key=lambda length: tried[length].error / length)
        readings = (_read_carefully(terrain, i, best * draw()) for _ in range(count))
        return [_Reading(*(figure / best for figure in reading)) for reading in readings]

    along, step = at_the_best_length(partial(terrain.along, i), 2), float(terrain.steps[i])
    rise, expected = (sum(part) for part in list(zip(*along, strict=True))[:2])
    random = at_the_best_length(partial(terrain.at_random, i), 2 * DIRECTIONS)
    misfit, error = rms(r.rise - r.expected for r in random) / step, rms(r.error for r in random) / step
    total = _Reading(rise, expected, sum(reading.error for reading in along))
    return _gap(float(terrain.reaches[i]), float(terrain.size), total, misfit, error)


def _read_carefully(terrain: _Terrain, i: int, move: Tensor) -> _Reading:
    """The backward is averaged over the whole step, which takes out curvature.

    Its fourth difference is then left with kinks and its own rounding, and repeats show the rounding of the forward.
    """
    middle = terrain.gradients[i]
    ends, halfway = (terrain.gradient_at(i, move, t) + terrain.gradient_at(i, move, -t) for t in (1, 0.5))
    bend, rough = ends / 2 - middle, (ends / 2 - 2 * halfway) / (2 + 1) + middle
    rises, expected = [], []
    for _ in range(DIRECTIONS):
        times = terrain.trial.noise.choices.uniform(1 - 1 / MARGIN, 1)
        rise, made = terrain.read({i: move}, times)
        rises.append(float(rise) / times)
        expected.append(float(((middle + bend * times * times / (2 + 1)) * made[i]).sum()) / times)
    misfits = [rise - other for rise, other in zip(rises, expected, strict=True)]
    if not isfinite(sum(misfits)):
        return _Reading(0.0, 0.0, inf)
    scatter = max(stdev(misfits), float(terrain.rounding) / 2**0.5) / DIRECTIONS**0.5
    return _Reading(mean(rises), mean(expected), hypot(scatter, float(norm(rough * move)), float((rough * move).sum())))
