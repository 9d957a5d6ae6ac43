"""The data of a tape.

A slot is one state of one block of memory. Operators read and write slots through views, so a view operator needs no
call, and each write in place makes a new slot.
"""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradguard.replay.traits import Traits
from gradguard.report import Site
from gradguard.step.generators import Generators
from gradguard.tape.patterns import Projection
from gradguard.tape.rules.branches import Rule
from gradguard.tensors import EPSILON

BLANK = -1
"""In place of a slot, where only the shape matters."""


class Layout(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    size: int
    """Of the whole block, in entries."""
    is_conj: bool = False
    is_neg: bool = False


@dataclass(slots=True, eq=False)
class View:
    slot: int
    dtype: torch.dtype
    device: torch.device
    layout: Layout | None
    """None for a tensor that is no block of memory, such as a sparse one. It fills a slot by itself."""
    cut: Site | None = None
    """This use depends on the parameters, and passes no gradient back."""
    previous: int | None = None
    """For the result of a write, the slot that keeps the rest of the block."""

    @property
    def entries(self) -> int:
        return prod(self.layout.shape) if self.layout else 0

    @property
    def nbytes(self) -> int:
        return self.layout.size * self.dtype.itemsize if self.layout else 0

    @property
    def is_whole(self) -> bool:
        return self.layout is None or (self.entries == self.layout.size and 0 not in self.layout.stride)


class Phase(Enum):
    FORWARD = auto()
    RECOMPUTED = auto()
    """Forward code that runs inside the backward pass, as a checkpoint's does."""
    BACKWARD = auto()


@dataclass(slots=True, eq=False)
class Call:
    """One operator, with a ``View`` in place of each tensor."""

    op: Any
    traits: Traits
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    reads: list[View]
    written: list[View]
    """Those of ``reads`` that it writes to."""
    results: list[View | None]
    """What it returns, flattened, and then what has become of ``written``."""
    phase: Phase
    rule: Rule | None = None
    memo: Any = None
    """What holds its branch or its draw."""
    kernel: "Kernel | None" = None
    """The one in whose forward or backward it ran."""
    node: int | None = None
    """The autograd node that it made, or in whose backward it ran."""
    site: Site | None = None
    """Of a write that autograd does not see, of a checkpoint that recomputes, or of a hook."""
    line: Hashable = None
    """Outside the graph, the user's instruction that ran it."""
    cut: Site | None = None
    """A raw collective is one."""
    passes_difference: bool = False
    """Autograd ignores its writes by design. A shift then moves the value that is consumed."""
    is_constant: bool = False
    """It reads nothing that depends on the parameters."""
    has_stray_input: bool = False
    """It reads a value that depends on the parameters, has no gradient path, and is behind no known cut."""

    @property
    def made(self) -> list[int]:
        return [view.slot for view in self.results if view is not None]

    @property
    def needed(self) -> list[int]:
        slots = [view.slot for view in self.reads if view.slot != BLANK]
        return slots + [v.previous for v in self.results if v and v.previous is not None]


@dataclass(eq=False)
class Kernel:
    """One call of a custom ``Function`` or an extension."""

    function: Any
    site: Site
    applied_at: str
    arguments: tuple[list[Any], Any]
    """Flattened, with a ``View`` in place of each tensor."""
    operands: list[View]
    wanted: list[bool]
    """Whether each operand requires a gradient."""
    moving: list[bool]
    """Whether it depends on anything that does."""
    originals: list[Tensor | None]
    """The operands that are constants, as the objects that they are."""
    attributes: list[dict[str, Any]]
    autocast: torch.dtype | None
    generators: Generators
    is_users: bool
    main_grads: list[Tensor | None]
    """Of the operands that are weights with one, into which its backward may add their gradient."""
    outputs: list[View | None] = field(default_factory=list)
    node: int | None = None
    opaque: bool = False
    """Its operators do not tell all that it does, so a pass launches it instead."""
    addressed: set[int] = field(default_factory=set)
    typed: set[int] = field(default_factory=set)
    """The slots whose address it takes, and those whose dtype it asks for."""
    made: set[torch.dtype] = field(default_factory=set)
    branches: int = 0
    draws: bool = False
    communicates: bool = False

    @property
    def epsilon(self) -> float:
        """Under autocast it may work in a coarser dtype than that of its arguments."""
        dtypes = (*(operand.dtype for operand in self.operands), *self.made)
        return max((EPSILON[dtype] for dtype in dtypes if dtype in EPSILON), default=0.0)


@dataclass(frozen=True, eq=False)
class Launch:
    """The operator of a call that runs an opaque kernel: its forward, or its forward and then its backward."""

    kernel: Kernel
    is_backward: bool


Edge = tuple[int, int] | str
"""An autograd node's number and which of its forward outputs, or the name of a parameter."""


@dataclass(slots=True, eq=False)
class Flow:
    """A gradient on an edge, as a node sends it or as the edge's own node receives it."""

    edge: Edge
    gradient: View
    sender: int | None
    """None where it is received."""


@dataclass(slots=True, eq=False)
class Arrival:
    """A gradient reaches a parameter. Backward passes inside the backward pass may deliver it in parts."""

    name: str
    gradient: View
    inside: int | None
    """The kernel's node whose backward has started such a pass."""


@dataclass(slots=True, eq=False)
class Entry:
    """A kernel's backward begins."""

    kernel: Kernel
    cotangents: list[View | None]


Step = Call | Flow | Arrival | Entry
SEED = -1
"""The sender of the gradient that the backward pass starts from."""


@dataclass(eq=False)
class Node:
    name: str
    site: Site | None
    """None if no mode saw the call that made it, as in TorchScript."""
    edges: list[Edge | None]
    """Where it sends the gradient of each input."""
    kernel: Kernel | None = None
    by_design: bool = False
    """PyTorch documents its backward as something other than the derivative."""
    arriving: dict[int, Tensor] = field(default_factory=dict)
    """For one that may be excused, a projection of the gradient of each output."""


@dataclass(frozen=True)
class Exit:
    """A value that depends on the parameters leaves PyTorch, and may come back as a constant."""

    site: Site
    view: View
    position: int
    values: Tensor | None
    """Unless it is large."""


@dataclass(eq=False)
class Tape:
    steps: list[Step] = field(default_factory=list)
    inputs: dict[int, Tensor] = field(default_factory=dict)
    """The slots that no call makes. They share the memory of weights and batches, so a tape holds no activation."""
    weights: dict[int, tuple[str, View]] = field(default_factory=dict)
    made_in_step: list[int] = field(default_factory=list)
    """Inputs that the step made of numbers or arrays."""
    histories: dict[int, Any] = field(default_factory=dict)
    """The autograd node of each input that has a graph from before the step."""
    loss: View | None = None
    loss_value: float = 0.0
    marked: list[View] = field(default_factory=list)
    """Further results of the forward pass that the caller has asked for."""
    cuts: dict[Site, bool] = field(default_factory=dict)
    """True for those that PyTorch makes itself, by design."""
    exits: list[Exit] = field(default_factory=list)
    kernels: list[Kernel] = field(default_factory=list)
    epsilon: float = 0.0
    """Of the coarsest format that the step rounds to."""
    has_16_bits: bool = False
    rounds_float32: bool = False
    """Float32 products are computed in TF32 or 16 bits."""
    has_backward: bool = False
    nodes: dict[int, Node] = field(default_factory=dict)
    edges: dict[Edge, View] = field(default_factory=dict)
    """The value that each edge carries forward."""
    hooks: dict[Edge, list[Site]] = field(default_factory=dict)
    placed: set[int] = field(default_factory=set)
    """The nodes that take or make a ``DTensor``. PyTorch's own may turn a whole into parts, or parts into a whole."""

    @cached_property
    def projection(self) -> Projection:
        return Projection(0)

    def calls(self, *phases: Phase) -> Iterator[Call]:
        return (step for step in self.steps if type(step) is Call and (not phases or step.phase in phases))


def map_views(change: Callable[[View], Any], value: Any) -> Any:
    kind = type(value)
    if kind is View:
        return change(value)
    if kind is list or kind is tuple:
        return kind([change(item) if type(item) is View else map_views(change, item) for item in value])
    return {key: map_views(change, item) for key, item in value.items()} if kind is dict else value


def flattened(result: Any) -> list[Any]:
    """An operator's results in a row, also those that are None in one dtype and a tensor in another."""
    if isinstance(result, list | tuple):
        return [item for part in result for item in flattened(part)]
    return [result]
