"""Find the mutable Python objects that a step can reach from its module and its batch."""

import array
import functools
import io
import os
import sys
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gradguard.step.generators import GENERATOR_TYPES

MAX_ITEMS_ENTERED, MAX_RECORDS_ENTERED = 1000, 100_000
"""A longer container is a data store: its membership is restored, and its items are not searched. The second limit is
for items that are mutable records, such as dicts."""

_ATOMS = frozenset({int, float, bool, str, bytes, complex, type(None), torch.dtype, torch.device, torch.Size})
_NEVER_ENTERED = (type, types.ModuleType, Enum, torch.optim.Optimizer)
_SHARED_WITH_THREADS = frozenset(
    {
        "asyncio",
        "concurrent",
        "logging",
        "multiprocessing",
        "queue",
        "socket",
        "tensorboard",
        "threading",
        "tqdm",
        "wandb",
    }
)
"""Rewinding these packages' objects would race with the threads that serve them."""


@dataclass(frozen=True)
class Slot:
    """One entry of a dict or list, and the path by which the user knows it."""

    owner: Any
    key: Any
    path: str

    def get(self) -> Any:
        try:
            return self.owner[self.key]
        except LookupError:
            return None

    def set(self, value: Any) -> None:
        self.owner[self.key] = value


class _Cell:
    """A closure's variable, in the form that ``Slot`` takes."""

    def __init__(self, cell: types.CellType) -> None:
        self._cell = cell

    def __getitem__(self, key: None) -> Any:
        return self._cell.cell_contents

    def __setitem__(self, key: None, value: Any) -> None:
        self._cell.cell_contents = value


@dataclass
class Reach:
    containers: list[Any] = field(default_factory=list)
    slotted: list[tuple[Any, list[str]]] = field(default_factory=list)
    modules: list[nn.Module] = field(default_factory=list)
    tensors: list[Tensor] = field(default_factory=list)
    arrays: list[tuple[Any, Slot | None]] = field(default_factory=list)
    generators: list[Any] = field(default_factory=list)
    streams: list[Slot] = field(default_factory=list)
    """Iterators, queues and files: what goes through them cannot be put back."""
    fixed_streams: list[str] = field(default_factory=list)
    """The paths of those that nothing can take the place of, as in a tuple."""


def is_stream(value: Any) -> bool:
    if isinstance(value, nn.Module):
        return False
    queue = type(value).__name__.endswith("Queue") and _package(type(value)) in ("queue", "_queue", "multiprocessing")
    return queue or isinstance(value, Iterator | io.IOBase)


def reach(roots: Iterable[tuple[str, Any]], skip: Callable[[Any], bool], seen: set[int] | None = None) -> Reach:
    """Walk from ``roots``, each a (path, object) pair, without entering objects for which ``skip`` is true."""
    found, seen = Reach(), set() if seen is None else seen
    pending: deque[tuple[Any, Any, Any, str]] = deque((value, None, None, path) for path, value in roots)
    while pending:
        value, owner, key, path = pending.popleft()
        kind: Any = type(value)
        if kind not in _PLAIN_CONTAINERS and _is_stream_type(kind, value):
            if isinstance(owner, dict | list | _Cell):
                found.streams.append(Slot(owner, key, path))
            elif not isinstance(value, io.IOBase):
                found.fixed_streams.append(path)
            continue
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, Tensor):
            found.tensors.append(value)
        elif isinstance(value, np.ndarray):
            found.arrays.append((value, Slot(owner, key, path) if isinstance(owner, dict | list) else None))
        elif isinstance(value, GENERATOR_TYPES):
            found.generators.append(value)
        elif isinstance(value, torch.utils.data.DataLoader):
            owners = (value, value.sampler, getattr(value.batch_sampler, "sampler", None))
            found.generators += [
                g for part in owners if isinstance(g := getattr(part, "generator", None), GENERATOR_TYPES)
            ]
        elif kind in _PLAIN_CONTAINERS or not (isinstance(value, _NEVER_ENTERED) or _is_foreign(kind) or skip(value)):
            pending.extend(_open(value, path, found))
    return found


_HOOK_TABLES = frozenset({dict, OrderedDict, set})
_PLAIN_CONTAINERS = _HOOK_TABLES | {list, tuple, deque}
_stream_types: dict[type, bool] = {}


