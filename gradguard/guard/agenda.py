"""Which backward passes are checked, and when a check is put off."""

import time
from collections.abc import Callable, Collection, Hashable
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from gradguard import _torch
from gradguard.check import Terms
from gradguard.decide.judge import Policy
from gradguard.decide.reporting import inconclusive
from gradguard.errors import Abort, Trouble
from gradguard.guard.checker import Checker
from gradguard.guard.clock import Clock
from gradguard.guard.coverage import room_beside_backward, spare_bytes
from gradguard.guard.first_gradients import FirstGradients
from gradguard.guard.host import Host
from gradguard.guard.lull import LONG, NO_GRADIENT, ONLY_ROUNDING, Lull, nonzero_in
from gradguard.guard.options import Options
from gradguard.guard.ranks.appointments import Appointments
from gradguard.guard.real_step import RealStep
from gradguard.guard.reporter import Reporter
from gradguard.guard.selection import Selection
from gradguard.guard.starvation import Starvation
from gradguard.guard.state import State
from gradguard.guard.turns import Loss, Turns
from gradguard.parallel.group import PeerLeft
from gradguard.parallel.shards import shards_in
from gradguard.report import Report
from gradguard.step.capture import Backprop, Capture
from gradguard.step.peers import Peers

MOST_POSTPONED = 20
"""Batches in a row that may put off a due check before it counts as inconclusive."""
MOST_EMPTY = 4
"""The same for whole checks that find only rounding where a gradient should be."""


