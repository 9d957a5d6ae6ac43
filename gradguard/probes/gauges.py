"""Finite differences along a direction, with an error bar."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import replace
from math import isnan, nan
from statistics import median
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from gradguard.probes.directions import Direction
from gradguard.probes.profile import Profile
from gradguard.replay.plan import Plan
from gradguard.replay.replay import Replay
from gradguard.replay.tape import Cursor, Tape
from gradguard.report import Site
from gradguard.tensors import EPSILON

Points = Literal[1, 2, 4]
"""Replays per reading: a one-sided difference, a central one, or two central ones that give an error bar."""


class Reading(NamedTuple):
    slope: Any
    error: Any


def differentiate(at: Callable[[float], Any], origin: Any, points: Points) -> Reading:
    """The slope at 0 of a function with scalar or array values."""
    right = at(1) - origin
    if points == 1:
        return Reading(right, 0 * right)
    left = at(-1) - origin
    if points == 2:
        return Reading((right - left) / 2, 0 * right)
    far_right, far_left = at(2) - origin, at(-2) - origin
    near, far = (right - left) / 2, (far_right - far_left) / 4
    kink = (right + left) - (far_right + far_left) / 4  # curvature cancels in this, a corner does not
    return Reading(near, np.abs(near - far) + np.abs(kink) / 2)


class Gauge(ABC):
    """Reads the slope of the loss, in the scale of the gradient under test."""

    replay: Replay
    plan: Plan
    loss: float
    island_epsilon = 0.0

    @abstractmethod
    def read(self, direction: Direction, points: Points, stride: float = 1.0) -> Reading: ...

    @property
    def epsilon(self) -> float:
        return self.replay.recording.epsilon if self.plan.dtype is None else EPSILON[self.plan.dtype]

    @property
    def wide(self) -> bool:
        """Whether steps can be so small that the loss is linear along them."""
        return self.epsilon <= EPSILON[torch.float64]

    @property
    def exact(self) -> bool:
        return self.wide and self.island_epsilon <= self.epsilon

    @property
    def digit(self) -> float:
        """The smallest change that the loss can show."""
        last = min(self.epsilon, self.replay.recording.loss_epsilon) * abs(self.loss)
        return max(last, self.replay.loss_noise.get(self.plan.dtype, 0.0))

    @property
    def cap(self) -> float:
        return 1e-4 if self.wide else 3e-2

    @property
    def ladder(self) -> list[tuple[float, float]]:
        """Factors on the step and on islands' local steps to try in turn while the error bar is too wide."""
        if self.exact:
            return [(10, 1), (1000, 1), (0.1, 1)]
        return [(10, 1), (10, 1 / 6), (10, 1 / 36)] if self.wide else [(1, 1), (1 / 5, 1), (5, 1)]

    def change(self, profile: Profile, names: Collection[str], *, aligned: bool = False) -> float:
        """A change in the loss that stands well clear of its rounding, and no larger than it need be."""
        reaches = profile.reaches(names, aligned=aligned) or [0.0]
        rounding = (
            max(self.digit, self.epsilon * max(profile.reaches(profile.gradients), default=0))
            or self.epsilon * self.replay.scale
        )
        if self.wide:
            return max(1e5 * rounding, 1e-8 * median(reaches))
        return max(min(1e3, 0.1 / self.epsilon) * rounding, self.epsilon ** (1 / 3) / 5 * median(reaches))

    def _differentiate(self, at: Callable[[float], float], points: Points) -> Reading:
        """Two readings may agree by luck, but none is finer than the last digit of the loss."""
        slope, error = differentiate(at, self.loss, points)
        return Reading(slope, max(error, self.digit / 2) if points == 4 else error)

    def predict(self, direction: Direction, profile: Profile) -> float:
        return self.replay.peers.total(direction.dot(profile.gradients))


class LossGauge(Gauge):
    """Differences of the loss itself. Making one runs the unshifted replay."""

    def __init__(self, replay: Replay, plan: Plan) -> None:
        self.replay, self._tape = replay, Tape()
        self.plan = _runnable(replay, plan)
        outcome = replay.run(self.plan, Cursor(self._tape, recording=True))
        if not self.plan.resident and replay.peers.any(outcome.escaped):
            self.plan, self._tape = replace(self.plan, resident=True), Tape()
            outcome = replay.run(self.plan, Cursor(self._tape, recording=True))
        self.loss = self.replay.total_loss(outcome.loss)
        self.island_epsilon = replay.peers.max(outcome.island_epsilon)

    def measure_noise(self) -> None:
        """A loss that is a small difference of large terms has fewer good digits than its size suggests."""
        plans = [replace(self.plan, rounding_seed=seed, round_finely=True) for seed in range(2)]
        losses = [
            self.replay.total_loss(self.replay.run(plan, Cursor(self._tape, recording=False)).loss) for plan in plans
        ]
        noise = max(abs(loss - self.loss) for loss in losses) / 4  # the imitation rounds twice, and exact values too
        jump = 1e6 * self.epsilon * max(abs(self.loss), self.replay.scale)  # more than that is a branch, not rounding
        self.replay.loss_noise[self.plan.dtype] = noise if self.exact and noise < jump else 0.0

    def read(self, direction: Direction, points: Points, stride: float = 1.0, free: Collection[Site] = ()) -> Reading:
        plan = replace(self.plan, held=self.plan.held.difference(free))

        def at(multiple: float) -> float:
            shifted = replace(plan, shift=direction.times(multiple), stride=stride * abs(multiple))
            return self.replay.total_loss(self.replay.run(shifted, Cursor(self._tape, recording=False)).loss)

        return self._differentiate(at, points)


class CarriedGauge(Gauge):
    """Differences that are carried through a float32 replay. A reading is NaN where they cannot be."""

    lost = False

    def __init__(self, replay: Replay, plan: Plan) -> None:
        self.replay, self.loss = replay, replay.recording.loss * replay.scale
        self.plan = _runnable(replay, plan)

    @property
    def cap(self) -> float:
        return 1e-2  # products are exact and the other differences central, so small gradients need no second round

    def read(self, direction: Direction, points: Points, stride: float = 1.0) -> Reading:
        promoted = torch.float32 if self.replay.recording.epsilon > EPSILON[torch.float32] else None
        plan = replace(self.plan, dtype=promoted, shift=direction, carried=True)
        outcome = self.replay.run(plan)
        difference = nan if outcome.escaped else outcome.difference
        self.lost |= isnan(difference)
        return Reading(difference * self.replay.scale, 0.0)


def _runnable(replay: Replay, plan: Plan) -> Plan:
    calls_autograd = replay.keep_graph or replay.recording.needs_grad
    return replace(plan, grad=plan.grad or calls_autograd or bool(plan.held), resident=plan.resident or calls_autograd)


class CompiledGauge(Gauge):
    """Differences through compiled code, in its own dtype, with its own draws and no branch held."""

    def __init__(self, replay: Replay) -> None:
        self.replay, self.plan = replay, Plan()
        self.local_loss = replay.run_compiled(self.plan).loss
        self.loss = replay.total_loss(self.local_loss)

    def read(self, direction: Direction, points: Points, stride: float = 1.0) -> Reading:
        def at(multiple: float) -> float:
            loss = self.replay.run_compiled(replace(self.plan, shift=direction.times(multiple))).loss
            return self.replay.total_loss(loss)

        return self._differentiate(at, points)
