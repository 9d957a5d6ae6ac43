"""A replay's sends and receives, which go through the guard's own group and never through one of the run's.

A send never waits. A receive takes place when it is waited for, so that on a tape it follows the sends of its batch.
"""

from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import Any
from zlib import crc32

import torch
import torch.distributed as dist

from gradguard import _torch
from gradguard.replay.traits import Traits
from gradguard.step.peers import Peers

Arguments = tuple[Any, ...]
"""Tensors, group, peer and tag."""


def is_transfer(traits: Traits) -> bool:
    return traits.collective and traits.name in ("send", "recv_")


def transfer(peers: Peers, traits: Traits, args: Arguments) -> None:
    tensors, group, peer, tag = args
    for tensor in tensors:
        peers.transfer(
            tensor, dist.get_global_rank(dist.ProcessGroup.unbox(group), peer), tag, sends=traits.name == "send"
        )


class Transfers:
    def __init__(self) -> None:
        self._counts = Counter[Any]()
        self._handles: list[Any] = []
        self._is_receiving = False

    def post(self, func: Any, traits: Traits, args: Arguments, run: Callable[[Arguments], object]) -> Any:
        """Returns the handle."""
        pending = [] if self._is_receiving else [self._tagged(traits, args)]
        if self._is_receiving or traits.name == "send":
            run(pending.pop() if pending else args)

        def receive() -> None:
            self._is_receiving = True
            try:
                while pending:
                    func(*pending.pop())
            finally:
                self._is_receiving = False

        return self._boxed(receive)

    def finished(self, result: Any) -> Any:
        """A collective's result, with a handle that does nothing. gloo's may copy, unknown to any pass."""
        _torch.wait_for(result)
        items = result if isinstance(result, tuple) else (result,)
        items = tuple(self._boxed(lambda: None) if isinstance(item, torch.ScriptObject) else item for item in items)
        return items if isinstance(result, tuple) else items[0]

    def _boxed(self, finish: Callable[[], None]) -> Any:
        self._handles.append(handle := _handle_type()(finish))
        return handle.boxed()

    def _tagged(self, traits: Traits, args: Arguments) -> Arguments:
        """Each gets a tag of its own, since receives may be waited for in any order."""
        tensors, group, peer, tag = args
        route = tuple(dist.get_process_group_ranks(dist.ProcessGroup.unbox(group))), tag
        self._counts[route, peer, traits.name] += 1
        return tensors, group, peer, crc32(repr((route, self._counts[route, peer, traits.name])).encode()) >> 1


@cache
def _handle_type() -> Any:
    """Not every build of PyTorch has its base."""

    class Handle(dist.Work):
        def __init__(self, finish: Callable[[], None]) -> None:
            super().__init__()
            self._finish = finish

        def wait(self, *args: Any, **kwargs: Any) -> bool:
            self._finish()
            return True

        is_completed = wait

    return Handle
