"""Leave a device's memory as a check found it."""

import gc
import math
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from gradguard.errors import Abort
from gradguard.tensors import is_plain, overwrite


class _OldGarbage:
    """Python collects its old objects once enough have joined them, and each check wipes that tally.

    Finished models would then stay for good, so the heap's growth stands in for it.
    """

    # Python waits for a quarter more containers. Blocks also count strings and numbers, so they grow more slowly.
    GROWTH = 1.1

    def __init__(self) -> None:
        self._fewest_blocks = math.inf

    def collect_if_due(self) -> None:
        blocks = sys.getallocatedblocks()
        if blocks > self.GROWTH * self._fewest_blocks:
            gc.collect()
            self._fewest_blocks = sys.getallocatedblocks()
        else:
            self._fewest_blocks = min(self._fewest_blocks, blocks)


_old_garbage = _OldGarbage()


@contextmanager
def giving_memory_back(devices: Iterable[torch.device]) -> Iterator[None]:
    """Python's collector counts objects, not bytes, and may leave a cycle of old ones for hours.

    With all older objects frozen, a full collection sees only what the check has made, and takes no time.
    """
    was_enabled, freezes = gc.isenabled(), not gc.get_freeze_count()  # thawing would undo the user's own freeze
    if freezes:
        if was_enabled:
            gc.collect(1)  # or young garbage would thaw as old
        gc.freeze()
    gc.enable()
    try:
        yield
    finally:
        gc.collect()
        if freezes:
            gc.unfreeze()
            if was_enabled:
                _old_garbage.collect_if_due()
        if not was_enabled:
            gc.disable()
        # A lasting tensor, such as an optimizer's state, would pin any large cached block that it was put into.
        for kind in {device.type for device in devices} - {"cpu", "meta"}:
            getattr(torch.get_device_module(kind), "empty_cache", lambda: None)()


def free_the_last_replay() -> None:
    gc.collect()


@contextmanager
def sparing(gradients: Iterable[Tensor]) -> Iterator[None]:
    """A compiled call may take back the memory in which the last one returned these."""
    copies = [(gradient, gradient.clone()) for gradient in gradients if gradient.is_cuda and is_plain(gradient)]
    try:
        yield
    finally:
        for gradient, copy in copies:
            overwrite(gradient, copy)


@contextmanager
def refusing_cuda_graphs() -> Iterator[None]:
    """A captured graph reads the real weights and overwrites the real results, by their addresses."""

    def refuse(graph: Any) -> None:
        raise Abort("the step replays a CUDA graph of its own, which would overwrite the real step's results")

    with patch.object(torch.cuda.CUDAGraph, "replay", refuse):
        yield
