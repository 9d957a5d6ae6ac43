"""Values that one replay records and later replays read back."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor

from gradguard.tensors import to_floats


class Provided(NamedTuple):
    """An entry that is None unless a flag on the device is true. All flags are read at once, when a recording ends."""

    flag: Tensor
    value: Any


class Tape:
    """Entries are found by key and turn, so replays may differ in the operations that are not recorded."""

    def __init__(self) -> None:
        self.entries: defaultdict[Hashable, list[Any]] = defaultdict(list)

    def settle(self) -> None:
        places = [(row, i) for row in self.entries.values() for i, entry in enumerate(row) if type(entry) is Provided]
        for (row, i), holds in zip(places, to_floats(row[i].flag for row, i in places), strict=True):
            row[i] = row[i].value if holds else None


class Cursor:
    """One replay's position on a tape."""

    def __init__(self, tape: Tape, *, recording: bool) -> None:
        self.recording, self._entries = recording, tape.entries
        self._turns: dict[Hashable, int] = {}

    def position(self) -> dict[Hashable, int]:
        return {key: len(row) for key, row in self._entries.items()} if self.recording else dict(self._turns)

    @contextmanager
    def back_at(self, position: dict[Hashable, int]) -> Iterator[None]:
        """Read again from there, also while recording."""
        present, (self.recording, self._turns) = (self.recording, self._turns), (False, dict(position))
        try:
            yield
        finally:
            self.recording, self._turns = present

    def put(self, key: Hashable, value: Any) -> None:
        self._entries[key].append(value)

    def take(self, key: Hashable, missing: Any = None) -> Any:
        """The next entry under ``key``, or ``missing`` if the recording has no more."""
        turn = self._turns.get(key, 0)
        self._turns[key] = turn + 1
        entries = self._entries.get(key, ())
        return entries[turn] if turn < len(entries) else missing

    def hold(self, key: Hashable, compute: Callable[[], Any]) -> Any:
        """What ``compute()`` gave at this turn of the recording."""
        value = None if self.recording else self.take(key)
        if value is None:
            value = compute()
            if self.recording:
                self.put(key, value)
        return value
