"""Follow one training run through the events that its host sends."""

from collections import deque
from collections.abc import Hashable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradguard import _torch
from gradguard.decide.judge import Policy
from gradguard.decide.reporting import inconclusive
from gradguard.errors import Trouble
from gradguard.guard.agenda import MOST_POSTPONED, Agenda
from gradguard.guard.checker import Checker
from gradguard.guard.clock import Clock
from gradguard.guard.device import is_capturing
from gradguard.guard.first_gradients import LOOK_AROUND_EVERY
from gradguard.guard.host import Host
from gradguard.guard.lull import NO_GRADIENT
from gradguard.guard.options import Options
from gradguard.guard.outcome import Halt, Outcomes
from gradguard.guard.ranks.company import Company
from gradguard.guard.ranks.meetings import Meetings
from gradguard.guard.real_step import RealStep
from gradguard.guard.review import Review
from gradguard.guard.selection import Selection
from gradguard.guard.state import State
from gradguard.guard.update.follower import Follower
from gradguard.guard.watch import Watch
from gradguard.report import Report
from gradguard.step.capture import Capture
from gradguard.step.peers import Peers

CAPTURED = (
    "a part of training is being captured into a CUDA graph, whose replays the guard can neither check nor watch. "
    "It goes on with the steps that run outside the graph."
)


