"""Keep a replay within the host's memory. Linux kills a process that takes too much, where a GPU would raise."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import suppress
from math import inf
from pathlib import Path

import torch
from torch import Tensor

ROOT = Path("/")
STRIDE = 64 << 20
"""Bytes that a replay may allocate between two looks at what is left."""
MAPPED = 32 << 20
"""glibc maps a block of this size afresh, on top of the freed ones that it keeps."""


class Headroom:
    def __init__(self) -> None:
        self._unseen = self._largest = 0

    def spend(self, tensor: Tensor, times: int = 1) -> None:
        """Raises ``MemoryError`` while there is still room for two more of the largest tensor so far."""
        if not tensor.is_cpu or tensor.layout != torch.strided:
            return
        size = tensor.numel() * tensor.element_size() * times
        self._unseen += size
        if size > self._largest:
            self._largest = size
            if size >= MAPPED:
                return_freed_memory()
        if self._unseen >= STRIDE:
            self._unseen = 0
            if available_bytes() < 2 * (STRIDE + self._largest):
                raise MemoryError("the host is short of memory")


def return_freed_memory() -> None:
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def available_bytes() -> float:
    """What the machine and every control group around this process still allow. Infinite where that is not known."""
    try:
        return min([_figures(ROOT / "proc/meminfo")["MemAvailable:"] * 1024, *_left_in_control_groups()])
    except (OSError, LookupError, ValueError):
        return inf


def _left_in_control_groups() -> Iterator[int]:
    for line in (ROOT / "proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers in _LAYOUTS:
            mount, limit, used, cache = _LAYOUTS[controllers]
            for group in (own := Path(path.lstrip("/")), *own.parents):
                folder = ROOT / mount / group
                with suppress(OSError, ValueError):  # a container does not see its parents, and "max" is no limit
                    left = int((folder / limit).read_text()) - int((folder / used).read_text())
                    figures = _figures(folder / "memory.stat")
                    yield left + sum(figures.get(f"{cache}{kind}_file", 0) for kind in ("active", "inactive"))


_LAYOUTS = {
    "": ("sys/fs/cgroup", "memory.max", "memory.current", ""),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}
"""Versions 2 and 1: the mount, the files of the limit and the use, and the prefix of the page cache's figures."""


def _figures(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, path.read_text().splitlines())}
