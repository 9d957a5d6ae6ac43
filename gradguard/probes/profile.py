"""How far to move each tensor, so that every one of them changes the loss by the same amount."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from statistics import median

from gradguard.probes.directions import AlignedPart, Direction, Noise, Part, RandomPart
from gradguard.replay.replay import Replay
from gradguard.step.capture import Gradients
from gradguard.tensors import norms, real_entries, to_floats

QUIET = 1e-3
"""A gradient whose entries are smaller than this share of the typical ones may be nothing but rounding noise."""
LEAST_OVERLAP, REDRAWS, NEIGHBOURS = 0.1, 3, 8


@dataclass(frozen=True)
class Scaling:
    change: float
    """The change in the loss that each tensor is meant to cause."""
    steps: Mapping[str, float]
    weights: Mapping[str, float]
    """The share of ``change`` that each tensor's gradient does cause, once its step is capped."""
    aligned: bool


class Profile:
    """The sizes of some gradients and of their parameters, over all ranks."""

    def __init__(self, replay: Replay, gradients: Gradients) -> None:
        self.gradients, self._replay = gradients, replay
        names, peers = list(gradients), replay.peers
        present = {name: g for name, g in gradients.items() if g is not None}
        local = dict(zip(present, norms(present.values()), strict=True))
        squares = peers.sum([local.get(name, 0.0) ** 2 for name in names])
        self.norm = {name: square**0.5 for name, square in zip(names, squares, strict=True)}
        self.count, self.size = replay.weight_sizes.of(names, peers)
        entries = [self.norm[name] / self.count[name] ** 0.5 for name in names if self.norm[name] > 0]
        self._typical = median(entries) if entries else 0.0
        self._largest = max(self.norm.values(), default=0.0)  # in case most gradients are noise

    def typical(self, name: str) -> float:
        """The norm that this tensor's gradient would have if its entries were of the typical size."""
        return float(max(self._typical * self.count[name] ** 0.5, QUIET * self._largest))

    def loudness(self, name: str) -> float:
        return float(self.norm[name] and self.norm[name] / self.typical(name))

    def is_quiet(self, name: str) -> bool:
        return self.loudness(name) <= QUIET

    def reaches(self, names: Iterable[str], *, aligned: bool = False) -> list[float]:
        """How much the loss changes when each tensor moves by its own size."""
        return [self.norm[name] * self._extent(name, aligned) for name in names if self.norm[name] > 0]

    def _extent(self, name: str, aligned: bool) -> float:
        return float(self.size[name] * (self.count[name] ** 0.5 if aligned else 1))

    def scaling(
        self,
        names: Collection[str],
        change: float,
        cap: float,
        *,
        aligned: bool = False,
        quiet: float = 1.0,
        trusted: Collection[str] = (),
    ) -> Scaling:
        """No tensor moves by more than ``cap`` of its size.

        Quiet ones move ``quiet`` times as far as typical ones, unless they are ``trusted`` to be more than noise.
        """
        steps, weights = {}, {}
        for name in names:
            norm = self.norm[name]
            if aligned and norm == 0:
                continue
            assumed = norm or self.typical(name)
            if norm and name not in trusted and self.is_quiet(name):
                assumed = self.typical(name) / quiet
            limit = cap * self._extent(name, aligned)
            steps[name] = min(change / assumed, limit) if assumed else limit
            weights[name] = steps[name] * norm / change
        return Scaling(change, steps, weights, aligned)

    def direction(self, scaling: Scaling, *, signed: bool = True) -> Direction:
        """A fresh direction. Aligned ones get a random sign per tensor, so that faults do not cancel."""
        noise = Noise(self._replay.next_seed())
        if not scaling.aligned:
            return self._random_direction(scaling, noise)
        parts: dict[str, Part] = {}
        for name, step in scaling.steps.items():
            if (gradient := self.gradients[name]) is not None:
                sign = noise.choices.choice((-1, 1)) if signed and self._replay.peers.size == 1 else 1
                parts[name] = AlignedPart(gradient, self.norm[name], sign * step)
        return Direction(parts)

    def _random_direction(self, scaling: Scaling, noise: Noise) -> Direction:
        """Random, except that no gradient lies nearly at right angles to it, and that neighbours pull the same way.

        So a gradient of the wrong size always shows, and the errors of one layer's tensors add up.
        """
        parts = {name: RandomPart(noise, step) for name, step in scaling.steps.items()}
        pending = {name: g for name in parts if (g := self.gradients[name]) is not None}
        dots: dict[str, float] = {}
        for redraws_left in range(REDRAWS, -1, -1):
            found = to_floats(parts[name].dot(real_entries(gradient)) for name, gradient in pending.items())
            dots.update(zip(pending, found, strict=True))
            pending = {n: g for n, g in pending.items() if abs(dots[n]) < LEAST_OVERLAP * parts[n].step * self.norm[n]}
            if redraws_left:
                parts.update({name: RandomPart(noise, parts[name].step) for name in pending})
        signs = [noise.choices.choice((-1, 1)) for _ in range(0, len(dots), NEIGHBOURS)]
        for position, (name, dot) in enumerate(dots.items()):
            if dot * signs[position // NEIGHBOURS] < 0:
                parts[name].step, dots[name] = -parts[name].step, -dot
        return Direction(parts, known=(self.gradients, sum(dots.values())))
