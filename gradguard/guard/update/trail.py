"""One stretch of backward passes and updates, from a check to the end of a whole accumulation window."""

import functools
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Concatenate, ParamSpec

import numpy as np
import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from gradguard import _torch
from gradguard.guard.update.accounts import Accounts
from gradguard.guard.update.courses import Courses
from gradguard.guard.update.looks import Look, can_read
from gradguard.guard.update.taps import reaches_other_leaves, users_line
from gradguard.observation import Entries, Handover, Sketches
from gradguard.progress import log

P = ParamSpec("P")
Entry = Callable[[Sketches, Mapping[str, Entries], float], None]


def _event(method: Callable[Concatenate["Trail", P], None]) -> Callable[Concatenate["Trail", P], None]:
    """These run inside the real step, which must notice no trouble of ours."""

    @functools.wraps(method)
    def spared(trail: "Trail", /, *args: P.args, **kwargs: P.kwargs) -> None:
        try:
            if not trail.is_lost:
                with trail.charging(), np.errstate(all="ignore"):
                    method(trail, *args, **kwargs)
        except Exception:
            log.debug("an update could not be followed", exc_info=True)
            trail.is_lost = True

    _torch.never_compile(spared)
    return spared


class Trail:
    """Each event queues a look, whose figures enter the accounts once the device has delivered them."""

    def __init__(
        self, tensors: Mapping[str, Tensor], device: torch.device, courses: Courses, step: int, charging: Any
    ) -> None:
        self.tensors, self._device, self._courses, self._step, self.charging = tensors, device, courses, step, charging
        self.accounts, self.handovers = Accounts(), list[tuple[int, Handover]]()
        self.scaler: GradScaler | None = None
        self.scale, self.passes, self.is_lost = 1.0, 0, False
        self.began_midway: bool | None = None
        self.weights: Mapping[str, Entries] = {}
        self.given: dict[str, Entries] = {}
        self._queue: deque[tuple[Look, Entry]] = deque()
        self._scaled: Sketches = {}
        self._pass = "", False

    @_event
    def backward_begins(self, roots: list[Tensor]) -> None:
        def enter(gradients: Sketches, weights: Mapping[str, Entries], scale: float) -> None:
            if self.began_midway is None:
                self.began_midway = any(sketch.norm for sketch in gradients.values())
            self._see_weights(gradients, weights, scale)
            self.accounts.before_backward(gradients)
            self.scale, self._scaled = scale, {}

        one = torch.ones((), dtype=torch.float32, device=self._device)
        self._pass = users_line(), reaches_other_leaves(roots, set(map(id, self.tensors.values())))
        self._look(enter, self.tensors, self.tensors, self.scaler and self.scaler.scale(one))
        self.scaler = None

    @_event
    def backward_ends(self) -> None:
        (line, other), self.passes = self._pass, self.passes + 1
        self._look(lambda found, *_: self.accounts.after_backward(found, line, has_other_use=other), self.tensors)

    @_event
    def unscaling_begins(self, optimizer: Any) -> None:
        def enter(gradients: Sketches, *_: Any) -> None:
            self._scaled = {**self._scaled, **gradients}

        self._look(enter, {name: self.tensors[name] for name in self.rates_of(optimizer)})

    @_event
    def update_begins(self, optimizer: Any) -> None:
        rates, line, key = self.rates_of(optimizer), users_line(), id(optimizer)
        unscales_itself = getattr(optimizer, "grad_scale", None) is not None

        def enter(given: Sketches, *_: Any) -> None:
            if (handover := self.accounts.update(key, rates, given)) is not None:
                is_unscaled = not self._scaled.keys().isdisjoint(rates)
                scaled = self._scaled if is_unscaled else given if unscales_itself else None
                divisor = self.scale if is_unscaled else 1.0
                self.handovers.append(
                    (key, replace(handover, scale=self.scale, divisor=divisor, scaled=scaled, line=line))
                )
                self.given |= {name: sketch.entries for name, sketch in given.items()}
                self._courses.update(given, rates)

        self._look(enter, {name: self.tensors[name] for name in rates})

    @_event
    def look_at_weights(self) -> None:
        self._look(self._see_weights, {}, self.tensors)

    @_event
    def catch_up(self) -> None:
        self._enter(wait=True)

    def rates_of(self, optimizer: Any) -> dict[str, float]:
        rates = {}
        for group in optimizer.param_groups:
            rates.update(
                dict.fromkeys(map(id, group["params"]), 1.0 if group.get("lr") is None else float(group["lr"]))
            )
        return {name: rates[id(tensor)] for name, tensor in self.tensors.items() if id(tensor) in rates}

    def _see_weights(self, gradients: Sketches, weights: Mapping[str, Entries], scale: float) -> None:
        self.weights = weights
        self.accounts.see_weights(weights)
        if not self._courses.start:
            self._courses.begin(weights, self._step)

    def _look(
        self, entry: Entry, owners: Mapping[str, Tensor], weights: Mapping[str, Tensor] | None = None, scale: Any = None
    ) -> None:
        gradients = {name: tensor.grad for name, tensor in owners.items()}
        readable = {name: tensor for name, tensor in (weights or {}).items() if can_read(tensor)}
        self._queue.append((Look(self._device, gradients, readable, scale), entry))
        self._enter(wait=False)

    def _enter(self, *, wait: bool) -> None:
        while self._queue and (wait or self._queue[0][0].is_ready):
            look, entry = self._queue.popleft()
            entry(*look.read())
