"""Have what was observed of the updates judged, and settle the problems that it shows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from gradguard.allow import entry_for_problem
from gradguard.decide.judge import Policy
from gradguard.decide.reporting import inconclusive, report_on_updates
from gradguard.guard.clock import Clock
from gradguard.guard.host import Host
from gradguard.guard.outcome import Outcomes
from gradguard.guard.update.follower import Follower
from gradguard.observation import Observation, Skips
from gradguard.report import Report
from gradguard.step.peers import Peers


class Reviewed(NamedTuple):
    report: Report
    updated: bool
    stands_alone: bool


@dataclass(frozen=True)
class Review:
    host: Host
    policy: Policy
    follower: Follower
    clock: Clock
    outcomes: Outcomes
    has_applied_nan: Callable[[], bool]

    def of(self, observed: list[Observation], *, updated: bool) -> Reviewed | Report | None:
        """A ``Report`` says that nothing could be checked."""
        if not observed:
            return None
        if self.has_applied_nan():  # so those updates were not skipped
            observed = [seen for seen in observed if not isinstance(seen, Skips)]
        skips = [seen for seen in observed if isinstance(seen, Skips)]
        with self.clock.charging(synchronised=False):
            report = report_on_updates(observed, self.policy)
        if not report.problems:
            if any(seen.is_whole_run for seen in skips) and not self.outcomes.has_reported:
                return inconclusive("every update of this run was skipped, as its gradient was not finite.")
            return None
        allow = tuple(dict.fromkeys(entry_for_problem(problem.kind) for problem in report.problems))
        workings = replace(report._workings, allow=allow, usage=self.host.usage.format("allow=[{}]"))
        if skips:
            self.follower.stop()
            self.follower.has_stalled = True
        return Reviewed(replace(report, step=self.host.step_number(), _workings=workings), updated, bool(skips))

    def settle(self, found: Reviewed, peers: Peers) -> None:
        with self.clock.charging(synchronised=False):
            self.outcomes.settle_problems(found.report, peers, updated=found.updated, stands_alone=found.stands_alone)
