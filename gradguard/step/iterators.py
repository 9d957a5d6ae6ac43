"""Note what the real step takes from iterators that cannot be rewound, without standing between the two."""

import copy
import sys
from collections.abc import Collection, Iterator
from contextlib import suppress
from types import FrameType, GeneratorType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradguard import _torch
from gradguard.step.generators import GlobalGenerators
from gradguard.step.reach import Reach
from gradguard.tensors import map_tensors


class Item(NamedTuple):
    value: Any
    generators: GlobalGenerators
    """Fetching it may have drawn random numbers."""


def duplicate(item: Any) -> Any:
    item = map_tensors(torch.clone, item)
    return item if isinstance(item, Tensor | list | tuple | dict) else copy.copy(item)


class Listener:
    """While it is on, Python's profiling hook shows it each value that one of these iterators returns."""

    def __init__(self, reach: Reach, devices: Collection[torch.device]) -> None:
        iterators = list(_beyond_rewinding(reach)) if sys.getprofile() is None else []
        self.items: dict[int, list[Item] | None] = {id(iterator): [] for iterator in iterators}
        """By the iterator's ``id``. None once it has run out, or has given what cannot be copied."""
        self._frames = {it.gi_frame: id(it) for it in iterators if type(it) is GeneratorType}
        self._methods = {type(it).__next__.__code__ for it in iterators if type(it) is not GeneratorType}
        self._devices = devices

    def turn(self, *, on: bool) -> bool:
        """Says whether it was on."""
        was_on = sys.getprofile() == self._hear
        if self.items and on != was_on:
            _torch.never_compile(self._hear)
            sys.setprofile(self._hear if on else None)
        return was_on

    def _hear(self, frame: FrameType, event: str, value: Any) -> None:
        if event != "return":
            return
        code = frame.f_code
        key = id(frame.f_locals.get(code.co_varnames[0])) if code in self._methods else self._frames.get(frame, 0)
        if (earlier := self.items.get(key)) is not None:
            self.items[key] = None
            with suppress(Exception):  # that costs the check, and not the step
                if value is not None:  # which is also what a frame that raises gives
                    self.items[key] = [*earlier, Item(duplicate(value), GlobalGenerators(self._devices))]


def _beyond_rewinding(reach: Reach) -> Iterator[Any]:
    """Generators, and the iterators written in Python that draw on a stream, such as a ``DataLoader``'s."""
    seen, pending = set[int](), list(reach.streams)
    while pending:
        value = reach.objects[key := pending.pop()]
        if key not in seen and not issubclass(type(value), nn.Module):
            seen.add(key)
            pending += reach.holders[key]
            if type(value) is GeneratorType or hasattr(getattr(type(value), "__next__", None), "__code__"):
                yield value