class Agenda:
    def __init__(
        self,
        host: Host,
        options: Options,
        state: State,
        selection: Selection,
        clock: Clock,
        checker: Checker,
        reporter: Reporter,
    ) -> None:
        self._host, self._options, self._schedule, self._coverage = host, options, state.schedule, state.coverage
        self._selection, self._clock, self._checker, self._reporter = selection, clock, checker, reporter
        self._company, is_default = checker.company, options.every_n_steps is None
        self.appointments = Appointments(checker.company, state.schedule)
        self.turns = Turns(host, selection, scheduled=not is_default)
        self.starvation, self.lull = Starvation(host, selection), Lull()
        self.first_gradients = FirstGradients(host, selection, self._coverage, seeks=is_default)
        self._loss: Loss | None = None
        self._is_scheduled = self.has_checked = self._was_flat = False
        self.is_due = False
        """This batch may be checked: by the schedule, for a loss that is owed it, or for a tensor that has woken."""
        self.batch = self.postponed = 0
        self.noise: Collection[str] = ()
        """Tensors whose gradient was only rounding."""
        self.seconds = 0.0
        """Of the latest batch's checks."""
        if is_default:  # a resume is when code, libraries and hardware change
            self._schedule.hurry()

    def batch_begins(self, batch: int, place: Hashable) -> None:
        self.batch, self.has_checked, self._was_flat = batch, False, False
        self.appointments.batch_begins()
        self._is_scheduled = self._schedule.claim(batch, only_early=self._company.is_together)
        has_other_cause = self.first_gradients.is_seeking(batch)
        if self._options.only_backward is None:
            may_be_checked = self._is_scheduled or has_other_cause or self.appointments.is_open
            has_other_cause |= self.turns.begin_batch(batch, place, may_be_checked=may_be_checked)
        self.is_due = self.appointments.allow(is_scheduled=self._is_scheduled, has_other_cause=has_other_cause)
        if self.is_due and any(shard.is_midway for shard in shards_in(self._host.model).values()):
            self.is_due = False

    @property
    def listens(self) -> bool:
        is_looking = self.first_gradients.listens(self.batch, is_due=self.is_due)
        return self.turns.is_surveying or is_looking or self.starvation.held is not None

    def wants(self, ordinal: int, node: Any) -> bool:
        """A backward pass is about to start from this node."""
        self._loss = None
        if self.turns.is_surveying:
            with self._clock.charging(synchronised=False):
                self._loss = self.turns.meet(node)
            self.starvation.meet(self._loss)
        has_cause = self._is_scheduled or self.first_gradients.is_seeking(self.batch)
        is_owed = self.appointments.is_open if self._company.steps_communicate else self.turns.is_owed(self._loss)
        return self.is_due and ((has_cause and self._selection.wants(ordinal)) or is_owed)

    def new_capture(self) -> Capture:
        host = self._host
        spare = float("inf") if self._company.steps_communicate else spare_bytes(host.device)
        sample = self._coverage.sample(self._selection.eligible(), spare)
        size = sum(_torch.local_part(tensor).nbytes for tensor in sample.values())
        parks = size > room_beside_backward(host.device)
        return Capture(sample, shards_in(host.model), grad_is_local=host.keeps_grad, parks=parks)

    def check(self, real: RealStep, capture: Capture, scaled: Tensor | None) -> Report | None:
        """None if the check is put off to a later batch, or its verdict to the update."""
        self._selection.updated_in_backward |= capture.updated
        real.updated, backprop = bool(capture.updated), cache(partial(self._backprop, real, capture, scaled))
        if self._company.has_others and real.loss is not None and real.loss.numel() != 1:
            return self.appointments.decline()
        try:
            return self._checker.with_peers("check", partial(self._check, real, capture, backprop))
        except PeerLeft as missed:
            self._reporter.last_obstacle, self.postponed = str(missed), 0
            self.lull.end()
            return self.appointments.miss(self.batch, missed)

    def batch_ends(self) -> None:
        if self.has_checked:
            self._clock.catch_up()
            self.seconds = self._clock.checking
            self._schedule.checked(self.batch, self.seconds)
            if self._is_scheduled:
                self.turns.scheduled_check_ends()
        elif self._was_flat and self._is_scheduled:
            self._schedule.wait()
        if self.starvation.wants_another_check():
            self.appointments.hurry()

    def _check(self, real: RealStep, capture: Capture, backprop: Callable[[], Backprop], peers: Peers) -> Report | None:
        nonzero, missing = self._survey(backprop, capture, peers)
        if not peers.any(self._is_scheduled or self.turns.is_owed(self._loss) or self.first_gradients.finds(nonzero)):
            return None
        is_flat = not nonzero and peers.any(bool(capture.parameters))
        self._was_flat |= is_flat
        if is_flat and not peers.any(self.lull.lengthen()):
            self._coverage.move_on(capture.parameters)
            return None
        report = self._measure(real, backprop, missing, peers)
        self.appointments.keep(report)
        is_held = self._options.cuts != "fail" and self.starvation.holds(report, real, self._loss, missing, self.batch)
        recorded = replace(report, checked=()) if is_held else report
        self._coverage.record(capture.parameters, recorded, may_shrink=peers.size == 1)
        if report.verdict == "pass" and not report.checked:
            report = replace(inconclusive(ONLY_ROUNDING if nonzero else NO_GRADIENT), unexercised=report.unexercised)
            if is_flat:  # the check stays owed, even once the user has been told
                self._reporter.last_obstacle = report.reason
                return report if self.lull.length >= LONG else None
            if self._postpones(report, MOST_POSTPONED // MOST_EMPTY):
                return None
        elif report._workings.trouble is Trouble.THIS_BATCH and self._postpones(report, 1):
            return None
        self.postponed, self.has_checked, self.noise = 0, True, report.unexercised
        self.lull.end()
        self.turns.checked(self._loss)
        self.first_gradients.checked(nonzero)
        return None if is_held else self._coverage.noting_shortage(report)

    def _survey(self, backprop: Callable[[], Backprop], capture: Capture, peers: Peers) -> tuple[set[str], list[str]]:
        """The sampled tensors that have a gradient on any rank, and those that have none at all on this one."""
        nonzero, missing = list(capture.parameters), list[str]()
        with suppress(Exception, Abort):  # the check meets the same obstacle, and reports it
            gradients = backprop().gradients
            nonzero, missing = nonzero_in(gradients, self._host.device), [n for n in gradients if gradients[n] is None]
        return set(peers.union(nonzero)), missing

    def _measure(self, real: RealStep, backprop: Callable[[], Backprop], missing: list[str], peers: Peers) -> Report:
        options = self._options
        owed_a_gradient = self._selection.optimized() - self.starvation.fed_by_others(self._loss, missing)
        patience = self._schedule.patience(self._clock.running, on_gpu=self._host.device.type == "cuda")
        deadline = time.monotonic() + min(options.max_seconds or patience, self._company.longest_check)
        policy = Policy(options.cuts == "fail", options.must_check)
        terms = Terms(policy, options.allow, owed_a_gradient, deadline=deadline)
        return self._checker.check(real, backprop, terms, self.batch * 1024 + real.ordinal, peers)

    def _postpones(self, report: Report, by: int) -> bool:
        self.postponed, self._reporter.last_obstacle = self.postponed + by, report.reason
        return self.postponed <= MOST_POSTPONED

    def _backprop(self, real: RealStep, capture: Capture, scaled: Tensor | None) -> Backprop:
        if not all(map(torch.nn.parameter.is_lazy, self._selection.lazy)):
            raise Abort("the step has just built a lazy layer, which a replay cannot do again.", Trouble.THIS_BATCH)
        if not capture.parameters:
            reason = "no parameter that requires a gradient is left by include and exclude, or can be read."
            raise Abort(reason, Trouble.THIS_BATCH)
        real.scale = self._host.loss_scale()
        return self._selection.answerable(capture.result(real.loss_behind(scaled), real.scale), capture.parameters)
