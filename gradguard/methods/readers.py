"""Finite differences along a direction, with an error bar."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import replace
from enum import Enum, auto
from math import nan
from typing import Any, NamedTuple

import numpy as np
import torch

from gradguard.constants import CLEARANCE, MARGIN
from gradguard.methods.directions import Direction
from gradguard.methods.sparing import Account, Notes
from gradguard.replay.plan import Plan
from gradguard.replay.recording import KernelCall
from gradguard.replay.replay import Replay
from gradguard.replay.tape import Cursor, Tape
from gradguard.report import Site
from gradguard.step.capture import Gradients
from gradguard.tensors import EPSILON


class Stencil(Enum):
    ONE_SIDED = auto()
    CENTRAL = auto()
    WITH_ERROR = auto()
    """Two central differences, at four replays."""


class Reading(NamedTuple):
    slope: Any
    error: Any


def differentiate(at: Callable[[float], Any], origin: Any, stencil: Stencil) -> Reading:
    """The slope at 0 of a function with scalar or array values."""
    right = at(1) - origin
    if stencil is Stencil.ONE_SIDED:
        return Reading(right, 0 * right)
    left = at(-1) - origin
    if stencil is Stencil.CENTRAL:
        return Reading((right - left) / 2, 0 * right)
    far_right, far_left = (at(2) - origin) / 2, (at(-2) - origin) / 2
    near, far = (right - left) / 2, (far_right - far_left) / 2
    kink = (right + left) - (far_right + far_left) / 2  # curvature cancels in this, a corner does not
    return Reading(near, np.abs(near - far) + np.abs(kink) / 2)


class SlopeReader(ABC):
    """Reads the slope of the loss, in the scale of the gradient under test."""

    replay: Replay
    plan: Plan
    loss: float
    kernel_epsilon = 0.0
    """The rounding of the coarsest kernel that runs in its own dtype."""

    @abstractmethod
    def read(self, direction: Direction, stencil: Stencil) -> Reading: ...

    @property
    def epsilon(self) -> float:
        return self.replay.recording.epsilon if self.plan.dtype is None else EPSILON[self.plan.dtype]

    @property
    def wide(self) -> bool:
        """Whether steps can be so small that the loss is linear along them."""
        return self.epsilon <= EPSILON[torch.float64]

    @property
    def exact(self) -> bool:
        return self.wide and self.kernel_epsilon <= self.epsilon

    @property
    def digit(self) -> float:
        """The smallest change that the loss can show."""
        last = min(self.epsilon, self.replay.recording.loss_epsilon) * abs(self.loss)
        return max(last, self.replay.loss_noise.get(self.plan.dtype, 0.0))

    def measure_noise(self) -> None:  # noqa: B027
        """Make ``digit`` good enough for an error bar."""

    def misfit(self, direction: Direction, stencil: Stencil, gradients: Gradients) -> Reading:
        """How far the slope lies from what ``gradients`` predict."""
        slope, error = self.read(direction, stencil)
        return Reading(slope - self.replay.peers.total(direction.dot(gradients)), error)

    def _differentiate(self, at: Callable[[float], float], stencil: Stencil) -> Reading:
        """Two readings may agree by luck, but none is finer than the last digit of the loss."""
        slope, error = differentiate(at, self.loss, stencil)
        return Reading(slope, self._at_least(error, slope) if stencil is Stencil.WITH_ERROR else error)

    def _at_least(self, error: float, slope: float) -> float:
        on_kinks = 0.0 if self.exact else self.replay.peers.max(self.replay.ambiguity) * abs(slope)
        return max(error, self.digit / 2, on_kinks)


class LossReader(SlopeReader):
    """Differences of the loss itself. Making one runs the unshifted replay."""

    def __init__(self, replay: Replay, plan: Plan) -> None:
        self.replay, self._tape = replay, Tape()
        self.plan = _runnable(replay, plan)
        outcome = replay.run(self.plan, Cursor(self._tape, recording=True))
        if not self.plan.resident and replay.peers.any(outcome.escaped):
            self.plan, self._tape = replace(self.plan, resident=True), Tape()
            outcome = replay.run(self.plan, Cursor(self._tape, recording=True))
        self.loss = self.replay.total_loss(outcome.loss)
        self.kernel_epsilon = replay.peers.max(outcome.kernel_epsilon)

    def measure_noise(self) -> None:
        """A loss that is a small difference of large terms has fewer good digits than its size suggests."""
        if self.exact and self.plan.dtype not in self.replay.loss_noise:
            losses = [self._loss(replace(self.plan, rounding_seed=seed, round_finely=True)) for seed in range(2)]
            # The imitation rounds twice, and exact values too. A great jump is a branch, and not rounding.
            noise = max(abs(loss - self.loss) for loss in losses) / MARGIN
            jump = CLEARANCE * self.epsilon * max(abs(self.loss), self.replay.scale)
            self.replay.loss_noise[self.plan.dtype] = noise if noise < jump else 0.0

    def read(self, direction: Direction, stencil: Stencil, free: Collection[Site] = ()) -> Reading:
        plan = replace(self.plan, held=self.plan.held.difference(free))
        return self._differentiate(lambda multiple: self._loss(replace(plan, shift=direction.times(multiple))), stencil)

    def _loss(self, plan: Plan) -> float:
        return self.replay.total_loss(self.replay.run(plan, Cursor(self._tape, recording=False)).loss)


class PropagatedReader(SlopeReader):
    """Differences that are propagated through a float32 replay. A reading is NaN where they cannot be."""

    def __init__(self, replay: Replay, plan: Plan, notes: Notes, spared: Collection[KernelCall]) -> None:
        self.replay, self.loss, self._notes, self._spared = replay, replay.recording.loss * replay.scale, notes, spared
        self.plan = _runnable(replay, replace(plan, dtype=torch.float64, grad=False, resident=False))

    def read(self, direction: Direction, stencil: Stencil) -> Reading:
        promoted = torch.float32 if self.replay.recording.epsilon > EPSILON[torch.float32] else None
        account = Account(self._notes, self._spared, direction.change, self.replay.next_seed())
        outcome = self.replay.run(replace(self.plan, dtype=promoted, shift=direction, propagated=True, watch=account))
        lost = outcome.escaped or outcome.kernel_epsilon
        return Reading(nan if lost else outcome.difference * self.replay.scale + account.balance(), 0.0)


def _runnable(replay: Replay, plan: Plan) -> Plan:
    calls_autograd = replay.keep_graph or replay.recording.needs_grad
    return replace(plan, grad=plan.grad or calls_autograd or bool(plan.held), resident=plan.resident or calls_autograd)


class CompiledReader(SlopeReader):
    """Differences through compiled code, in its own dtype, with its own draws and no branch held."""

    def __init__(self, replay: Replay) -> None:
        self.replay, self.plan = replay, Plan()
        self.local_loss = replay.run_compiled(self.plan).loss
        self.loss = replay.total_loss(self.local_loss)

    def read(self, direction: Direction, stencil: Stencil) -> Reading:
        def at(multiple: float) -> float:
            loss = self.replay.run_compiled(replace(self.plan, shift=direction.times(multiple))).loss
            return self.replay.total_loss(loss)

        return self._differentiate(at, stencil)
