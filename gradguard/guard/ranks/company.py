"""Whether this guard has those of the other ranks for company, and the groups in which they meet."""

import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from gradguard.guard.patches import Patches
from gradguard.parallel import _private
from gradguard.parallel.group import Group, PeerLeft, RollCall
from gradguard.step.peers import Ranks

ROLL_CALL = 20.0
"""Seconds for which ranks are waited for that should be there already."""
WITHOUT_GUARD = (
    "not every rank has a guard, or some never step an optimizer. This rank checks on its own, if its step does not "
    "communicate, and cannot stop the others. Make a guard on every rank."
)
MISSED = (
    "the ranks have missed each other at an update, so from now on each checks on its own, if its step does not "
    "communicate. They meet whenever an optimizer steps: make that the same on every rank."
)


class Company:
    """A meeting that is missed is the last, and costs at most half of the time for which the run itself would wait."""

    def __init__(self, size: int, warn: Callable[[str], None]) -> None:
        self.has_others = self.is_together = size > 1 and dist.is_initialized()
        self.steps_communicate = self.is_declined = False
        self.size, self.rank = size, dist.get_rank() if self.has_others else 0
        self._warn, self._patches, self.has_given_up = warn, Patches(), False
        self._enrolment: RollCall | None = None
        self._groups: dict[str, Group] = {}
        self._store: Any = None
        self._meetings = 0
        if self.has_others:
            self._timeout = _private.collective_timeout()
            self._listen_for_join()

    @property
    def longest_check(self) -> float:
        return self._timeout / 3 if self.has_others else float("inf")

    def enrol(self) -> None:
        """It waits for nobody. The ranks' guards are paired in their order, and a call that was missed is skipped."""
        if self.is_together and self._enrolment is None:
            store = _within(_private.default_store(), "gradguard")
            while self._enrolment is None or self._enrolment.is_over:
                self._store = _within(store, str(store.add(f"guards of {self.rank}", 1)))
                self._enrolment = RollCall(self._store, "guards", self.size)
            self._enrolment.answer()
            self._meetings, self._timeout = 0, _private.collective_timeout()

    def meeting(self) -> Ranks:
        """Only where the run's own ranks are sure to meet. Whoever catches ``PeerLeft`` has to ``part``."""
        self._meetings += 1
        return Ranks(self._group("updates", "updates"))

    def for_a_check(self, occasion: str) -> Ranks:
        """Raises ``PeerLeft`` unless all ranks come on the same ``occasion``, between the same two meetings."""
        name = f"{self._meetings} {occasion}"
        try:
            self._require_everyone()
            (call := RollCall(self._store, name, self.size)).answer()
            if call.has_everyone(min(ROLL_CALL, self._timeout / 4)):
                return Ranks(self._group("checks", name))
        except (PeerLeft, RuntimeError, ValueError):
            self.part()
        raise PeerLeft("the step communicates with other ranks, and not all of them have come to the check.")

    def part(self) -> None:
        if any(group.has_timed_out for group in self._groups.values()):
            self._give_up(MISSED)
        for group in self._groups.values():
            group.close()
        if self._enrolment is not None and not self._groups:
            with suppress(RuntimeError):  # the store may be gone
                self._enrolment.has_everyone(0)
        self.is_together, self._groups, self._enrolment, self._store = False, {}, None, None

    def close(self) -> None:
        self._patches.remove()
        self.part()

    def _give_up(self, why: str) -> None:
        if not self.has_given_up:
            self.has_given_up = True
            self._warn(why)

    def _require_everyone(self) -> None:
        self.enrol()
        if self._enrolment is None:
            raise PeerLeft
        if not (self._groups or self._enrolment.has_everyone(min(ROLL_CALL, self._timeout / 4))):
            self._give_up(WITHOUT_GUARD)
            raise PeerLeft

    def _group(self, purpose: str, name: str) -> Group:
        """A check that has gone badly may have closed its group, and the next makes another."""
        if purpose not in self._groups or not self._groups[purpose].is_open:
            try:
                self._require_everyone()
                store = _within(self._store, name)
                self._groups[purpose] = Group(store, self.rank, self.size, self._timeout / 2)
            except RuntimeError as error:
                self._give_up(f"the ranks cannot reach each other over gloo, so each checks on its own ({error}).")
                raise PeerLeft from None
        return self._groups[purpose]

    def _listen_for_join(self) -> None:
        """A rank that has run out of data only shadows the others' collectives, until they have run out too."""
        alive = weakref.ref(self)

        def count_those_left(original: Callable[..., float], join: Any) -> float:
            if (company := alive()) is not None:
                company.part()
            left = original(join)
            if company is not None:
                company.is_together = not (left or company.has_given_up)
            return left

        self._patches.wrap(*_private.join_count(), count_those_left)
        weakref.finalize(self, self._patches.remove)


def _within(store: Any, prefix: str) -> Any:
    return dist.PrefixStore(prefix, store)  # type: ignore[attr-defined]
