"""Decide how long to follow a run after each check, and collect what was observed."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from gradguard import _torch
from gradguard.guard.clock import Clock
from gradguard.guard.host import Host
from gradguard.guard.patches import Patches
from gradguard.guard.ranks.company import Company
from gradguard.guard.selection import Selection, parameters_of
from gradguard.guard.update.pace import LONGEST_WINDOW
from gradguard.guard.update.samples import can_read
from gradguard.guard.update.steps import Steps
from gradguard.guard.update.tally import Tally
from gradguard.guard.update.taps import tap
from gradguard.guard.update.trail import Trail
from gradguard.guard.update.waste import Waste
from gradguard.observation import Delivery, Handover, Idle, Observation, Skips

MOST_ROUNDS = 6
"""Batches with an update, after which an optimizer that has not stepped yet is no longer waited for."""


class Follower:
    def __init__(self, host: Host, selection: Selection, clock: Clock, company: Company) -> None:
        self._host, self._selection, self._company = host, selection, company
        self._charging = partial(clock.charging, synchronised=False)
        self.trail: Trail | None = None
        self._taps, self._waste, self._steps = Patches(), Waste(), Steps(host, selection, clock)
        self._latest: dict[int, Handover] = {}
        self._deliveries: list[Delivery] = []
        self._stepped: set[int] = set()
        self._rounds = self._passes = 0
        self._has_stepped = self._has_updated = self.has_stalled = False
        self.noise: Collection[str] = ()
        """Tensors whose gradient is only rounding."""

    def batch_begins(self) -> None:
        self._steps.batch_begins(has_listened=self.trail is not None)
        if self._steps.pace.has_just_stopped:
            self.follow()

    @property
    def listens(self) -> bool:
        return self.trail is not None or self._steps.survey.listens

    def follow(self) -> None:
        """A check is due, or an update is overdue."""
        if self._host.has_flat_copies:
            return
        held = set(map(id, parameters_of(self._host.optimizers())))
        trained = {
            n: t for n, t in self._selection.tensors.items() if (t.requires_grad or id(t) in held) and can_read(t)
        }
        tensors = {name: tensor for name, tensor in trained.items() if not hasattr(tensor, "main_grad")}
        if self.trail is None or list(map(id, tensors.values())) != list(map(id, self.trail.tensors.values())):
            self.stop()
            tally = Tally(trained, self._host.model) if self._company.is_together else None
            self.trail = Trail(tensors, self._host, self._waste, self._charging, tally)
            self._taps, self._rounds, self._passes, self._stepped = tap(self.trail), 0, 0, set()

    def stop(self) -> None:
        self._taps.remove()
        if self.trail is not None and self.trail.tally is not None:
            self.trail.tally.remove()
        self.trail = None

    def update_begins(self, optimizer: Any) -> None:
        self._steps.update_begins(optimizer)
        if self.trail is not None and _torch.running_node() is None:
            self._notice_replacements(self.trail)
            self.trail.update_begins(optimizer)
            self._steps.rehearse(optimizer)
            self._has_stepped = True

    def update_ends(self, optimizer: Any) -> None:
        self._steps.update_ends(optimizer)

    def surveyed(self, *, is_last: bool) -> list[Observation]:
        """What the weights' own schedule has shown by the end of this batch, on this rank."""
        self._steps.batch_ends(self.noise, is_last=is_last)
        return self._steps.take()

    def _notice_replacements(self, trail: Trail) -> None:
        """Nothing can be said of a tensor that has left both the model and the optimizers."""
        present = set(map(id, [*self._host.model.parameters(), *parameters_of(self._host.optimizers())]))
        trail.is_lost |= not present.issuperset(map(id, trail.tensors.values()))

    def handovers(self) -> list[Observation]:
        """Those since the last call. Among ranks they wait in ``deliveries``."""
        assert self.trail is not None
        self.trail.catch_up()
        keyed, self.trail.handovers = [] if self.trail.is_lost else self.trail.handovers, []
        found = list[Handover]()
        for key, handover in keyed:
            earlier = self._latest.get(key)
            self._latest[key] = handover
            self._stepped.add(key)
            found.append(replace(handover, earlier=earlier, discards_again=not earlier or earlier.discarded.passes > 0))
        deliveries, self.trail.deliveries = [] if self.trail.is_lost else self.trail.deliveries, []
        if self._company.is_together:
            self._deliveries += [each if at is None else replace(each, handover=found[at]) for each, at in deliveries]
            return []
        return [replace(each, otherwise=[{}]) if self._company.has_others else each for each in found]

    def deliveries(self) -> list[Delivery]:
        if self.trail is not None:
            self.handovers()
        found, self._deliveries = self._deliveries, []
        return found

    def batch_ends(self, *, is_last: bool = False) -> list[Observation]:
        """Without an update in this batch, it reads only what has already arrived."""
        trail, self._has_stepped, has_stepped = self.trail, False, self._has_stepped
        assert trail is not None
        found = self.handovers() if has_stepped or is_last else []
        self._steps.repeat()
        found += self._steps.take()
        if has_stepped and self._stepped:
            self._rounds, self._passes = self._rounds + 1, trail.passes
        if trail.accounts.skips:
            is_whole_run = is_last and not (self._latest or self.has_stalled or trail.accounts.moved)
            found.append(Skips(trail.accounts.nonfinite, trail.accounts.skips, trail.scale, is_whole_run))
        is_over = trail.is_lost or is_last or trail.passes - self._passes >= LONGEST_WINDOW
        is_over |= bool(trail.accounts.moved) and not self._stepped and not has_stepped and trail.passes > MOST_ROUNDS
        is_whole = has_stepped and self._is_whole(trail)
        if is_over or is_whole:
            found += self._conclude(trail)
            self._has_updated |= bool(self._stepped)
            self.stop()
        return found

    def _is_whole(self, trail: Trail) -> bool:
        """A window that began before the trail did is followed by one more. So is the run's first."""
        if self._rounds < 1 + (bool(trail.began_midway) or not self._has_updated):
            return False
        waiting = (optimizer for optimizer in self._host.optimizers() if id(optimizer) not in self._stepped)
        reached = {id(trail.tensors[name]) for name in trail.accounts.reached}
        return self._rounds >= MOST_ROUNDS or reached.isdisjoint(map(id, parameters_of(waiting)))

    def _conclude(self, trail: Trail) -> Iterator[Observation]:
        self._notice_replacements(trail)
        trail.look_at_weights()
        trail.catch_up()
        if trail.is_lost or not trail.weights:
            return
        if not (self._stepped or trail.accounts.moved or trail.accounts.skips):
            discarded = trail.accounts.take_discarded(trail.tensors)
            yield from [discarded] * (discarded.passes > MOST_ROUNDS)
        elif self._stepped:
            with np.errstate(all="ignore"):
                yield from self._about_weights(trail, self._host.step_number())

    def _about_weights(self, trail: Trail, step: int) -> Iterator[Observation]:
        optimizers, accounts = self._host.optimizers(), trail.accounts
        held, own = set(map(id, parameters_of(optimizers))), set(map(id, self._host.model.parameters()))
        still = [name for name in accounts.reached if name in trail.weights and name not in accounts.moved]
        outside = [name for name, t in trail.tensors.items() if id(t) not in own and name not in accounts.reached]
        has_master_copies = any(name in trail.given for name in outside)
        if not has_master_copies and (strays := tuple(name for name in still if id(trail.tensors[name]) not in held)):
            yield Idle(strays, orphans=len(outside))
        cleared = [name for name in still if id(trail.tensors[name]) in held and name in accounts.cleared]
        yield from self._waste.note(cleared, trail.weights, step)
