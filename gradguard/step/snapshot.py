"""Remember everything that a step can reach, and put it back into the same objects."""

import operator
from array import array as typed_array
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradguard import _torch
from gradguard.step.generators import GlobalGenerators, remember_generator
from gradguard.step.reach import Reach, Slot
from gradguard.tensors import is_strided, overwrite, same_bits

COPY_BUDGET = 32 << 20
"""Bytes of tensors and arrays that are copied, smallest first. A replay's writes to the rest are journalled."""
LARGE = 4 << 20
"""A tensor or array of more bytes is copied only once it is known to matter."""

_UNSET = object()


class PythonState:
    """The contents of containers and slots, and the state of generators."""

    def __init__(self, found: Reach, devices: Collection[torch.device]) -> None:
        self._empty = [container for container in found.containers if not container]
        self._filled = [(container, _contents(container)) for container in found.containers if container]
        self._slots = [(owner, name, _read(owner, name)) for owner, names in found.slotted for name in names]
        self._generators = [remember_generator(generator) for generator in found.generators]
        self.global_generators = GlobalGenerators(devices)

    def restore(self) -> None:
        for container in filter(None, self._empty):
            _refill(container, [])
        for container, contents in self._filled:
            current = _contents(container)
            if len(current) != len(contents) or not all(map(operator.is_, current, contents)):
                _refill(container, contents)
        for owner, name, value in self._slots:
            if _read(owner, name) is not value:
                object.__delattr__(owner, name) if value is _UNSET else object.__setattr__(owner, name, value)
        for restore in self._generators:
            restore()
        self.global_generators.restore()


class TensorState:
    """Where a tensor's data lives, its autograd flags and, if it was copied, its values."""

    __slots__ = ("data", "requires_grad", "tensor", "values", "version")

    def __init__(self, tensor: Tensor, *, copy: bool) -> None:
        self.tensor, self.data = tensor, tensor.data
        self.requires_grad, self.version = tensor.requires_grad, _torch.version(tensor)
        self.values = self.data.clone() if copy else None

    def moved(self) -> bool:
        now, then = self.tensor, self.data
        return now.data_ptr() != then.data_ptr() or now.shape != then.shape or now.dtype != then.dtype

    def changed(self) -> bool:
        if self.moved() or _torch.version(self.tensor) != self.version:
            return True
        return self.values is not None and not same_bits(self.data, self.values)

    def restore(self) -> None:
        with torch.inference_mode(self.tensor.is_inference()):
            if self.moved():
                self.tensor.data = self.data
            if self.values is not None:
                overwrite(self.tensor, self.values)
        _torch.set_version(self.tensor, self.version)


class Snapshot:
    """The state before a step."""

    def __init__(self, found: Reach, devices: Collection[torch.device], *, always: Iterable[Any] = ()) -> None:
        self.found, self.python = found, PythonState(found, devices)
        tensors = [tensor for tensor in found.tensors if is_plain(tensor)]
        copied = {id(tensor) for tensor in always} | _within_budget([*tensors, *(array for array, _ in found.arrays)])
        self.tensors = {id(tensor): TensorState(tensor, copy=id(tensor) in copied) for tensor in tensors}
        writable = [(array, slot) for array, slot in found.arrays if array.flags.writeable]
        self.arrays = [(array, array.copy()) for array, slot in writable if id(array) in copied or not slot]
        self.large_arrays: list[Slot] = [slot for array, slot in writable if slot and id(array) not in copied]


def array_restorer(arrays: Iterable[tuple[Any, Any]]) -> Callable[[], None]:
    pairs = list(arrays)

    def restore() -> None:
        for array, values in pairs:
            with suppress(ValueError):  # made read-only since
                np.copyto(array, values)

    return restore


def is_plain(tensor: Tensor) -> bool:
    """Whether ``tensor`` is dense and has values of its own: not lazy, sharded, nested or a quantised wrapper."""
    if torch.nn.parameter.is_lazy(tensor):
        return False
    return is_strided(tensor) and not (tensor.is_meta or tensor.is_quantized)


def _within_budget(candidates: list[Any]) -> set[int]:
    chosen, spent = set(), 0
    for size, identity in sorted((candidate.nbytes, id(candidate)) for candidate in candidates):
        spent += size
        if size > LARGE or spent > COPY_BUDGET:
            break
        chosen.add(identity)
    return chosen


def _read(owner: Any, name: str) -> Any:
    try:
        return object.__getattribute__(owner, name)
    except (AttributeError, ValueError):
        return _UNSET


def _base(container: Any) -> Any:
    # Subclasses often forbid or redirect mutation, so go through the built-in type.
    return next(
        kind for kind in (OrderedDict, dict, list, deque, set, bytearray, typed_array) if isinstance(container, kind)
    )


def _contents(container: Any) -> list[Any]:
    if type(container) is dict:
        return [*container, *container.values()]
    base = _base(container)
    return (
        [*base.keys(container), *base.values(container)] if issubclass(base, dict) else list(base.__iter__(container))
    )


def _refill(container: Any, contents: list[Any]) -> None:
    base = _base(container)
    base.__delitem__(container, slice(None)) if base is typed_array else base.clear(container)
    if issubclass(base, dict):
        half = len(contents) // 2
        for key, value in zip(contents[:half], contents[half:], strict=True):
            base.__setitem__(container, key, value)
    else:
        (base.update if base is set else base.extend)(container, contents)
