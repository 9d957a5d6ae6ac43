"""The ranks meet before each update, as the run's own must, and share what each has found since the last.

Any other moment may be one that a rank never comes to: they need not run as many batches, and a backward pass of one
may be waiting for a later pass of another.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import zip_longest
from typing import NamedTuple

from gradguard import _torch
from gradguard.decide.problems.ranks import drifting, miscounts
from gradguard.decide.reporting import inconclusive
from gradguard.diagnosis.crossings import with_nearest_crossing
from gradguard.errors import Trouble
from gradguard.guard.agenda import Agenda
from gradguard.guard.checker import Checker, gravest
from gradguard.guard.ranks.reduction import reduce
from gradguard.guard.real_step import RealStep
from gradguard.guard.review import Review, Reviewed
from gradguard.guard.update.follower import Follower
from gradguard.guard.update.pace import LONGEST_WINDOW
from gradguard.observation import Delivery, Observation, Replicas
from gradguard.parallel.group import PeerLeft
from gradguard.progress import log
from gradguard.report import Report
from gradguard.step.peers import Peers

COMPARISONS = (2, 4, 16)
"""The meetings at which replicas are compared, and then each multiple of the last."""
DRIFTED = "ranks that repeat each other's work have drifted apart, so they no longer compute one loss."


class _Letter(NamedTuple):
    earlier: list[Reviewed]
    """Problems of the update before."""
    reports: list[Report]
    later: list[Reviewed]


class _Flags(NamedTuple):
    """All that travels at most meetings."""

    suspects: bool
    declines: bool
    communicates: bool
    lacks_layout: bool
    compares: bool
    """Replicas, by the schedule or because there is something to tell."""
    wants_check: bool
    wants_opening: bool


class Meetings:
    """A process on its own settles everything at once."""

    def __init__(
        self,
        checker: Checker,
        agenda: Agenda,
        follower: Follower,
        review: Review,
        settle: Callable[[Report, RealStep | None, Peers], None],
        stamp: Callable[[Report], Report],
    ) -> None:
        self._checker, self._company, self._agenda, self._follower = checker, checker.company, agenda, follower
        self._review, self._settle, self._stamp = review, settle, stamp
        self._letter, self._reals = _Letter([], [], []), list[RealStep | None]()
        self._count = self._batches = self._passes = 0
        self._has_drifted = self._has_failed = self._has_said_so = self._has_met = self._is_new = False
        self._had_twins = self.is_overdue = False
        """An update has been made inside backward, where the ranks could not meet."""

    def batch_begins(self) -> None:
        """Ranks that never hear of an update cannot meet."""
        self._has_met, self._batches, self._is_new = False, self._batches + 1, True
        if self._company.is_together:
            with self._parting_on_trouble(), _as_a_parting():
                self._company.enrol()
                if self._batches > LONGEST_WINDOW and not self._count:
                    raise PeerLeft
        self.settle_if_alone()

    def backward_begins(self) -> None:
        self._has_met, self._passes = False, self._passes + 1
        self._checker.occasion = str(self._passes)

    def meet_again(self) -> None:
        """In the middle of an update, when replicas need not be equal."""
        self._has_met = False

    def before_update(self, look_for_nan: Callable[[Peers], None], *, suspects: bool) -> None:
        """Ranks need not have as many optimizers, so they meet at the first, and again only while one ``suspects``."""
        if self._company.is_together and _torch.running_node() is not None:
            self.is_overdue = True
            peers = Peers() if suspects and not self._company.steps_communicate else None
        else:
            peers = None if self._has_met and self._company.is_together else self.hold(suspects=suspects)
            self._has_met = peers is None
        if peers is not None:
            with self._parting_on_trouble():
                look_for_nan(peers)

    @property
    def has_post(self) -> bool:
        return bool(self._letter.reports)

    def post(self, report: Report, real: RealStep | None) -> None:
        """Only a failure's step is kept, and the latest, for the evidence of another rank's."""
        self._reals = [each if r.broken else None for r, each in zip(self._letter.reports, self._reals, strict=True)]
        self._letter.reports.append(self._stamp(report))
        self._reals.append(real)
        self.settle_if_alone()

    def review(self, observed: list[Observation], *, updated: bool, is_earlier: bool = False) -> None:
        if isinstance(found := self._review.of(observed, updated=updated), Report):
            self.post(found, None)
        elif found is not None:
            (self._letter.later if self._letter.reports and not is_earlier else self._letter.earlier).append(found)
            self.settle_if_alone()

    def settle_if_alone(self) -> None:
        if not self._company.is_together and any(self._letter):
            self._deliver(Peers(), [self._letter])

    def hold(self, *, suspects: bool = False, is_last: bool = False) -> Peers | None:
        """The ranks that have met, if any of them ``suspects`` a gradient that is not finite."""
        if self._company.is_together and (self._batches or not is_last):
            self._passes, self._checker.occasion, self.is_overdue = 0, "", False
            with self._parting_on_trouble():
                peers = self._company.meeting()
                return peers if self._share(peers, suspects, is_last) else None
        return Peers() if suspects else None

    @contextmanager
    def _parting_on_trouble(self) -> Iterator[None]:
        try:
            yield
        except PeerLeft:
            self._company.part()
            self.settle_if_alone()

    def _share(self, peers: Peers, suspects: bool, is_last: bool) -> bool:
        company, agenda, replicas = self._company, self._agenda, self._checker.replicas
        is_new, self._is_new, deliveries = self._is_new, False, self._follower.deliveries()
        self._count += is_new
        convention = self._checker.hints.convention
        self._had_twins |= convention is not None and convention.has_twins  # after a drift, a check finds none
        compares = is_last or (is_new and (self._count in COMPARISONS or self._count % COMPARISONS[-1] == 0))
        own = _Flags(
            suspects,
            any(report._workings.trouble is Trouble.LAYOUT for report in self._letter.reports),
            company.steps_communicate,
            not replicas.is_ready,
            compares or any(self._letter),
            *agenda.appointments.wishes(agenda.batch + 1, has_checked=agenda.has_checked),
        )
        *counts, delivered, squares = peers.sum([*own, len(deliveries), len(deliveries) ** 2])
        anyone = _Flags(*map(bool, counts))
        company.is_declined |= anyone.declines
        if anyone.communicates:
            self._checker.join_the_others()
        agenda.appointments.grant(anyone.wants_check, anyone.wants_opening)
        with _as_a_parting():
            if anyone.lacks_layout:
                replicas.layout(peers)
            compared = replicas.compare(peers) if anyone.compares and not anyone.lacks_layout else None
        if compared is not None:
            self._note_drift(compared)
        with _as_a_parting():
            if delivered**2 == peers.size * squares:
                observed = [seen for delivery in deliveries for seen in self._reduce(peers, delivery)]
            else:  # nothing can be said of what the ranks make of their gradients together
                observed = [replace(each.handover, otherwise=[{}]) for each in deliveries if each.handover]
        self.review(observed, updated=is_last)
        if anyone.compares or delivered:
            self._deliver(peers, peers.gather(self._letter))
        return anyone.suspects

    def _note_drift(self, seen: Replicas) -> None:
        if not self._is_spoilt:
            self.review([seen], updated=True, is_earlier=True)
        self._has_drifted |= bool(seen.tensors if self._has_failed else drifting(seen))
        for index, report in enumerate(self._letter.reports) if self._is_spoilt else ():
            if report.broken and (self._has_failed or report._workings.crossings):
                self._letter.reports[index] = replace(inconclusive(DRIFTED), step=report.step)

    def _reduce(self, peers: Peers, delivery: Delivery) -> list[Observation]:
        company, checker = self._company, self._checker
        convention = checker.hints.convention if company.steps_communicate else None
        found = reduce(peers, delivery, checker.replicas, convention, has_stages=company.is_declined)
        in_doubt = [report for report in self._letter.reports if report._workings.crossings]
        may_be_misread = in_doubt and convention and not (convention.has_passed or convention.corrections)
        if convention and may_be_misread and (ratios := miscounts(found[0])):  # the run counts otherwise, so ask again
            checker.hints.convention = replace(convention, corrections=ratios)
            self._letter.reports[:], self._reals = [], []
            self._agenda.appointments.grant(True, False)
            return []
        has_doubts = self._letter.reports[-1:] and not self._letter.reports[-1]
        is_known = convention is None or (convention.has_passed and not (has_doubts or self._is_spoilt))
        return [*filter(None, found if is_known else found[1:])]

    @property
    def _is_spoilt(self) -> bool:
        """Where ranks repeat each other's work, the first drift spreads, and leaves no one loss to check."""
        return self._has_drifted and self._had_twins

    def _deliver(self, peers: Peers, letters: list[_Letter]) -> None:
        reals, self._letter, self._reals = self._reals, _Letter([], [], []), []
        self._settle_problems([letter.earlier for letter in letters], peers)
        rows = list(zip_longest(*(letter.reports for letter in letters)))
        declines = [r for row in rows for r in row if r is not None and r._workings.trouble is Trouble.LAYOUT]
        if declines and not self._has_said_so:
            self._company.is_declined = self._has_said_so = True
            self._settle(declines[0], None, peers)
        for row, real in zip_longest(rows, reals):
            report = gravest(row)
            self._has_failed |= bool(report.broken)
            if report.verdict == "fail" or not self._company.is_declined:
                if report.verdict != "pass" and report.rank is None and self._company.has_others:
                    report = replace(report, rank=self._company.rank)
                self._settle(with_nearest_crossing(report, self._checker.replicas.unequal), real, peers)
        self._settle_problems([letter.later for letter in letters], peers)

    def _settle_problems(self, ranks: list[list[Reviewed]], peers: Peers) -> None:
        for row in zip_longest(*ranks):
            self._review.settle(max(filter(None, row), key=lambda each: len(each.report.problems)), peers)


@contextmanager
def _as_a_parting() -> Iterator[None]:
    """The run must notice no trouble of ours."""
    try:
        yield
    except Exception:
        log.debug("the ranks could not compare what they have seen", exc_info=True)
        raise PeerLeft from None