def _is_stream_type(kind: type, example: Any) -> bool:
    if kind not in _stream_types:
        _stream_types[kind] = is_stream(example)
    return _stream_types[kind]


def _package(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


@functools.lru_cache(maxsize=4096)
def _is_foreign(kind: type) -> bool:
    if any(_package(base) in _SHARED_WITH_THREADS for base in kind.__mro__):
        return True
    return str(kind.__module__).startswith(
        ("torch._", "torch.distributed", "torch.utils.tensorboard", "gradguard.")
    ) and (not issubclass(kind, nn.Module))


def _is_entered(container: Any) -> bool:
    if len(container) <= MAX_ITEMS_ENTERED or len(container) > MAX_RECORDS_ENTERED:
        return 0 < len(container) <= MAX_ITEMS_ENTERED
    first = next(iter(dict.values(container) if isinstance(container, dict) else container))
    return type(first) not in _ATOMS and not isinstance(first, tuple | Tensor | np.ndarray | np.generic | os.PathLike)


def _open(value: Any, path: str, found: Reach) -> Iterator[tuple[Any, Any, Any, str]]:
    """Note what is mutable in ``value``, and yield what it holds."""
    if isinstance(value, dict | list | set | deque | bytearray | array.array):
        found.containers.append(value)
    if isinstance(value, dict | list | tuple | deque) and _is_entered(value):
        items = dict.items(value) if isinstance(value, dict) else enumerate(value)
        yield from ((item, value, key, f"{path}[{key!r}]") for key, item in items if type(item) not in _ATOMS)
    if type(value) in _PLAIN_CONTAINERS:
        return
    if isinstance(value, nn.Module):
        found.modules.append(value)
    if isinstance(value, types.MethodType | types.MethodWrapperType):
        yield value.__self__, None, None, path
    elif isinstance(value, types.FunctionType):
        yield from _closed_over(value, path, found)
    elif isinstance(value, functools.partial):
        yield (value.func, value.args, value.keywords), None, None, path
    else:
        yield from _attributes(value, path, found)


def _closed_over(function: types.FunctionType, path: str, found: Reach) -> Iterator[tuple[Any, Any, Any, str]]:
    """A hook often keeps what it sees in a list of the enclosing scope."""
    package = str(function.__module__).partition(".")[0]
    if package in ("torch", "gradguard") or package in sys.stdlib_module_names:
        return
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        found.slotted.append((cell, ["cell_contents"]))
        try:
            yield cell.cell_contents, _Cell(cell), None, f"{name} (used by {path})"
        except ValueError:  # not yet assigned
            continue
    for name in function.__code__.co_names:
        if isinstance(value := function.__globals__.get(name), (Tensor, nn.Module, *GENERATOR_TYPES)):
            yield value, None, None, name


def global_generators(kinds: Iterable[type]) -> list[Any]:
    """The module-level random generators beside the definitions of these classes."""
    names = {
        base.__module__ for kind in set(kinds) for base in kind.__mro__ if _package(base) not in ("torch", "builtins")
    }
    modules = [vars(module) for name in names if (module := sys.modules.get(name))]
    return [value for scope in modules for value in list(scope.values()) if issubclass(type(value), GENERATOR_TYPES)]


def _attributes(value: Any, path: str, found: Reach) -> Iterator[tuple[Any, Any, Any, str]]:
    attributes = vars(value) if type(value).__dictoffset__ else None
    if isinstance(attributes, dict):
        found.containers.append(attributes)
        for name, item in attributes.items():
            if type(item) in _HOOK_TABLES and not item:  # each module has a dozen
                found.containers.append(item)
            elif type(item) not in _ATOMS:
                yield item, attributes, name, f"{path}.{name}"
    kind: Any = type(value)
    if names := _slot_names(kind):
        found.slotted.append((value, names))
        yield from ((getattr(value, name, None), None, None, f"{path}.{name}") for name in names)


@functools.lru_cache(maxsize=4096)
def _slot_names(kind: type) -> list[str]:
    slotted = [base for base in kind.__mro__ if "__slots__" in vars(base) and _package(base) != "pathlib"]
    return [
        name
        for base in slotted
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    ]
