"""The other processes of a distributed run, and the handshake that keeps a failing one from stranding them."""

from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from gradguard import _torch
from gradguard.errors import Abort, Trouble
from gradguard.tensors import widest_dtype

T = TypeVar("T")


class Signal(IntEnum):
    """What a rank is about to do. All ranks announce it before each collective, and go on only if they agree."""

    COLLECTIVE = 0
    EXCHANGE = 1
    REPLAY_DONE = 2
    REPLAY_FAILED = 3
    LEAVING = 4


class _OnAnotherRank(Abort):
    def __init__(self, reason: str) -> None:
        super().__init__(reason, Trouble.PEER)


class PeerReplayFailed(_OnAnotherRank):
    """A replay failed on another rank. All ranks know, and may try something else together."""


class PeerLeft(_OnAnotherRank):
    """Another rank has left the check, and no more handshakes may follow."""


class Peers:
    """A process on its own."""

    rank, size = 0, 1

    def meet(self, signal: Signal) -> None:
        pass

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

    def leave(self) -> None:
        pass


class Ranks(Peers):
    """All ranks of the default process group, for the length of one check."""

    def __init__(self, device: torch.device) -> None:
        self.rank, self.size, self._device = dist.get_rank(), dist.get_world_size(), device
        self._left = False

    def meet(self, signal: Signal) -> None:
        if self._left:
            raise PeerLeft("another rank could not finish the check.")
        counts = add_over_ranks([float(signal == other) for other in Signal], self._device)
        if counts[signal] == self.size:
            return
        if counts[Signal.LEAVING] or counts[Signal.EXCHANGE]:
            self._left = True
            raise PeerLeft("another rank could not finish the check.")
        if signal != Signal.REPLAY_FAILED:
            raise PeerReplayFailed("the replay took another course on another rank.")

    def sum(self, values: Sequence[float]) -> list[float]:
        self.meet(Signal.EXCHANGE)
        return add_over_ranks(values, self._device)

    def gather(self, value: T) -> list[T]:
        self.meet(Signal.EXCHANGE)
        return gather_from_ranks(value)

    def leave(self) -> None:
        """Every rank calls this once, however its check ended."""
        if not self._left:
            self._left = True
            add_over_ranks([float(other == Signal.LEAVING) for other in Signal], self._device)


def add_over_ranks(values: Sequence[float], device: torch.device) -> list[float]:
    with _torch.unobserved():
        total = torch.tensor(values, dtype=widest_dtype(device), device=device)
        dist.all_reduce(total)
        return list(total.tolist())


def gather_from_ranks(value: T) -> list[T]:
    gathered: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, value)
    return gathered
