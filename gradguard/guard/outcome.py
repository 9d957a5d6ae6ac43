"""What follows a report: evidence, logs and alerts, and then the user's choice of raising, stopping or going on."""

import os
import posixpath
from collections import deque
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace

from torch import Tensor

from gradguard import _torch
from gradguard.errors import Abort, BrokenGradientError
from gradguard.guard.host import Host
from gradguard.guard.options import Options
from gradguard.guard.ranks.layout import Layout
from gradguard.guard.real_step import RealStep
from gradguard.guard.reporter import Reporter
from gradguard.guard.selection import Selection
from gradguard.guard.state import State
from gradguard.outputs.evidence import DEFAULT_FOLDER, Folder, write_evidence
from gradguard.parallel.group import PeerLeft
from gradguard.report import Report
from gradguard.step.peers import Peers
from gradguard.step.step import Start

MOST_FOLDERS = 3
"""Evidence folders per fit and rank."""


class Halt(Abort):
    """Leaves the batch before its update, for ``on_failure="stop"``."""

    def __init__(self, loss: Tensor | None) -> None:
        super().__init__()
        self.loss = loss


class Outcomes:
    def __init__(
        self, host: Host, options: Options, state: State, selection: Selection, reports: deque[Report]
    ) -> None:
        self._host, self._options, self._announcements, self._reports = host, options, state.announcements, reports
        self.reporter = Reporter(host, state, selection, options.alerts)
        address = os.path.join(host.log_folder(), DEFAULT_FOLDER) if options.evidence is True else options.evidence
        self._folder, self._folders_written = None if address is False else Folder.at(address), 0
        self.has_reported = False

    def settle(
        self,
        report: Report,
        real: RealStep | None,
        coverage: float,
        overhead: float,
        peers: Peers,
        *,
        blind: bool = False,
    ) -> None:
        on_failure = self._options.on_failure
        news = report.verdict == "fail" and peers.any(on_failure != "warn" or self._announcements.is_news(report))
        if report.verdict == "fail" and not report._workings.consequence:
            report = replace(report, _workings=replace(report._workings, consequence=self._consequence(real)))
        if news:
            report = self._with_evidence(report, real, peers)
        self._reports.append(report)
        self.reporter.publish(report, coverage, overhead, ends_run=on_failure != "warn", blind=blind)
        self.has_reported = True
        if news:
            self._fail(report, real.loss if real else None, peers)

    def settle_problems(self, found: Report, peers: Peers, *, updated: bool, stands_alone: bool) -> None:
        """They join the report of the check whose update they belong to. As a failure, they take its place."""
        fails, ends_run = found.verdict == "fail", self._options.on_failure != "warn"
        earlier = self._reports.pop() if self.has_reported and not stands_alone else None
        problems = tuple(
            {p.kind: p for p in (*found.problems, *(() if earlier is None else earlier.problems))}.values()
        )
        if earlier is not None and (earlier.broken or not fails):
            report = replace(earlier, problems=problems)
        else:
            consequence = "The last update has been made." if updated and ends_run else self._consequence(None)
            report = replace(found, problems=problems, _workings=replace(found._workings, consequence=consequence))
        self._reports.append(report)
        self.has_reported = True
        self.reporter.publish_problems(report, earlier, ends_run=fails and ends_run)
        if fails and ends_run:
            self._fail(report, None, peers)

    def _fail(self, report: Report, loss: Tensor | None, peers: Peers) -> None:
        on_failure, is_cut_off = self._options.on_failure, peers.size < self._host.world_size
        if on_failure != "warn":
            with suppress(PeerLeft):
                peers.any(True)  # a launcher kills all ranks when one exits, and rank 0 may still be alerting
        if on_failure == "raise" or (on_failure == "stop" and is_cut_off):  # the others would wait for it
            raise BrokenGradientError(report)
        self.reporter.warn(str(report), on_any_rank=is_cut_off)
        if on_failure == "stop":
            raise Halt(loss)

    def _consequence(self, real: RealStep | None) -> str:
        if real is not None and real.updated:
            return (
                "An optimizer steps inside backward here, so the weights have already been updated with this gradient."
            )
        if self._options.on_failure == "warn":
            return 'Training goes on with this gradient, since on_failure="warn".'
        return "No weight has been updated with this gradient."

    def _with_evidence(self, report: Report, real: RealStep | None, peers: Peers) -> Report:
        """The rank that has failed writes first. Of the weights that others share, each is written once."""
        if peers.size == 1:
            return self._written(report, real)
        first, holders = report.rank or 0, Layout(peers, dict(self._host.model.named_parameters())).holders
        report = peers.gather(self._written(report, real) if peers.rank == first else report)[first]
        if peers.rank != first and report.evidence is not None:
            elsewhere = [name for name, ranks in holders.items() if first in ranks or ranks[0] != peers.rank]
            is_whole = all(first in holders[name] for name in elsewhere)
            self._written(report, real, elsewhere, posixpath.basename(report.evidence) if is_whole else None)
        return report

    def _written(
        self, report: Report, real: RealStep | None, elsewhere: Collection[str] = (), weights_in: str | None = None
    ) -> Report:
        if real is None or self._folder is None or self._folders_written >= MOST_FOLDERS:
            return report
        self._folders_written += 1
        host = self._host
        sharded = any(map(_torch.is_sharded, host.model.parameters())) or bool(elsewhere and not weights_in)
        setup = {**host.setup(), "device": host.device.type, "sharded": sharded, "backward": real.ordinal}
        setup |= {"weights_in": weights_in} if elsewhere and not sharded else {}
        name = f"step-{report.step}" + (f"-rank-{host.rank}" if host.world_size > 1 else "")
        try:
            if not isinstance(real.start, Start):
                raise RuntimeError("the state before the step was not saved")
            if self._options.evidence is True:
                self._folder.hide_from_git()
            folder = write_evidence(self._folder, name, report, real.start, real.arguments, setup, elsewhere)
            return replace(report, evidence=folder)
        except (Exception, Abort) as error:
            return report._with_note(f"The evidence could not be written ({type(error).__name__}: {error}).")
