"""What a replay in the real step's own dtypes tells about that step."""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from gradguard.replay.formats import PRODUCTS, Formats, epsilon
from gradguard.replay.habits import Habits
from gradguard.replay.standins import name_of
from gradguard.replay.tape import Tape
from gradguard.report import Site
from gradguard.step.generators import GlobalGenerators
from gradguard.tensors import EPSILON

CONVOLUTION_WEIGHT = 10
"""Float64 has fast matrix products, and no fast convolution."""
DISPATCH, FEW_OPERATORS = 1_000_000, 200
"""Propagating one operator takes the interpreter about as long as this many multiplications take in float64."""


@dataclass(eq=False)
class KernelCall:
    """One call of a custom ``Function``, an extension or fused attention, as the real step made it."""

    name: str
    dtypes: list[torch.dtype]
    autocast: torch.dtype | None
    generators: GlobalGenerators
    function: Any = None
    is_users: bool = False
    """Not PyTorch's or ours, and on one rank alone."""
    opaque: bool = False
    """It computes outside PyTorch's own operators, where a wider dtype may be misread."""
    addressed: set[int] = field(default_factory=set)
    typed: set[int] = field(default_factory=set)
    """The storages whose address it takes, and those whose dtype it asks for."""
    made: set[torch.dtype] = field(default_factory=set)
    takes_float32: bool | None = None
    inner_epsilon: float | None = None
    """Of the rounding that it hides when it works in float32."""
    is_noisy: bool = False
    """A lean replay has found that rounding swamps a difference of its outputs."""
    branches: int = 0
    site: Site | None = None
    habits: Habits = field(default_factory=Habits)
    follows_a_solver: bool = False
    communicates: bool = False

    @property
    def is_typed(self) -> bool:
        """A bare address says nothing of a dtype, so a kernel that takes one is tried in no other."""
        return self.addressed <= self.typed

    @property
    def epsilon(self) -> float:
        """Under autocast it may work in a coarser dtype than that of its arguments."""
        return max((EPSILON[dtype] for dtype in (*self.dtypes, *self.made) if dtype in EPSILON), default=0.0)


@dataclass
class KernelFacts:
    """What launches have shown, by each kernel's name, dtypes, shapes and settings. It is shared between checks."""

    take_float32: set[Hashable] = field(default_factory=set)
    inner_epsilon: dict[Hashable, float] = field(default_factory=dict)


@dataclass
class CutSource:
    own: bool
    """PyTorch makes this cut itself, by design."""
    origins: list[Any] = field(default_factory=list)
    """The autograd nodes and leaves that lose a path here."""
    aliases: list[Tensor] = field(default_factory=list)

    def parameters(self) -> set[str]:
        return parameters_behind(self.origins)


def parameters_behind(origins: Iterable[Any]) -> set[str]:
    """The parameters that gradients flow to from these autograd nodes and leaves."""
    return {name for name in map(name_of, leaves_behind(origins)) if name is not None}


def leaves_behind(origins: Iterable[Any]) -> Iterator[Tensor]:
    pending, seen = list(origins), set()
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        leaf = node if isinstance(node, Tensor) else getattr(node, "variable", None)
        if isinstance(leaf, Tensor):
            yield leaf
        else:
            pending += [earlier for earlier, _ in node.next_functions]


@dataclass
class Recording:
    tape: Tape = field(default_factory=Tape)
    has_backward: bool = False
    lean: bool = False
    loss: float = 0.0
    loss_epsilon: float = 1.0
    formats: Formats = field(default_factory=Formats)
    outline: set[Hashable] = field(default_factory=set)
    """Which functions ran from which lines, and which operators. A new entry means that new code has run."""
    operators: int = 0
    attended: int = 0
    """Operators that a replay has to hold, replace or watch."""
    plain: dict[Any, bool] = field(default_factory=dict)
    """For each function, whether it ran none of those."""
    multiplications: int = 0
    """In matrix products, with those of convolutions weighted."""
    entries: int = 0
    """In the results of all operators of the forward pass."""
    cuts: dict[Site, CutSource] = field(default_factory=dict)
    cut_off: list[Tensor] = field(default_factory=list)
    """The leaves behind the cuts. In PyTorch 2.8 one that only the graph holds may lose its name."""
    checkpoints: dict[Site, None] = field(default_factory=dict)
    written: list[Tensor] = field(default_factory=list)
    """Tensors from before the step that it writes to."""
    altered_by_design: set[str] = field(default_factory=set)
    """Parameters that the step rewrites, and embedding tables whose gradient PyTorch alters."""
    used: set[str | None] = field(default_factory=set)
    """The parameters that some call takes."""
    needs_grad: bool = False
    communicates: bool = False
    kernels: list[KernelCall] = field(default_factory=list)
    hooks: dict[Site, Habits] = field(default_factory=dict)
    kernel_facts: KernelFacts = field(default_factory=KernelFacts)
    kernel_branches: int = 0
    """The most branches that one kernel takes."""
    missed_function: bool = False
    """A custom ``Function`` or an extension ran without being intercepted."""
    names_near_extensions: set[str] = field(default_factory=set)
    """The names in the code that called an extension."""
    may_assert: bool = False
    """A shift could trip a device-side assert."""
    compiled: bool = False
    draws_when_compiled: bool = False

    @property
    def is_heavy(self) -> bool:
        """A step of many tiny operators waits for the interpreter on any device, and gets float64 for nothing."""
        return (self.operators - FEW_OPERATORS) * DISPATCH <= self.multiplications

    @property
    def epsilon(self) -> float:
        return epsilon(self.formats.coarsest)

    def count(self, operator: str, args: tuple[Any, ...], result: Any) -> None:
        self.operators += 1
        self.outline.add(operator)
        if operator == "convolution":
            self.multiplications += CONVOLUTION_WEIGHT * result.numel() * args[1].shape[1:].numel()
        elif PRODUCTS.get(operator) == "matmul":
            self.multiplications += result.numel() * args[1].shape[-1 if "add" in operator else -2]
