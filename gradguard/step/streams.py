"""Iterators, queues and files cannot be rewound, so a replay is served what the real step got from them."""

import copy
import io
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

import torch

from gradguard.errors import WAYS_OUT, Abort
from gradguard.step.generators import GlobalGenerators
from gradguard.step.reach import Slot
from gradguard.tensors import map_tensors


class Irreversible(Abort):
    def __init__(self, path: str) -> None:
        super().__init__(f"the step uses {path} in a way that cannot be undone or repeated. {WAYS_OUT}")


class _Tap:
    """Stands in front of an iterator during the real step, and keeps a copy of what passes."""

    def __init__(self, source: Iterator[Any], devices: Collection[torch.device]) -> None:
        self._gradguard_source, self._gradguard_devices = source, devices
        self._gradguard_items: list[tuple[Any, GlobalGenerators]] | None = []

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        items, self._gradguard_items = self._gradguard_items, None  # stays None if the source raises
        item = next(self._gradguard_source)
        if items is not None:
            with suppress(Exception):  # an item that cannot be copied costs the check, and not the step
                self._gradguard_items = [*items, (_duplicate(item), GlobalGenerators(self._gradguard_devices))]
        return item

    def __len__(self) -> int:
        return len(self._gradguard_source)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return bool(self._gradguard_source)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._gradguard_source, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_gradguard"):
            super().__setattr__(name, value)
        else:
            setattr(self._gradguard_source, name, value)


class _Understudy:
    """Takes a stream's place in a replay: it repeats the real step's items, drops output, and refuses the rest."""

    def __init__(self, path: str, items: list[tuple[Any, GlobalGenerators]]) -> None:
        self._path, self._items = path, iter(items)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        for item, generators in self._items:
            generators.restore()  # fetching may have drawn random numbers
            return _duplicate(item)
        raise Irreversible(self._path)

    def __getattr__(self, name: str) -> Any:
        if name in ("write", "writelines", "flush", "put", "put_nowait"):
            return lambda *args, **kwargs: None
        raise Irreversible(self._path)


def _duplicate(item: Any) -> Any:
    item = map_tensors(torch.clone, item)
    return item if isinstance(item, torch.Tensor | list | tuple | dict) else copy.copy(item)


class Streams:
    def __init__(self, slots: list[Slot], fixed: list[str], devices: Collection[torch.device]) -> None:
        self.fixed = fixed
        self._slots = [(slot, slot.get()) for slot in slots]
        self._taps = {
            id(source): _Tap(source, devices)
            for _, source in self._slots
            if isinstance(source, Iterator) and not isinstance(source, io.IOBase)
        }

    def tap(self) -> None:
        for slot, source in self._slots:
            if id(source) in self._taps and slot.get() is source:
                slot.set(self._taps[id(source)])

    def untap(self) -> bool:
        """Says whether there was anything to take out."""
        tapped = [(slot, source) for slot, source in self._slots if slot.get() is self._taps.get(id(source), self)]
        for slot, source in tapped:
            slot.set(source)
        return bool(tapped)

    def substitute(self) -> None:
        """Put understudies in place for one replay."""
        if self.fixed:
            raise Irreversible(self.fixed[0])
        understudies: dict[int, _Understudy] = {}
        for slot, source in self._slots:
            items = self._taps[id(source)]._gradguard_items if id(source) in self._taps else []
            if items is None:  # it ran out, and restarting a loader twice would disturb its workers
                raise Irreversible(slot.path)
            slot.set(understudies.setdefault(id(source), _Understudy(slot.path, items)))

    def reinstate(self) -> None:
        for slot, source in self._slots:
            if isinstance(slot.get(), _Understudy):
                slot.set(source)
