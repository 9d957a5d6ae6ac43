"""The other processes of a distributed run, and the handshake that keeps a failing one from stranding them."""

import pickle
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from enum import IntEnum
from typing import Any, NoReturn, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from gradguard.errors import Abort, Trouble
from gradguard.parallel.group import Group, PeerLeft

T = TypeVar("T")
Key = TypeVar("Key", bound=Hashable)
Numbers = NDArray[np.float64]

LOAD = 496
"""Bytes that travel with a handshake."""
IN_STAGES = (
    "the ranks do not run their steps together, as the stages of a pipeline do not. "
    "Run a few steps of the whole model without a pipeline to check it."
)


class Signal(IntEnum):
    """What a rank is about to do. All ranks announce it before each collective, and go on only if they agree."""

    COLLECTIVE = 0
    TRANSFER = 1
    EXCHANGE = 2
    REPLAY_DONE = 3
    REPLAY_FAILED = 4
    LEAVING = 5


class PeerReplayFailed(Abort):
    """A replay failed on another rank. All ranks know, and may try something else together."""


class Peers:
    """A process on its own."""

    rank, size = 0, 1

    def meet(self, signal: Signal) -> None:
        pass

    def transfer(self, tensor: Tensor, peer: int, tag: int, *, sends: bool) -> None:
        raise Abort("the step sends tensors to other ranks, which take no part in this check.")

    def add(self, values: Numbers) -> Numbers:
        return values

    def sum(self, values: Sequence[float]) -> list[float]:
        return list(values)

    def gather(self, value: T) -> list[T]:
        return [value]

    def any(self, flag: bool) -> bool:
        return self.total(flag) > 0

    def total(self, value: float) -> float:
        return self.sum([value])[0]

    def max(self, value: float) -> float:
        return max(self.gather(value))

    def union(self, items: Iterable[T]) -> list[T]:
        """In the same order on every rank."""
        return list(dict.fromkeys(item for found in self.gather(list(items)) for item in found))

    def add_by_key(self, rows: Mapping[Key, Numbers]) -> dict[Key, tuple[Numbers, int]]:
        """For each of this rank's rows, the sum of those with its key and length, and how many they are."""
        keys = self.union((key, len(row)) for key, row in rows.items())
        own = [np.append(rows[key], 1) if len(rows.get(key, ())) == n else np.zeros(n + 1) for key, n in keys if n]
        totals = np.split(
            self.add(np.concatenate([np.zeros(0), *own])), np.cumsum([len(row) for row in own], dtype=int)
        )
        found = dict(zip((key for key in keys if key[1]), totals, strict=False))
        return {key: (t[:-1], int(t[-1])) for key, row in rows.items() if (t := found.get((key, len(row)))) is not None}

    def leave(self) -> None:
        pass


class Apart(Peers):
    """One rank of several, which checks on its own until its step turns out to communicate."""

    is_needed_elsewhere = False

    def meet(self, signal: Signal) -> None:
        if signal is Signal.COLLECTIVE:
            self._give_up()

    def transfer(self, tensor: Tensor, peer: int, tag: int, *, sends: bool) -> None:
        self._give_up()

    def _give_up(self) -> NoReturn:
        self.is_needed_elsewhere = True
        raise PeerLeft("the step communicates with other ranks, which take no part in this check.")


class Ranks(Peers):
    """All ranks, for the length of one check or one meeting."""

    def __init__(self, group: Group) -> None:
        self.rank, self.size, self._group = group.rank, group.size, group
        self._left = False
        self._under_way: Counter[tuple[int, int, int]] | None = None
        """Transfers by sender, receiver and tag. None until there has been one."""

    def meet(self, signal: Signal) -> None:
        self._shake_hands(signal)
        if signal is Signal.REPLAY_DONE and self._under_way is not None:
            if self._under_way.total():
                self._give_up(IN_STAGES, Trouble.LAYOUT)
            self._group.finish_sending()

    def transfer(self, tensor: Tensor, peer: int, tag: int, *, sends: bool) -> None:
        """Through our own group, and only a receive whose send is known. So no rank waits for what never comes."""
        self._under_way = self._under_way or Counter()
        route = (self.rank, peer, tag) if sends else (peer, self.rank, tag)
        for each, is_sent in self._gather(Signal.TRANSFER, (route, sends)):
            self._under_way[each] += 1 if is_sent else -1
        if min(self._under_way.values()) < 0:
            self._give_up(IN_STAGES, Trouble.LAYOUT)
        (self._group.send if sends else self._group.receive)(tensor, peer, tag)

    def add(self, values: Numbers) -> Numbers:
        rows, lengths = self._shake_hands(Signal.EXCHANGE, values.tobytes())
        if (lengths != values.nbytes).any():  # gloo would end the process
            self._give_up()
        if values.nbytes > LOAD:
            return self._group.add(values.copy())
        return rows[:, : values.nbytes].copy().view(np.float64).sum(0)  # type: ignore[no-any-return]

    def sum(self, values: Sequence[float]) -> list[float]:
        return list(self.add(np.array(values, dtype=np.float64)).tolist())

    def gather(self, value: T) -> list[T]:
        return self._gather(Signal.EXCHANGE, value)

    def leave(self) -> None:
        """Every rank calls this, however its check ended. Then they are in step again."""
        with suppress(PeerLeft):
            self._shake_hands(Signal.LEAVING)
        if self._under_way is not None and any(self._under_way.values()):
            self._group.close()
        self._left, self._under_way = False, None

    def _gather(self, signal: Signal, value: T) -> list[T]:
        rows, lengths = self._shake_hands(signal, data := pickle.dumps(value))
        if lengths.max() > LOAD:
            rows = self._group.gather(np.frombuffer(bytearray(data.ljust(lengths.max())), np.uint8))
        return [pickle.loads(row[:length].tobytes()) for row, length in zip(rows, lengths, strict=True)]

    def _shake_hands(self, signal: Signal, load: bytes = b"") -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
        """It has one size whatever follows. Gives the beginning of each rank's ``load``, and its length."""
        if self._left:
            raise PeerLeft
        head = np.array([signal, len(load)], np.int64).tobytes()
        rows = self._group.gather(np.frombuffer(bytearray(head + load[:LOAD].ljust(LOAD)), np.uint8))
        signals, lengths = rows[:, : len(head)].copy().view(np.int64).T
        if len(found := set(signals.tolist())) > 1:
            has_failed = Signal.REPLAY_FAILED in found
            if found & {Signal.LEAVING, Signal.EXCHANGE} or (has_failed and self._under_way):
                self._give_up()
            if Signal.TRANSFER in found and not has_failed:
                self._give_up(IN_STAGES, Trouble.LAYOUT)
            if signal is not Signal.REPLAY_FAILED:
                raise PeerReplayFailed("the replay took another course on another rank.", Trouble.PEER)
        return rows[:, len(head) :], lengths

    def _give_up(self, *why: Any) -> NoReturn:
        self._left = True
        raise PeerLeft(*why)
