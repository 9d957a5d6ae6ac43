"""The places in a script that call ``backward``, and whether the next to do so may be checked."""

from dataclasses import dataclass
from functools import lru_cache
from types import FrameType

from gradguard.guard.schedule import EARLY
from gradguard.guard.turns import MOST_PLACES, PATIENCE
from gradguard.hosts.script.recovery.frames import frames_from
from gradguard.message import short
from gradguard.replay.sites import is_users

LEAD = 4
"""Backward passes. A forward pass may lie that far before its own, as a generator's does."""


@dataclass
class _Place:
    turns: int = 0
    batch: int = 0
    gap: int = 0
    """Backward passes between its last two turns."""
    is_owed: bool = False


def caller_of_backward(frame: FrameType) -> tuple[str, int]:
    """Beyond what only passes the call on, as ``accelerator.backward`` does."""
    for each in frames_from(frame):
        code = each.f_code
        if is_users(code.co_filename) and not (code.co_name == "backward" and "-packages" in code.co_filename):
            return code.co_filename, each.f_lineno
    return "unknown", 0


@lru_cache
def name_of(file: str, line: int) -> str:
    return f"{short(file)}:{line}"


class Places:
    """A step has to be recorded before anyone knows whose it is."""

    def __init__(self, *, scheduled: bool) -> None:
        self._early = EARLY[:1] if scheduled else EARLY
        self._places: dict[tuple[str, int], _Place] = {}
        self._until = LEAD

    def is_new(self, where: tuple[str, int]) -> bool:
        return where not in self._places and len(self._places) < 4 * MOST_PLACES

    def had_its_turn(self, where: tuple[str, int], batch: int, *, is_owed: bool) -> None:
        if self.is_new(where):
            self._places[where] = _Place(batch=batch)
            self.expect_another(batch)
        if (place := self._places.get(where)) is not None:
            place.turns, place.gap, place.batch, place.is_owed = place.turns + 1, batch - place.batch, batch, is_owed
        self._until = max(self._until, batch + 2) if is_owed else self._until

    def expect_another(self, batch: int) -> None:
        self._until = max(self._until, batch + LEAD)

    def lead(self) -> int:
        return LEAD if len(self._places) > 1 else 1

    def expects_a_check(self, batch: int) -> bool:
        several = len(self._places) > 1
        waiting = (p for p in self._places.values() if p.is_owed or (several and p.turns in self._early))
        return batch < self._until or any(p.gap - LEAD <= batch - p.batch <= p.gap + 2 * PATIENCE for p in waiting)
