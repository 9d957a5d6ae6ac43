"""A gloo group of the guard's own. No collective of the run can meet one of its, and its time-out ends no job."""

import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from gradguard import _torch
from gradguard.errors import Abort, Trouble


class PeerLeft(Abort):
    """Another rank has left, or has not come in time. No more handshakes may follow."""

    def __init__(
        self, reason: str = "another rank could not finish the check.", trouble: Trouble = Trouble.PEER
    ) -> None:
        super().__init__(reason, trouble)


class RollCall:
    """Whether all ranks have come, asked through the store. Unlike a collective, it may be missed without harm."""

    def __init__(self, store: Any, name: str, size: int) -> None:
        self._store, self._count, self._outcome, self._size = store, f"{name}/count", f"{name}/outcome", size

    @property
    def is_over(self) -> bool:
        return bool(self._store.check([self._outcome]))

    def answer(self) -> None:
        if self._store.add(self._count, 1) == self._size:
            self._store.compare_set(self._outcome, "", "all")

    def has_everyone(self, seconds: float) -> bool:
        """Every rank gets the same answer, however late it asks."""
        began = time.monotonic()
        while not self.is_over and (waited := time.monotonic() - began) < seconds:
            time.sleep(waited / 8)
        return bool(self._store.compare_set(self._outcome, "", "missed") == b"all")


class Group:
    """It is not in PyTorch's list of groups, whose numbering all ranks have to share."""

    def __init__(self, store: Any, rank: int, size: int, seconds: float) -> None:
        self.rank, self.size, self.has_timed_out, self._seconds = rank, size, False, seconds
        self._gloo: Any = dist.ProcessGroupGloo(store, rank, size, timedelta(seconds=seconds))
        self._sending: list[tuple[Any, Tensor]] = []

    @property
    def is_open(self) -> bool:
        return self._gloo is not None

    def close(self) -> None:
        """Whoever waits for this rank hears of it at once."""
        self._gloo, self._sending = None, []

    def add(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        self._run(lambda: self._gloo.allreduce([torch.from_numpy(values)]).wait())
        return values

    def gather(self, own: NDArray[np.uint8]) -> NDArray[np.uint8]:
        rows = np.empty((self.size, len(own)), np.uint8)
        self._run(lambda: self._gloo.allgather([list(map(torch.from_numpy, rows))], [torch.from_numpy(own)]).wait())
        return rows

    def send(self, tensor: Tensor, to: int, tag: int) -> None:
        """It does not wait for the receiver."""

        def post() -> None:
            copy = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
            self._sending.append((self._gloo.send([copy], to, tag), copy))

        self._run(post)

    def receive(self, tensor: Tensor, source: int, tag: int) -> None:
        def fetch() -> None:
            arrived = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
            self._gloo.recv([arrived], source, tag).wait()
            tensor.data.copy_(arrived)

        self._run(fetch)

    def finish_sending(self) -> None:
        while self._sending:
            self._run(lambda: self._sending.pop()[0].wait())

    def _run(self, operation: Callable[[], object]) -> None:
        began = time.monotonic()
        try:
            if self.is_open:
                with _torch.unobserved():
                    operation()
                return
        except RuntimeError:
            self.has_timed_out = time.monotonic() - began >= self._seconds
        self.close()
        raise PeerLeft
