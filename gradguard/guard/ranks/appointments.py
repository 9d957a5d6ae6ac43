"""Make the ranks' checks fall together. Only those that go by a count need no agreement at an update."""

from gradguard.decide.reporting import inconclusive
from gradguard.errors import Trouble
from gradguard.guard.ranks.company import Company
from gradguard.guard.schedule import Schedule
from gradguard.measurement import Obstacle
from gradguard.parallel.group import PeerLeft
from gradguard.report import Report
from gradguard.step.peers import IN_STAGES

MOST_MISSES = 2
"""In a row. The first may be that of a rank which did not yet know that the steps communicate."""


class Appointments:
    def __init__(self, company: Company, schedule: Schedule) -> None:
        self._company, self._schedule = company, schedule
        self.is_open = False
        """Until the next update, any backward pass may be checked for the sake of one rank."""
        self._wants_check = self._wants_opening = self._has_missed = self._has_declined = self._has_said_alone = False
        self._misses, self._is_granted = 0, False

    def batch_begins(self) -> None:
        if self._is_granted:
            self._is_granted = False
            self._schedule.hurry()

    def allow(self, *, is_scheduled: bool, has_other_cause: bool) -> bool:
        """Whether this batch may be checked."""
        company = self._company
        if self._has_declined or (company.steps_communicate and (company.is_declined or self._has_missed)):
            self._has_missed &= company.is_together
            return False
        if not company.steps_communicate:
            return is_scheduled or has_other_cause
        self._wants_opening |= has_other_cause
        return is_scheduled or self.is_open

    def hurry(self) -> None:
        if self._company.is_together:
            self._wants_check = True
        else:
            self._schedule.hurry()

    def wishes(self, next_batch: int, *, has_checked: bool) -> tuple[bool, bool]:
        """For the batches after this update: a scheduled check, and an opening."""
        is_ripe = not has_checked and self._schedule.is_ripe(next_batch)
        return self._wants_check or self._has_missed or is_ripe, self._wants_opening

    def grant(self, check: bool, opening: bool) -> None:
        """What any rank has wished for."""
        self._is_granted, self.is_open = check or self._is_granted, opening
        self._wants_check = self._wants_opening = self._has_missed = False

    def keep(self, report: Report) -> None:
        self._misses = 0
        self._has_declined |= report._workings.trouble is Trouble.LAYOUT

    def miss(self, batch: int, why: PeerLeft) -> Report | None:
        """The step communicates, and not all ranks were there."""
        if self._company.is_together:
            self._misses, self._has_missed = self._misses + 1, True
            return self.decline() if self._misses >= MOST_MISSES else None
        self._schedule.checked(batch, 0.0)
        has_said, self._has_said_alone = self._has_said_alone, True
        return None if has_said else inconclusive(Obstacle(str(why), Trouble.PEER))

    def decline(self, reason: str = IN_STAGES) -> Report | None:
        has_declined, self._has_declined = self._has_declined, True
        return None if has_declined else inconclusive(Obstacle(reason, Trouble.LAYOUT))
