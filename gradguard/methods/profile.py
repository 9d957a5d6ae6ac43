"""The sizes of some gradients, and directions in which each of them weighs the same."""

from collections.abc import Collection, Iterable, Mapping
from copy import copy
from dataclasses import dataclass
from statistics import median

from gradguard.constants import DIRECTIONS, FAINT, LEAST_OVERLAP, NEIGHBOURS
from gradguard.methods.directions import AlignedPart, Direction, Fold, Noise, Part, RandomPart
from gradguard.replay.replay import Replay
from gradguard.step.capture import Gradients
from gradguard.tensors import norms, real_entries, to_floats


@dataclass(frozen=True)
class Scaling:
    change: float
    """The change in the loss that each tensor is meant to cause."""
    steps: Mapping[str, float]
    aligned: bool = False
    stride: float = 1.0
    """Scales the local steps of native-dtype kernels."""


class Profile:
    """The sizes of some gradients and of their parameters, over all ranks."""

    def __init__(self, replay: Replay, gradients: Gradients, fold: Fold | None = None) -> None:
        self.gradients, self._replay, self._part = gradients, replay, RandomPart if fold is None else fold.part
        names, peers = list(gradients), replay.peers
        present = {name: g for name, g in gradients.items() if g is not None}
        local = dict(zip(present, norms(present.values()), strict=True))
        squares = peers.sum([local.get(name, 0.0) * local.get(name, 0.0) for name in names])
        self.norm = {name: square**0.5 for name, square in zip(names, squares, strict=True)}
        self.count, self.size = replay.weight_sizes.of(names, peers)
        entries = [self.norm[name] / self.count[name] ** 0.5 for name in names if self.norm[name] > 0]
        self._typical = median(entries) if entries else 0.0
        self._largest = max(self.norm.values(), default=0.0)  # in case most gradients are noise

    def without(self, names: Collection[str]) -> "Profile":
        """The same, with these gradients taken to be zero."""
        other = copy(self)
        other.gradients, other.norm = {**self.gradients, **dict.fromkeys(names)}, self.norm | dict.fromkeys(names, 0.0)
        return other

    def typical(self, name: str) -> float:
        """The norm that this tensor's gradient would have if its entries were of the typical size."""
        return float(max(self._typical * self.count[name] ** 0.5, FAINT * self._largest))

    def is_faint(self, name: str) -> bool:
        return bool(0 < self.norm[name] <= FAINT * self.typical(name))

    def extent(self, name: str, *, aligned: bool = False) -> float:
        """The step that moves a tensor by its own size."""
        return float(self.size[name] * (self.count[name] ** 0.5 if aligned else 1))

    def reaches(self, names: Iterable[str], *, aligned: bool = False) -> list[float]:
        """How much the loss changes when each tensor moves by its own size."""
        return [self.norm[name] * self.extent(name, aligned=aligned) for name in names if self.norm[name] > 0]

    def direction(self, scaling: Scaling, *, signed: bool = True) -> Direction:
        """A fresh direction. Aligned ones get random signs, so that distant faults do not cancel."""
        noise = Noise(self._replay.next_seed())
        if not scaling.aligned:
            return self._random_direction(scaling, noise)
        parts: dict[str, Part] = {}
        signs = _signs(noise, len(scaling.steps))
        for (name, step), sign in zip(scaling.steps.items(), signs, strict=True):
            if (gradient := self.gradients[name]) is not None:
                sign = sign if signed and self._replay.peers.size == 1 else 1
                parts[name] = AlignedPart(gradient, self.norm[name], sign * step)
        return Direction(parts, stride=scaling.stride)

    def _random_direction(self, scaling: Scaling, noise: Noise) -> Direction:
        """Random, except that no gradient lies nearly at right angles to it, and that neighbours pull the same way.

        So a gradient of the wrong size always shows, and the errors of one layer's tensors add up.
        """
        parts = {name: self._part(noise, step) for name, step in scaling.steps.items()}
        pending = {name: g for name in parts if (g := self.gradients[name]) is not None}
        dots: dict[str, float] = {}
        for redraws_left in reversed(range(DIRECTIONS)):
            found = to_floats(parts[name].dot(real_entries(gradient)) for name, gradient in pending.items())
            dots.update(zip(pending, found, strict=True))
            pending = {n: g for n, g in pending.items() if abs(dots[n]) < LEAST_OVERLAP * parts[n].step * self.norm[n]}
            if redraws_left:
                parts.update({name: self._part(noise, parts[name].step) for name in pending})
        for (name, dot), sign in zip(dots.items(), _signs(noise, len(dots)), strict=True):
            if dot * sign < 0:
                parts[name].step, dots[name] = -parts[name].step, -dot
        known = self.gradients, sum(dots.values())
        return Direction(parts, stride=scaling.stride, change=scaling.change, known=known)


def _signs(noise: Noise, count: int) -> list[int]:
    signs = [noise.choices.choice((-1, 1)) for _ in range(0, count, NEIGHBOURS)]
    return [signs[position // NEIGHBOURS] for position in range(count)]
