"""Tell the user: the console, warnings, loggers and alerts. Each thing is told once."""

import logging
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from gradguard.allow import entry_for_problem
from gradguard.dashboard.overview import state_of
from gradguard.dashboard.record import Activity, Finding
from gradguard.errors import GradGuardWarning
from gradguard.guard.batch_parts import ON_A_PART
from gradguard.guard.host import Host
from gradguard.guard.selection import Selection
from gradguard.guard.state import State
from gradguard.message import count, describe_cut, merged, some_of, summary
from gradguard.outputs import findings
from gradguard.outputs.alerts import Alert, send_alerts
from gradguard.outputs.board import Board, problem_scalars, scalars
from gradguard.outputs.recorder import Recorder
from gradguard.progress import say, show_warning
from gradguard.report import Cut, Report

_NO_BACKWARD = "The guard saw no backward pass in a batch that was due."
_IDLE = (
    "A zero-initialised layer hides those before it until it has been updated, so give a preflight {}. "
    "Otherwise look for a round, an argmax or a cast to integers, which pass no gradient."
)


class Reporter:
    def __init__(self, host: Host, state: State, selection: Selection, alerts: Sequence[Alert]) -> None:
        self._host, self._told, self._alerts = host, state.announcements, alerts
        self._schedule, self._selection = state.schedule, selection
        self._speaks = host.rank == 0
        self._board, self._recorder = Board(host.tensorboard_writers), Recorder(state.record, host.step_number())
        self._state_written = ""
        if state.record.is_empty and (told := self._told).verdicts.total():
            self._recorder.inherit(
                host.step_number(), has_failed=told.has_failed, broken=told.broken, problems=told.problems
            )
        self._cuts: set[str] = set()
        self._excused: set[str] = set()
        self._problems: dict[str, None] = {}
        self._unexercised: set[str] = set()
        self._this_fit: Counter[str] = Counter()
        self._parts, self._is_declined = 0, False
        self.last_obstacle, self._introduced = "", False

    def warn_once(self, text: str) -> None:
        if self._told.first_time(text):
            self._warn_and_record(text)

    def _warn_and_record(self, text: str) -> None:
        self._recorder.add_findings([findings.of_warning(text, self._host.step_number())])
        self._board.note_change()
        self.warn(text)

    def warn(self, text: str, *, on_any_rank: bool = False) -> None:
        if self._speaks or on_any_rank:
            show_warning(text, GradGuardWarning)

    def publish(self, report: Report, coverage: float, overhead: float, *, ends_run: bool, blind: bool = False) -> None:
        told = self._told
        self.last_obstacle = report.reason if report.verdict == "inconclusive" else self.last_obstacle
        self._this_fit[report.verdict] += 1
        self._is_declined |= blind
        self._cuts.update(cut.location for cut in report.cuts)
        self._unexercised.update(report.unexercised)
        is_last = ends_run and report.verdict == "fail"
        news = told.track(report, blind) or is_last
        new_cuts = [cut for cut in report.cuts if told.first_time(f"cut {cut.module} {cut.location}")]
        excused = report._workings.excused if report.verdict != "fail" else ()
        self._excused.update(line for line, _, _ in excused)
        new_excuses = [(text, entry) for line, text, entry in excused if told.first_time(f"excused {line}")]
        new_reason = report.verdict == "inconclusive" and told.first_time(_obstacle_of(report))
        with self._sparing_the_run("keeping the dashboard's record"):
            self._record_check(report, coverage, overhead)
        if self._speaks:
            figures = scalars(report, coverage, overhead, len(self._problems))
            self._log(report, figures, as_text=news or new_reason or bool(new_cuts or new_excuses), is_last=is_last)
            if news:
                self._alert(report, last=is_last)
        for text, entry in new_excuses:
            self.warn(f"{text} If it is deliberate: {self._allowing(entry)}")
        if report.verdict == "pass":
            self._remark_on_pass(report, new_cuts, cleared=news)
        elif new_reason:
            self.warn(str(report))

    def publish_problems(self, report: Report, replaced: Report | None, *, ends_run: bool) -> None:
        for tally in (self._this_fit, self._told.verdicts):
            tally[report.verdict] += 1
            tally.subtract([] if replaced is None else [replaced.verdict])
        self._problems.update((problem.kind, None) for problem in report.problems)
        new = [problem for problem in report.problems if self._told.first_time(f"problem {problem.kind}")]
        self._recorder.mark_problem(report.step or 0, on_last_check=replaced is not None)
        self._recorder.add_findings(
            findings.of_problem(problem, report, self._allowing(entry_for_problem(problem.kind)))
            for problem in report.problems
        )
        if self._speaks:
            figures = problem_scalars(report, len(self._problems))
            self._log(report, figures, as_text=bool(new) or ends_run, is_last=ends_run)
            if new or ends_run:
                self._alert(report, last=ends_run)
        for problem in () if ends_run else new:
            remedy = self._allowing(entry_for_problem(problem.kind))
            self.warn(f"a problem at step {report.step}, {problem} If it is deliberate: {remedy}")

    def _allowing(self, entry: str) -> str:
        return self._host.usage.format(f"allow=[{entry}]")

    def _record_check(self, report: Report, coverage: float, overhead: float) -> None:
        recorder = self._recorder
        recorder.record.coverage, recorder.record.overhead = coverage, overhead
        recorder.list_tensors(self._selection.wanted())
        recorder.add_check(report)
        recorder.add_findings(self._findings_of(report))

    def _findings_of(self, report: Report) -> Iterator[Finding]:
        if report.verdict == "fail":
            yield findings.of_failure(report, self._host.model)
            return
        for line, text, entry in report._workings.excused:
            yield findings.of_excused(line, text, report.step, self._allowing(entry))
        if report.verdict == "inconclusive":
            yield findings.of_obstacle(report, _obstacle_of(report))
        else:
            for cut in merged(report.cuts):
                yield findings.of_cut(cut, report.step, self._allowing(_entry_for(cut)))
            if part := _part_of_the_batch(report):
                yield findings.of_part(part, report.step)

    def _alert(self, report: Report, *, last: bool) -> None:
        for mishap in send_alerts(self._alerts, report, last=last):
            say(mishap, logging.WARNING)

    def _remark_on_pass(self, report: Report, new_cuts: list[Cut], *, cleared: bool) -> None:
        for cut in merged(new_cuts):
            remedy = self._allowing(_entry_for(cut))
            self.warn(f"a cut in {describe_cut(cut)}. If it is deliberate: {remedy}")
        if part := _part_of_the_batch(report):
            self._parts += 1
            if self._told.first_time("a part"):
                self.warn(
                    f"the pass at step {report.step} is for a part of the batch only. {part} "
                    "A fault that needs the whole batch would not have shown: run a few steps with memory to spare."
                )
        if cleared and self._speaks:
            say(f"the gradients are right again. {summary(report)}")

    def remark_on_dormant(self, layers: list[str]) -> None:
        if layers and self._told.first_time("mostly idle"):
            remedy = self._host.usage.format("exclude=[...]")
            self._warn_and_record(
                f"{count(len(layers), 'layer')} had no gradient in the early batches, and so neither learnt nor could "
                f"be checked: {some_of(layers)}. Look for a layer that the loss does not use, a dead activation, or a "
                f"round, an argmax or a cast to integers. If it is deliberate, freeze them, or use {remedy}"
            )

    def _log(self, report: Report, figures: dict[str, float], *, as_text: bool, is_last: bool) -> None:
        for logger in self._host.loggers():
            with self._sparing_the_run(f"logging to {type(logger).__name__}"):
                logger.log_metrics(figures, step=report.step)
        self._board.note_change()
        if is_last:
            self._recorder.record.activity = "stopped"
        is_news = as_text or state_of(self._recorder.record)[0] != self._state_written
        if is_last or self._board.is_due(for_news=is_news):
            self.write_record()
        if as_text:
            with self._sparing_the_run("writing to TensorBoard"):
                self._board.announce(report)
        for logger in self._host.loggers() if report.verdict == "fail" else ():
            with self._sparing_the_run(f"flushing {type(logger).__name__}"):
                logger.save()
                self._board.flush()

    @contextmanager
    def _sparing_the_run(self, doing: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self._told.first_time(doing):
                say(f"{doing} failed ({type(error).__name__}: {error})", logging.WARNING)

    def introduce(self, report: Report, seconds: float, batches_ahead: int) -> None:
        if self._speaks and report.verdict == "pass" and not self._introduced:
            self._introduced = True
            part = ", on a part of the batch" if _part_of_the_batch(report) else ""
            ahead = count(batches_ahead, "batch", "es")
            say(f"{summary(report)}{part}. It took {seconds:.2g} s; the next check is in {ahead}.")

    def record_is_due(self) -> bool:
        return self._speaks and self._board.is_due()

    def write_record(self) -> None:
        record = self._recorder.record
        with self._sparing_the_run("writing to TensorBoard"):
            record.step, self._state_written = self._host.step_number(), state_of(record)[0]
            if self._schedule.training_seconds and not self._host.unsupported:
                record.overhead = self._schedule.overhead
            self._board.write(record)

    def break_off(self) -> None:
        """An error has ended the fit, or a loop's guard is given another state."""
        if self._board.has_begun:
            self._end_record("interrupted")

    def _end_record(self, activity: Activity) -> None:
        if self._speaks and self._recorder.record.activity == "running":
            self._recorder.record.activity = activity
            self._recorder.list_tensors(self._selection.wanted())
            self.write_record()
            with self._sparing_the_run("writing to TensorBoard"):
                self._board.flush()

    def conclude(self, uncovered: list[str], eligible: int) -> None:
        tally, told, coverage = self._this_fit, self._told, (eligible - len(uncovered)) / max(eligible, 1)
        self._recorder.record.coverage = coverage
        self._end_record("finished")
        if self._speaks:
            verdicts = ", ".join(f"{tally[verdict]} {verdict}" for verdict in ("pass", "fail", "inconclusive"))
            missing = f" (not {some_of(uncovered)})" if uncovered and coverage else ""
            discarded = f"; {count(told.discarded, 'non-finite gradient')} discarded" if told.discarded else ""
            parts = f"; {count(self._parts, 'pass', 'es')} on a part of the batch only" if self._parts else ""
            excused = f"; {count(len(self._excused), 'inexact gradient')} excused" if self._excused else ""
            cost = self._cost()
            problems = f"{count(len(self._problems), 'open problem')} ({', '.join(self._problems)}); "
            say(
                f"{problems * bool(self._problems)}"
                f"{count(tally.total(), 'check')} ({verdicts}); {coverage:.0%} of parameter tensors covered{missing}; "
                f"{count(len(self._cuts), 'cut')}{excused}{parts}{discarded}{cost}.",
                logging.WARNING if self._problems else logging.INFO,
            )
        if self._host.unsupported or self._is_declined:
            return  # its one warning has been given
        if not told.verdicts["pass"] + told.verdicts["fail"]:
            why = f"The last obstacle: {self.last_obstacle}" if self.last_obstacle else _NO_BACKWARD
            self.warn(f"this fit ended without a single conclusive check, so its gradients are unchecked. {why}")
        elif len(idle := self._unexercised.intersection(uncovered)) > eligible / 2 and told.first_time("mostly idle"):
            advice = _IDLE.format(self._host.four_batches)
            self.warn(f"{len(idle)} of {eligible} tensors had no gradient in any check, and so are unchecked. {advice}")

    def _cost(self) -> str:
        """In a short run the early checks are a large share, which says nothing of a long one."""
        schedule = self._schedule
        if self._host.unsupported or not schedule.training_seconds:
            return ""
        if schedule.is_in_debt:
            return f"; overhead {schedule.check_seconds + schedule.watch_seconds:.1f} s, mostly for the early checks"
        return f"; overhead {schedule.overhead:.1%}"


def _obstacle_of(report: Report) -> str:
    """The reason without its figures, which differ from check to check."""
    return re.sub(r"-?\d[\d.e+-]*", "#", report.reason)


def _entry_for(cut: Cut) -> str:
    return f'"{os.path.basename(cut.location)}"'


def _part_of_the_batch(report: Report) -> str:
    return next((note for note in report.notes if note.startswith(ON_A_PART)), "")
