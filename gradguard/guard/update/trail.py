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
from gradguard.guard.host import Host
from gradguard.guard.selection import parameters_of
from gradguard.guard.update.accounts import Accounts
from gradguard.guard.update.looks import Look
from gradguard.guard.update.samples import can_read
from gradguard.guard.update.tally import Tally
from gradguard.guard.update.taps import Uses, reaches_other_leaves, users_line, uses_in
from gradguard.guard.update.waste import Waste
from gradguard.observation import Delivery, Entries, Handover, Sketches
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
        self, tensors: Mapping[str, Tensor], host: Host, waste: Waste, charging: Any, tally: Tally | None
    ) -> None:
        self.tally, self.deliveries = tally, list[tuple[Delivery, int | None]]()
        """Each with the place of its handover."""
        self.tensors, self._host, self._waste, self.charging = tensors, host, waste, charging
        self._device, self._step = host.device, host.step_number()
        self._names = {id(tensor): name for name, tensor in tensors.items()}
        self.accounts, self.handovers = Accounts(), list[tuple[int, Handover]]()
        self.scaler: GradScaler | None = None
        self.scale, self.passes, self.is_lost = 1.0, 0, False
        self.began_midway: bool | None = None
        self.weights: Mapping[str, Entries] = {}
        self.given: set[str] = set()
        self._queue: deque[tuple[Look, Entry]] = deque()
        self._scaled: Sketches = {}
        self._pass: tuple[str, Uses | None, bool] = "", None, False

    @_event
    def backward_begins(self, roots: list[Tensor]) -> None:
        def enter(gradients: Sketches, weights: Mapping[str, Entries], scale: float) -> None:
            if self.began_midway is None:
                self.began_midway = any(sketch.norm for sketch in gradients.values())
            self._see_weights(gradients, weights, scale)
            self.accounts.before_backward(gradients)
            self.scale, self._scaled = scale, {}

        one = torch.ones((), dtype=torch.float32, device=self._device)
        uses = uses_in(roots, self._names) if self._may_have_rivals() else None
        self._pass = users_line(), uses, reaches_other_leaves(roots, self._names)
        self._look(enter, self.tensors, self.tensors, self.scaler and self.scaler.scale(one))
        self.scaler = None
        if self.tally is not None:
            self.tally.backward_begins()

    @_event
    def backward_ends(self) -> None:
        if self.tally is not None:
            self.tally.backward_ends()
        (line, uses, other), self.passes = self._pass, self.passes + 1
        self._look(lambda found, *_: self.accounts.after_backward(found, line, uses, has_other_use=other), self.tensors)

    @_event
    def unscaling_begins(self, optimizer: Any) -> None:
        def enter(gradients: Sketches, *_: Any) -> None:
            self._scaled = {**self._scaled, **gradients}

        self._look(enter, {name: self.tensors[name] for name in self._held_by([optimizer])})

    @_event
    def update_begins(self, optimizer: Any) -> None:
        names, line, key = self._held_by([optimizer]), users_line(), id(optimizer)
        rivals = [each for each in self._host.optimizers() if each is not optimizer]
        others = self._held_by(rivals).keys() - names
        unscales_itself = getattr(optimizer, "grad_scale", None) is not None

        def enter(given: Sketches, *_: Any) -> None:
            if (handover := self.accounts.update(key, names, given, others)) is not None:
                is_unscaled = not self._scaled.keys().isdisjoint(names)
                scaled = self._scaled if is_unscaled else given if unscales_itself else None
                divisor = self.scale if is_unscaled else 1.0
                self.handovers.append(
                    (key, replace(handover, scale=self.scale, divisor=divisor, scaled=scaled, line=line))
                )
                self.given.update(given)
                self._waste.updated.update(given)

        self._look(enter, {name: self.tensors[name] for name in names})
        if self.tally is not None:
            self._queue.append(self.tally.look(self._device, optimizer, rivals, line, self._deliver))

    def _deliver(self, delivery: Delivery) -> None:
        taken = {place for _, place in self.deliveries}
        latest = len(self.handovers) - 1
        self.deliveries.append((delivery, None if latest < 0 or latest in taken else latest))

    @_event
    def look_at_weights(self) -> None:
        self._look(self._see_weights, {}, self.tensors)

    @_event
    def catch_up(self) -> None:
        self._enter(wait=True)

    def _held_by(self, optimizers: list[Any]) -> dict[str, None]:
        held = set(map(id, parameters_of(optimizers)))
        return {name: None for key, name in self._names.items() if key in held}

    def _may_have_rivals(self) -> bool:
        """An optimizer that the guard has not been told of is taken up only when it steps."""
        return len(optimizers := list(self._host.optimizers())) > 1 or len(self._held_by(optimizers)) < len(self._names)

    def _see_weights(self, gradients: Sketches, weights: Mapping[str, Entries], scale: float) -> None:
        self.weights = weights
        self.accounts.see_weights(weights)
        if not self._waste.start:
            self._waste.begin(weights, self._step)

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