class Run:
    """A failure raises ``BrokenGradientError``, or ``Halt`` for the host to catch, from the event that found it."""

    def __init__(self, host: Host, options: Options, state: State, reports: deque[Report]) -> None:
        self._host, self._options, self._schedule, self._coverage = host, options, state.schedule, state.coverage
        self._selection, self._clock = Selection(host, options), Clock(state.schedule, host.device)
        self._outcomes = Outcomes(host, options, state, self._selection, reports)
        reporter = self._reporter = self._outcomes.reporter
        self._company = Company(host.world_size, partial(reporter.warn, on_any_rank=True))
        self._checker = Checker(host, options, lambda: self._selection.tensors, self._company)
        self._new_watch = partial(Watch, self._checker, state.announcements)
        self._watch = self._new_watch(host.device)
        self._follower = Follower(host, self._selection, self._clock, self._company)
        problems = Policy(
            problems_fail=options.problems == "fail", deliberate=options.allow.problems, concerns=options.selects
        )
        review = Review(host, problems, self._follower, self._clock, self._outcomes, lambda: self._watch.has_failed)
        self._agenda = Agenda(host, options, state, self._selection, self._clock, self._checker, reporter)
        self._meetings = Meetings(self._checker, self._agenda, self._follower, review, self._settle, self._stamped)
        self._real: RealStep | None = None
        self._capture: tuple[Capture, Tensor | None] | None = None
        self._hooks = ExitStack()
        self._last: Report | None = None
        self._watching = self._knows_division = False
        self._backwards = 0
        if host.unsupported:
            self._company.close()
            self._settle(self._stamped(inconclusive(host.unsupported)), None, Peers())

    def batch_begins(self, batch: int, place: Hashable = None) -> bool:
        """Says whether the events up to ``batch_ends`` are needed. ``place`` stands for the code that asks."""
        if self._host.unsupported:
            return False
        if self._host.device != self._clock.device:
            self._move_to(self._host.device)
        self._clock.begin_batch()
        self._meetings.batch_begins()
        agenda, self._backwards = self._agenda, 0
        agenda.batch_begins(batch, place)
        self._watching = (self._options.watch_nonfinite or agenda.is_due) and self._host.scaler() is None
        if looks_around := agenda.is_due or batch % LOOK_AROUND_EVERY == 0:
            self._selection.look_around()
        self._follower.batch_begins()
        if agenda.is_due and self._options.only_backward is None and agenda.lull.length < MOST_POSTPONED:
            self._follower.follow()
        return (
            looks_around
            or self._watching
            or self._company.is_together
            or agenda.listens
            or self._follower.listens
            or not self._host.loss_trains_all
        )

    def _move_to(self, device: torch.device) -> None:
        self._clock.move_to(device)
        self._follower.stop()
        self._watch.catch_up()
        self._watch = self._new_watch(device)

    def yields_to_capture(self) -> bool:
        """While a CUDA graph is being captured, the guard takes its hooks off and touches no device."""
        if not is_capturing():
            return False
        self._release()
        self._follower.stop()
        self.warn_once(CAPTURED)
        return True

    def step_begins(self, arguments: tuple[Any, ...]) -> None:
        """The last moment before the user's code, after every hook that may change the batch or the generators."""
        self._release()
        real = self._real = RealStep(arguments)
        if self._agenda.is_due and self._backwards == 0:
            with self._clock.charging():
                real.start = self._checker.save_state(arguments, with_weights=self._selection.spans_updates)
            real.listen(on=self._options.loss_fn is None)
        elif self._watching and not self._host.recovers_steps:
            self._watch.before_forward()

    def step_ends(self, loss: Any) -> None:
        if self._real is None or not self._host.one_loss:
            self._release()
            return
        self._real.listen(on=False)
        if isinstance(loss, Tensor):
            self._real.loss = loss.detach().clone() if self._agenda.is_due else loss.detach()

    def backward_begins(self, scaled: Tensor | None, loss: Tensor, node: Any = None) -> None:
        """``loss`` is from before any scaler, and ``scaled`` what goes into backward.

        A host that measures the scale itself gives the loss's ``node`` in its place.
        """
        if self.yields_to_capture():
            return
        real, ordinal = self._real, self._backwards
        self._backwards += 1
        if real is not None and not self._host.one_loss:
            real.loss, real.ordinal = loss.detach(), ordinal
        self._meetings.backward_begins()
        is_wanted = self._agenda.wants(ordinal, node if scaled is None else scaled.grad_fn)
        if real is not None and real.start is not None and is_wanted:
            with self._clock.charging():
                capture = self._agenda.new_capture()
            self._capture = self._hooks.enter_context(capture), scaled

    def another_backward_ends(self) -> None:
        """One that is not of this step's loss, or not its first. It is only watched."""
        self._hooks.close()
        self._backwards, self._capture = 0, None
        if not self.yields_to_capture() and self._real is not None and self._watching:
            with self._clock.charging(watch=True):
                self._watch.after_backward(self._selection.tensors, self._real)

    def backward_ends(self) -> None:
        self._hooks.close()
        real, captured, self._capture = self._real, self._capture, None
        if real is not None:
            with self._clock.charging(watch=True):
                if self._watching:
                    self._watch.after_backward(self._selection.tensors, real)
                self._agenda.first_gradients.after_backward(self._agenda.batch, is_due=self._agenda.is_due)
        if real is not None and captured is not None:
            self._check(real, *captured)
        # A scaler may skip an update on one rank alone, and an update inside backward is no place to wait.
        if self._company.is_together and (self._host.scaler() is not None or self._meetings.is_overdue):
            self._meetings.hold()

    def _check(self, real: RealStep, capture: Capture, scaled: Tensor | None) -> None:
        with self._clock.charging():
            report = self._agenda.check(real, capture, scaled)
        self._follower.noise = self._agenda.noise
        if report is not None:
            self._meetings.post(report, real)
        if report and self._options.independent_samples and real.ordinal == 0:
            with self._clock.charging():
                observed = self._checker.influence_between_samples(real)
            self._meetings.review(observed, updated=False)
        if report and not self._knows_division:
            with self._clock.charging(synchronised=False):
                division = self._checker.division_over_window(real)
            self._knows_division = division is not None
            self._meetings.review(division or [], updated=False)

    def update_begins(self, optimizer: Any) -> None:
        if self.yields_to_capture():
            return
        if self._selection.is_outdated_by(optimizer):
            self._selection.look_around()
            if self._watching and self._real is not None:
                self._watch.after_backward(self._selection.tensors, self._real)
        if self._host.has_flat_copies:
            self._meetings.meet_again()  # each group of parameters has a step of its own
        if self._host.has_flat_copies and self._watching and self._real is not None:
            self._watch.after_backward(self._selection.with_gradients_for(optimizer), self._real)
        self._selection.before_update(optimizer)
        self._decide_on_starvation()
        self._agenda.starvation.before_update(optimizer)
        self._follower.update_begins(optimizer)
        # A scaler of the user's own leaves found_inf on a fused optimizer, which then skips the update itself.
        suspects = self._watching and getattr(optimizer, "found_inf", None) is None and self._watch.suspects()
        if self._host.scaler() is None:
            self._meetings.before_update(partial(self._look_for_nan, optimizer), suspects=suspects)
        if self._options.problems == "fail" and self._follower.trail and _torch.running_node() is None:
            self._meetings.review(self._follower.handovers(), updated=False)

    def update_without_step(self, optimizer: Any) -> None:
        """An optimizer steps on a rank that has given the guard no step, as only a pipeline's last stage has a loss."""
        if self._company.is_together and not self.yields_to_capture():
            self._meetings.batch_begins()
            self._meetings.before_update(partial(self._look_for_nan, optimizer), suspects=False)

    def _look_for_nan(self, optimizer: Any, peers: Peers) -> None:
        tensors = self._selection.with_gradients_for(optimizer)
        found = self._watch.before_update(optimizer, tensors, self._real or RealStep(()), peers)
        if found is not None:
            self._settle(self._stamped(found[0]), found[1], peers)

    def update_ends(self, optimizer: Any) -> None:
        self._follower.update_ends(optimizer)

    def batch_ends(self) -> None:
        if self._host.unsupported:
            if self._reporter.record_is_due():
                self._reporter.write_record()
            return
        self._release()
        self._clock.end_batch()
        agenda, reporter = self._agenda, self._reporter
        self._selection.end_batch(self._backwards, checked=agenda.has_checked)
        if self._options.watch_nonfinite and (scaler := self._host.scaler()):
            self._watch.follow_scaler(scaler)
        if self._watching:
            has_doubts = agenda.is_due and agenda.postponed > 0
            with self._clock.charging(watch=True):
                spoilt = self._watch.after_batch(self._selection.tensors, has_doubts=has_doubts)
            if spoilt is not None:
                self._meetings.post(spoilt, None)
        agenda.batch_ends()
        if (last := self._last) is not None:
            self._last = None
            reporter.introduce(last, agenda.seconds, max(1, self._schedule.next_batch - agenda.batch))
        reporter.remark_on_dormant(agenda.first_gradients.layers_without_gradient())
        if agenda.starvation.is_overdue(agenda.batch):
            self._decide_on_starvation()
        if reporter.record_is_due():
            with self._clock.charging(synchronised=False):
                reporter.write_record()
        self._meetings.review(self._follower.surveyed(is_last=False), updated=True)
        if self._follower.trail is not None:
            self._meetings.review(self._follower.batch_ends(), updated=True)

    def run_ends(self, *, finished: bool) -> None:
        self._release()
        try:
            if finished:
                with suppress(Halt):
                    self._decide_on_starvation()
                    self._meetings.review(self._follower.surveyed(is_last=True), updated=True)
                if self._agenda.lull.length and not (self._outcomes.has_reported or self._meetings.has_post):
                    self._meetings.post(inconclusive(NO_GRADIENT), None)
                with suppress(Halt):
                    if self._follower.trail is not None:
                        self._meetings.review(self._follower.batch_ends(is_last=True), updated=True)
                    self._meetings.hold(is_last=True)
        finally:
            self._follower.stop()
            self._company.close()
        if not finished:
            self._reporter.break_off()
        else:
            self._watch.catch_up()
            self._clock.catch_up()
            self._selection.look_around()
            wanted = self._selection.wanted()
            self._reporter.conclude([name for name in wanted if name not in self._coverage.covered], len(wanted))

    def drop_batch(self) -> None:
        """It has been left unfinished, and what follows is not this run's."""
        self._release()
        self._follower.stop()
        self._agenda.starvation.held = None

    @property
    def tensors(self) -> Mapping[str, Tensor]:
        return self._selection.tensors

    def decline(self, reason: str) -> None:
        """This rank's steps cannot be checked, and other ranks' may."""
        if (report := self._agenda.appointments.decline(reason)) is not None:
            self._meetings.post(report, None)

    def warn_once(self, text: str) -> None:
        self._reporter.warn_once(text)

    def _decide_on_starvation(self) -> None:
        starvation = self._agenda.starvation
        if starvation.held is not None and (held := starvation.decide()) is not None:
            self._meetings.post(held.report, held.real)

    def _stamped(self, report: Report) -> Report:
        workings = replace(report._workings, usage=self._host.usage.format("allow=[{}]"))
        return replace(report, step=self._host.step_number(), _workings=workings)

    def _settle(self, report: Report, real: RealStep | None, peers: Peers) -> None:
        self._last, blind = report, bool(self._host.unsupported) or report._workings.trouble is Trouble.LAYOUT
        self._coverage.covered.update(report.checked)
        coverage, overhead = self._coverage.share(self._selection.wanted()), self._clock.overhead
        with self._clock.charging():
            self._outcomes.settle(report, real, coverage, overhead, peers, blind=blind)

    def _release(self) -> None:
        self._hooks.close()
        if self._real is not None:
            self._real.listen(on=False)
        self._real = self._capture = None
