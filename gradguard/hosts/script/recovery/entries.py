"""The data of a recording: calls, with a description in place of each argument that a replay must supply."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import NoneType
from typing import Any

import torch
from torch import Tensor, nn

from gradguard.hosts.script.recovery.frames import Place
from gradguard.hosts.script.recovery.snapshot import Settings, Snapshot
from gradguard.step.contents import is_written_in_python
from gradguard.step.generators import GlobalGenerators
from gradguard.step.reach import ATOMS, tensors_within

_DEEPEST = 4


@dataclass(eq=False)
class Constant:
    """A tensor or another object that no recorded call has made."""

    value: Any
    version: int | None = None
    """Of a large tensor that has not been copied."""
    original: Callable[[], Any] = NoneType


@dataclass(slots=True, eq=False)
class Result:
    entry: "Entry"
    index: int


@dataclass(slots=True, eq=False)
class Hidden:
    """A tensor that a module has made and not returned, such as an auxiliary loss or what a hook has kept."""

    entry: "Entry"
    values: Tensor
    node: str
    offset: int
    """Nodes that the call had made before it."""
    index: int | None = None
    """Among the tensors like it that a replay of the call leaves behind."""


@dataclass(slots=True, eq=False)
class Detached:
    """A result that has left the graph. It is computed again if its whole history is at hand, so that the cut shows."""

    result: Result
    constant: Constant


@dataclass(slots=True, eq=False)
class GeneratorState:
    device: torch.device
    state: Tensor


@dataclass(slots=True, eq=False)
class Rebuilt:
    """An object that holds results, such as one model's output on its way to the next."""

    kind: type
    fields: dict[str, Any]
    items: dict[Any, Any]


@dataclass(eq=False)
class Entry:
    """One call of a PyTorch function or, if it is ``opaque``, of a module, a ``Function`` or compiled code."""

    function: Callable[[], Any] | None
    """Gives the callable, which may be gone. None once the entry has been forgotten."""
    number: int
    window: int
    """Counts the backward passes and changes of weights before it."""
    opaque: bool
    has_grad: bool
    autocast: dict[str, torch.dtype]
    generators: GlobalGenerators | None
    nodes: range
    """The numbers of the autograd nodes that it has made."""
    arguments: Any = None
    reads: list[Any] = field(default_factory=list)
    writes: list["Entry"] = field(default_factory=list)
    """Later calls that change its results in place."""
    place: Place = ()
    no_grad_at: Place = ()
    settings: Settings | None = None
    snapshot: Snapshot | None = None
    flags: dict[int, bool] = field(default_factory=dict)
    """By ``id``, whether each of its weights required a gradient."""
    is_tracked: bool = False
    builds_layers: bool = False
    awaits_writes: bool = False
    """It stands for the making of a constant, such as ``zeros``, that the step then fills with results."""

    @property
    def callee(self) -> Any:
        return None if self.function is None else self.function()

    def forget(self) -> None:
        self.function = self.arguments = self.generators = self.settings = self.snapshot = None
        self.reads, self.writes = [], []

    def constants(self) -> Iterator[Constant]:
        for read in self.reads:
            if isinstance(read, Constant | Detached):
                yield read if isinstance(read, Constant) else read.constant


def described(value: Any, describe: Callable[[Any], Any], is_known: Callable[[Tensor], bool], depth: int = 0) -> Any:
    """With ``describe`` of each tensor, and of each object that is no container."""
    kind = type(value)
    if kind in ATOMS or value is Ellipsis or kind is torch.memory_format or kind is torch.layout:
        return value
    if issubclass(kind, Tensor):
        return describe(value)

    def inner(item: Any) -> Any:
        return described(item, describe, is_known, depth + 1)

    if kind is list or kind is tuple or kind is dict or kind is slice or issubclass(kind, tuple):
        return _mapped(inner, value)
    if kind is torch.Generator:
        return GeneratorState(value.device, value.get_state())
    is_record = issubclass(kind, dict) or (is_written_in_python(kind) and not issubclass(kind, nn.Module))
    if is_record and depth <= _DEEPEST and any(map(is_known, tensors_within(value))):
        items = dict(dict.items(value)) if issubclass(kind, dict) else {}
        return Rebuilt(kind, _mapped(inner, dict(getattr(value, "__dict__", {}))), _mapped(inner, items))
    return describe(value)


def supplied(value: Any, supply: Callable[[Any], Any]) -> Any:
    """The reverse of ``described``."""
    kind = type(value)
    if kind is Constant or kind is Result or kind is Hidden or kind is Detached:
        return supply(value)
    if kind is GeneratorState:
        return torch.Generator(value.device).set_state(value.state)
    if kind is Rebuilt:
        made = value.kind.__new__(value.kind)
        _fill(made, supplied(value.fields, supply), supplied(value.items, supply))
        return made
    if kind in (list, dict, slice) or (issubclass(kind, tuple) and kind is not torch.Size):
        return _mapped(lambda item: supplied(item, supply), value)
    return value


def _mapped(change: Callable[[Any], Any], value: Any) -> Any:
    kind = type(value)
    if kind is dict:
        return {key: change(item) for key, item in value.items()}
    if kind is slice:
        return slice(change(value.start), change(value.stop), change(value.step))
    items = [change(item) for item in value]
    return tuple.__new__(kind, items) if hasattr(kind, "_fields") else kind(items)


def _fill(target: Any, fields: dict[str, Any], items: dict[Any, Any]) -> None:
    """A class's own ``__setitem__`` may want what is not there yet."""
    getattr(target, "__dict__", {}).update(fields)
    native: Any = OrderedDict if isinstance(target, OrderedDict) else dict
    for key, item in items.items():
        native.__setitem__(target, key, item)
