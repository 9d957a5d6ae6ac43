"""The sizes of some gradients, and directions in which each of them weighs the same."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from copy import copy
from dataclasses import dataclass
from math import inf
from random import Random
from statistics import median

import torch

from gradguard.constants import (
    DIRECTIONS,
    LEAST_OVERLAP,
    LONGEST_SHORT_STEP,
    MOST_GROUPS,
    NEIGHBOURS,
    SHORT_STEP,
    TINY,
    WIDEST_BAND,
)
from gradguard.measure.convention import Convention
from gradguard.measure.directions import AlignedPart, Direction, Part, RandomPart
from gradguard.measurement import Gap
from gradguard.replay.replay import Replay
from gradguard.step.capture import Gradients
from gradguard.tape.patterns import Noise
from gradguard.tensors import EPSILON, norms, real_entries, to_floats

Draw = Callable[[str, float], RandomPart]
"""Takes a tensor's name and its step."""


@dataclass(frozen=True)
class Scaling:
    change: float
    """The change in the loss that each tensor is meant to cause."""
    steps: Mapping[str, float]
    aligned: bool = False
    short_step: float = SHORT_STEP
    rounding: float = 0.0
    """Of a slope. A change may be rounded away at two steps alike, where no error bar would show it."""


class Profile:
    """The sizes of the real gradients and of their parameters, over all ranks."""

    def __init__(self, replay: Replay, gradients: Gradients, loss: float) -> None:
        self.gradients, self._replay = gradients, replay
        names, peers = list(gradients), replay.peers
        present = {name: g for name, g in gradients.items() if g is not None}
        local = dict(zip(present, norms(present.values()), strict=True))
        squares = peers.sum([local.get(name, 0.0) * local.get(name, 0.0) for name in names])
        self.real = {name: square**0.5 for name, square in zip(names, squares, strict=True)}
        self.count, self.size = replay.weight_sizes.of(names, peers)
        self._loss = abs(peers.total(loss * replay.scale)) or abs(replay.scale)
        self._largest_reach = max(
            (norm * self.size[name] for name, norm in self.real.items() if norm < inf), default=0.0
        )
        self._yardsticks: Mapping[str, float] = {}
        self.convention = Convention()
        self._expect(self.real, ())

    def _expect(self, expected: Mapping[str, float], idle: Collection[str]) -> None:
        self.norm, self.idle = expected, frozenset(idle)
        entries = [expected[name] / self.count[name] ** 0.5 for name in expected if expected[name] and name not in idle]
        self._typical = median(entries) if entries else 0.0
        # In case most gradients are only rounding.
        self._largest = max((norm for name, norm in expected.items() if name not in self.idle), default=0.0)

    def expecting(self, expected: Mapping[str, float] | None = None, idle: Collection[str] = ()) -> "Profile":
        """For gradients of these norms. The ``idle`` ones may be only rounding, and move as a typical one would."""
        twin = copy(self)
        twin._expect(self.norm if expected is None else expected, idle)
        return twin

    def under(self, convention: Convention) -> "Profile":
        twin = copy(self)
        twin.convention = convention
        return twin

    def looking_for(self, yardsticks: Mapping[str, float]) -> "Profile":
        """For true gradients of these norms, where backprop has none."""
        twin = copy(self)
        twin._yardsticks = yardsticks
        return twin

    def typical(self, name: str) -> float:
        """The norm that this tensor's gradient would have if its entries were of the typical size."""
        typical = max(self._typical * self.count[name] ** 0.5, TINY * self._largest)
        return float(typical or TINY * self._loss / self.size[name])

    def is_tiny(self, name: str) -> bool:
        return bool(0 < self.norm[name] <= TINY * self.typical(name))

    def yardstick(self, name: str) -> float:
        """A gradient of zero has no rounding to fear, so a much smaller true one has to show."""
        if name in self.idle:
            return max(self.typical(name), self.norm[name])
        return self.norm[name] or self._yardsticks.get(name) or TINY * self.typical(name)

    def extent(self, name: str, *, aligned: bool = False) -> float:
        """The step that moves a tensor by its own size."""
        return float(self.size[name] * (self.count[name] ** 0.5 if aligned else 1))

    def reach(self, name: str, *, aligned: bool = False) -> float:
        """How much the loss changes when the tensor moves by its own size."""
        return self.yardstick(name) * self.extent(name, aligned=aligned)

    def bands(self, names: Iterable[str]) -> list[list[str]]:
        """The tensors that can share a direction. Those without a gradient go apart, since they move much further."""
        listed, bands = list(names), list[set[str]]()
        least = 0.0
        for name in sorted((name for name in listed if self.norm[name]), key=self.reach, reverse=True):
            if not bands or self.reach(name) < least:
                bands, least = [*bands, set()], self.reach(name) / WIDEST_BAND
            bands[-1].add(name)
        bands.append({name for name in listed if not self.norm[name]})
        return [[name for name in listed if name in band] for band in bands if band]

    def scaling(self, names: Collection[str], *, aligned: bool = False) -> Scaling:
        """The tensor that has to move furthest moves by its own size."""
        names = [name for name in names if not aligned or self._has_a_way(name)]
        reaches = [self.reach(name, aligned=aligned) for name in names] or [1.0]
        change, largest = min(reaches), max(*reaches, min(self._largest_reach, self._loss / TINY))
        # The less a tensor does to the loss, the further it has to move to stand clear of rounding.
        short_step = min(
            SHORT_STEP * max((largest / change) ** 0.5, largest / change / WIDEST_BAND**0.5), LONGEST_SHORT_STEP
        )
        steps = {name: change / self.yardstick(name) for name in names}
        return Scaling(change, steps, aligned, short_step, EPSILON[torch.float64] * max(reaches) / short_step)

    def _has_a_way(self, name: str) -> bool:
        """Whether a shift can follow its gradient. No rank has the sum of a pool's."""
        return bool(self.real[name]) and name not in self.idle and not self.convention.pools

    def shared_out(self, misfit: float, error: float, scaling: Scaling) -> dict[str, Gap]:
        """Each tensor's gap, if it alone were to blame for the whole misfit."""
        return {
            name: Gap(abs(misfit) / step, norm, norm, 1.0, error / step, yardstick=scaling.change / step)
            for name, step in scaling.steps.items()
            for norm in [self.norm[name]]
        }

    def direction(self, scaling: Scaling, *, signed: bool = True) -> Direction:
        """A fresh direction. Aligned ones get random signs, so that distant faults do not cancel."""
        noise, draw = self.source_of_parts()
        if not scaling.aligned:
            return self._random_direction(scaling, noise, draw, signed=signed or self._replay.peers.size == 1)
        parts: dict[str, Part] = {}
        signs = _signs(noise, len(scaling.steps))
        for (name, step), sign in zip(scaling.steps.items(), signs, strict=True):
            if (gradient := self.gradients[name]) is not None:
                sign = sign if signed else 1
                parts[name] = AlignedPart(gradient, self.real[name], sign * step)
        return Direction(parts, 1.0, scaling.change, scaling.short_step, scaling.rounding, convention=self.convention)

    def source_of_parts(self) -> tuple[Noise, Draw]:
        """All ranks get the same noise. Each draws a part of its own from it, unless it shifts like another."""
        peers, alike, turns = self._replay.peers, self.convention.alike, Counter[str]()
        noise = Noise(seed := peers.gather(self._replay.next_seed())[0])

        def draw(name: str, step: float) -> RandomPart:
            turns[name] += 1
            mark = f"{seed} {name} {turns[name]} {alike.get(name, [peers.rank])[0]}"
            return RandomPart(noise, step, Random(mark) if peers.size > 1 else None)

        return noise, draw

    def _together(self, dots: dict[str, float], names: Iterable[str]) -> dict[str, float]:
        """Ranks that shift a tensor alike have to decide alike, and go by the sum of theirs."""
        alike, peers = self.convention.alike, self._replay.peers
        if not peers.any(bool(alike)):
            return dots
        ranks = peers.gather(dots)
        return {name: sum(ranks[rank].get(name, 0.0) for rank in alike.get(name, [peers.rank])) for name in names}

    def _random_direction(self, scaling: Scaling, noise: Noise, draw: Draw, *, signed: bool) -> Direction:
        """Random, except that no gradient lies nearly at right angles to it, and that neighbours pull the same way.

        So a gradient of the wrong size always shows, and the errors of one layer's tensors add up.
        """
        parts = {name: draw(name, step) for name, step in scaling.steps.items()}
        pending = {name: g for name in parts if (g := self.gradients[name]) is not None}
        dots: dict[str, float] = {}
        for redraws_left in reversed(range(DIRECTIONS)):
            found = to_floats(parts[name].dot(real_entries(gradient)) for name, gradient in pending.items())
            dots.update(zip(pending, found, strict=True))
            seen = self._together(dots, parts)
            slight = [n for n in seen if abs(seen[n]) < LEAST_OVERLAP * parts[n].step * self.real[n] and redraws_left]
            parts.update({name: draw(name, parts[name].step) for name in slight})
            pending = {name: g for name in slight if (g := self.gradients[name]) is not None}
        among = dots if self._replay.peers.size == 1 else parts
        for name, sign in zip(among, _signs(noise, len(among)), strict=True):
            if seen.get(name, 0.0) * (sign if signed else 1) < 0:
                parts[name].step, dots[name] = -parts[name].step, -dots.get(name, 0.0)
        known = self.gradients, sum(dots.values())
        return Direction(parts, 1.0, scaling.change, scaling.short_step, scaling.rounding, known, self.convention)


def in_groups(names: list[str]) -> list[list[str]]:
    size = -(-len(names) // MOST_GROUPS) or 1
    return [names[start : start + size] for start in range(0, len(names), size)]


def _signs(noise: Noise, count: int) -> list[int]:
    signs = [noise.choices.choice((-1, 1)) for _ in range(0, count, NEIGHBOURS)]
    return [signs[position // NEIGHBOURS] for position in range(count)]
