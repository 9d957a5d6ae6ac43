"""What values do to the loss that leave PyTorch, as numbers or arrays, and come back as constants.

A tape is blind to them. So the step is recorded again at shifted weights, and that tape's constants are put into the
first one. Only what has left PyTorch has then changed.
"""

import random
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from numpy import cbrt
from torch import Tensor

from gradguard.measure.bench import Bench
from gradguard.measure.directions import Direction
from gradguard.replay.plan import Plan
from gradguard.replay.replay import ReplayError
from gradguard.report import Site
from gradguard.tape.dataflow import Dataflow
from gradguard.tape.evaluate import Evaluation, Pass
from gradguard.tape.record import record
from gradguard.tape.schedule import Tap
from gradguard.tape.tape import Call, Exit, Tape, flattened
from gradguard.tensors import EPSILON, same_bits, widening

LONGEST_SHIFT = 0.05
"""Of each tensor's size."""


@dataclass(frozen=True)
class Effect:
    slope: float
    """Of the loss through the exits, in the scale of the gradient under test."""
    consumers: tuple[Call, ...] = ()
    """The calls that take a changed constant."""
    sets_a_draw: bool = False
    error: float = 0.0


def exits_before_the_loss(bench: Bench) -> dict[Site, list[Exit]]:
    """Those that are reported, and that a sampled tensor lies behind."""
    tape, found = bench.tape, dict[Site, list[Exit]]()
    if not tape.exits or not bench.dataflow.to_the_loss:
        return {}
    end = tape.steps.index(bench.dataflow.to_the_loss[-1])
    for each in (each for each in tape.exits if each.position <= end):
        found.setdefault(each.site, []).append(each)
    return found


class Exits:
    def __init__(self, bench: Bench) -> None:
        self._bench, self._tape, self._calls = bench, bench.tape, bench.dataflow.to_the_loss
        self.by_site = exits_before_the_loss(bench)
        self._multiple = min(cbrt(bench.epsilon) / 4, LONGEST_SHIFT)
        self._unshifted: float | None = None

    def direction(self, names: Collection[str]) -> Direction:
        """Each tensor moves by the same share of its size, since a smaller move would be lost in rounding."""
        profile = self._bench.profile
        draw = profile.source_of_parts()[1]
        change = max((profile.typical(name) * profile.extent(name) for name in names), default=0.0)
        parts = {name: draw(name, profile.extent(name)) for name in names}
        return Direction(parts, change=change, convention=profile.convention)

    def effect(self, direction: Direction, free: Collection[Site], *, minds_draws: bool = False) -> Effect | None:
        """The other exits are held. None if the step takes another course, or if the effect is a jump."""
        held = {site: exits for site, exits in self.by_site.items() if site not in free}
        sides, draws = list[Effect](), list[list[Any]]()
        for multiple in (self._multiple, -self._multiple / 2):
            draws.append([])
            inside = partial(_noting_draws, draws[-1]) if minds_draws else nullcontext
            side = self._one_side(direction.times(multiple), held, inside)
            if side is None or not side.consumers:
                return side
            sides.append(replace(side, slope=side.slope / multiple))
        far, near = (side.slope for side in sides)
        if not abs(far - near) <= abs(far + near) / 2:
            return None
        sets_a_draw = draws[0] != draws[1] or any(call.traits.seeded for call in sides[0].consumers)
        slope = (far + 2 * near) / 3  # in which curvature cancels
        return Effect(slope, sides[0].consumers, sets_a_draw, abs(far - near))

    def _one_side(self, shift: Direction, held: dict[Site, list[Exit]], inside: object) -> Effect | None:
        bench = self._bench
        try:
            other = record(bench.replay, Plan(shift=shift), held=held, inside=inside)[0]
        except ReplayError:
            other = None
        calls = [] if other is None else Dataflow(other).to_the_loss
        is_alike = [call.traits.name for call in calls] == [call.traits.name for call in self._calls]
        if bench.peers.any(other is None or not is_alike):
            return None
        assert other is not None
        share = 1e-3 if bench.widest == torch.float64 else 1.0  # so little that the rest of the tape is linear
        inputs: dict[int, Tensor] = {}
        moved = [
            self._moved(ours, theirs, other, share, inputs) for ours, theirs in zip(self._calls, calls, strict=True)
        ]
        consumers = tuple(ours for ours, new in zip(self._calls, moved, strict=True) if new is not ours)
        if not bench.peers.any(bool(consumers)):
            return Effect(0.0)
        self._unshifted = self._loss(self._calls, {}) if self._unshifted is None else self._unshifted
        return Effect((self._loss(moved, inputs) - self._unshifted) / share, consumers or tuple(self._calls[-1:]))

    def _moved(self, ours: Call, theirs: Call, other: Tape, share: float, inputs: dict[int, Tensor]) -> Call:
        """``ours``, or a copy with its constants a ``share`` of the way to those of ``theirs``."""
        has_moved, wider = False, widening(self._bench.widest)
        for view, twin in zip(ours.reads, theirs.reads, strict=False):
            if view.slot in self._tape.made_in_step and view.dtype in EPSILON and twin.slot in other.made_in_step:
                old, new = self._tape.inputs[view.slot], other.inputs[twin.slot]
                if old.shape == new.shape and not same_bits(old, new):
                    wide, has_moved = old.to(wider.get(old.dtype, old.dtype)), True
                    inputs[view.slot] = wide + share * (new - wide).nan_to_num(0, 0, 0)
        numbers = [flattened([call.args, list(call.kwargs.values())]) for call in (ours, theirs)]
        pairs = [(a, b) for a, b in zip(*numbers, strict=False) if type(a) is float]
        if not (has_moved or any(type(b) is float and a != b and a == a for a, b in pairs)):
            return ours
        each = iter(a + share * (b - a) if type(b) is float and a != b else a for a, b in pairs)
        args, kwargs = _map_floats(lambda: next(each), (ours.args, ours.kwargs))
        return replace(ours, args=args, kwargs=kwargs)

    def _loss(self, calls: list[Call], inputs: dict[int, Tensor]) -> float:
        bench, loss, found = self._bench, self._tape.loss, list[float]()
        assert loss is not None

        def take(evaluation: Evaluation) -> None:
            found.append(float(evaluation.value(loss).sum()))

        bench.run([*calls, Tap(take, [loss])], Pass(bench.widest, inputs=inputs))
        return bench.peers.total(found[0] * bench.replay.scale)


def _map_floats(take: Callable[[], float], value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)([_map_floats(take, item) for item in value])
    if isinstance(value, dict):
        return {key: _map_floats(take, item) for key, item in value.items()}
    return take() if type(value) is float else value


@contextmanager
def _noting_draws(arguments: list[Any]) -> Iterator[None]:
    """Of NumPy's and Python's global generators. If they follow the shift, an exit sets a draw."""

    def draw(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        arguments.extend(value for value in (*args, *kwargs.values()) if isinstance(value, float))
        return original(*args, **kwargs)

    with ExitStack() as patches:
        for module in (np.random, random):
            for name, function in list(vars(module).items()):
                if isinstance(getattr(function, "__self__", None), np.random.RandomState | random.Random):
                    patches.enter_context(patch.object(module, name, partial(draw, function)))
        yield
