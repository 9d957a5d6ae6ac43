"""One call of a kernel, which can be made again on other values: in its own dtypes, or in float32 if it takes that."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from copy import copy
from dataclasses import dataclass, field
from math import sqrt
from typing import Literal, TypeVar

import torch
from torch import Tensor

from gradguard import _torch
from gradguard.constants import KERNEL_STEP, SAME_OUTPUTS
from gradguard.errors import is_out_of_memory
from gradguard.parallel.main_grad import main_grad_of, sent_through
from gradguard.replay.shelter import Shelter
from gradguard.step.generators import Generators
from gradguard.step.reach import ATOMS
from gradguard.tape.inner_rounding import rounding_inside
from gradguard.tape.tape import Kernel, View
from gradguard.tensors import EPSILON, at_least_float32, cast_as_laid_out, is_coarse, tensors_in, widening

T = TypeVar("T")


@dataclass
class KernelFacts:
    """What launches have shown, by each kernel's name, dtypes, shapes and settings. It is shared between checks."""

    takes_float32: dict[Hashable, bool] = field(default_factory=dict)
    inner_epsilon: dict[Hashable, float] = field(default_factory=dict)


class Launcher:
    """Its operands are the kernel's tensors that depend on the parameters. The others stay as they are."""

    def __init__(
        self, kernel: Kernel, tensors: Sequence[Tensor], draws: Generators, shelter: Shelter, facts: KernelFacts
    ) -> None:
        self.kernel, self._draws, self._shelter, self._facts = kernel, draws, shelter, facts
        self.places = [i for i, moves in enumerate(kernel.moving) if moves and kernel.originals[i] is None]
        self.wanted = [kernel.wanted[place] for place in self.places]
        self.operands = [tensors[place] for place in self.places]
        self._tensors, self.dtypes = tensors, [operand.dtype for operand in kernel.operands]
        self.epsilon, self._autocast = kernel.epsilon, kernel.autocast

    @property
    def step(self) -> float:
        """The share of its size by which an operand moves in a local difference."""
        return KERNEL_STEP * sqrt(sqrt(self.epsilon))

    def in_float32(self) -> "Launcher":
        twin, wider = copy(self), widening(torch.float32)
        twin.dtypes = [wider.get(dtype, dtype) for dtype in self.dtypes]
        twin.epsilon, twin._autocast = min(self.epsilon, EPSILON[torch.float32]), None
        return twin

    def finest(self) -> "Launcher":
        """In float32 if it works in 16 bits and does the same in that. Its epsilon counts what it rounds inside."""
        kernel, known = self.kernel, self._facts
        settings = [leaf for leaf in kernel.arguments[0] if type(leaf) in ATOMS]
        alike = (kernel.function.__name__, kernel.autocast, *self.dtypes, *(t.shape for t in self.operands), *settings)
        if is_coarse(self.epsilon) and alike not in known.takes_float32:
            # A bare address says nothing of a dtype, so a kernel that takes one is tried in no other.
            known.takes_float32[alike] = kernel.addressed <= kernel.typed and self._try(self._is_the_same_in_float32)
        finest = self.in_float32() if is_coarse(self.epsilon) and known.takes_float32[alike] else self
        if finest.epsilon == EPSILON[torch.float32]:
            if alike not in known.inner_epsilon:
                known.inner_epsilon[alike] = self._try(lambda: rounding_inside(finest.outputs, finest.narrow()))
            if known.inner_epsilon[alike]:
                finest = copy(finest)
                finest.epsilon = known.inner_epsilon[alike]
        return finest

    def _try(self, probe: Callable[[], T]) -> T | Literal[False]:
        """A kernel need not take other dtypes or values than its own."""
        try:
            return probe()
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return False

    def _is_the_same_in_float32(self) -> bool:
        """It has to give the same outputs, and keep the further digits of its inputs and outputs."""
        twin, values = self.in_float32(), self.narrow()
        barely_moved = [value * (1 + self.epsilon**2) for value in twin.narrow(values)]
        wide = twin.outputs(values)  # first, so that a refusal costs no launch
        outputs = self.outputs(values), wide, twin.outputs(barely_moved)
        triples = [triple for triple in zip(*outputs, strict=True) if triple[0].dtype in EPSILON]
        same = all((b - a).norm() <= SAME_OUTPUTS * self.epsilon * b.norm() for a, b, _ in triples)
        return same and any(
            not (torch.equal(a.to(b.dtype), b) or torch.equal(b, c) or _fits_16_bits(c)) for a, b, c in triples
        )

    def narrow(self, values: Sequence[Tensor] | None = None) -> list[Tensor]:
        """Copies in the kernel's own dtypes, which it may overwrite."""
        pairs = zip(self.places, self.operands if values is None else values, strict=True)
        return [value.detach().to(self.dtypes[place], copy=True) for place, value in pairs]

    def outputs(self, values: Sequence[Tensor]) -> list[Tensor]:
        with torch.no_grad():
            return self.launch(self.narrow(values))[0]

    def traced(
        self, values: Sequence[Tensor], saving: AbstractContextManager[None] | None = None
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The leaves of a graph of its own, and the outputs."""
        with torch.enable_grad(), saving or nullcontext():
            leaves = [t.requires_grad_(wanted) for t, wanted in zip(self.narrow(values), self.wanted, strict=True)]
            for leaf, place in zip(leaves, self.places, strict=True):
                if self.kernel.main_grads[place] is not None:
                    vars(leaf)["main_grad"] = torch.zeros_like(at_least_float32(leaf), requires_grad=False)
            return leaves, self.launch([_with_attributes(leaf.clone(), leaf) for leaf in leaves])[0]

    def gradients(self, values: Sequence[Tensor], cotangents: Sequence[Tensor | None]) -> list[Tensor | None]:
        return self.backward(*self.traced(values), cotangents)

    def backward(
        self, leaves: Sequence[Tensor], outputs: Sequence[Tensor], cotangents: Sequence[Tensor | None]
    ) -> list[Tensor | None]:
        pairs = [
            (out, cast_as_laid_out(cotangent, out.dtype))
            for out, cotangent in zip(outputs, cotangents, strict=True)
            if cotangent is not None and out.requires_grad
        ]
        wanted = [leaf for leaf in leaves if leaf.requires_grad]
        if not (pairs and wanted):
            return [None] * len(leaves)
        outputs, given = zip(*pairs, strict=True)
        mains = [main.zero_() for main in map(main_grad_of, wanted) if main is not None]
        with self._shelter.watching([*given, *mains]):
            found = iter(_torch.gradients_of(outputs, given, wanted))
        return [
            sent_through(main_grad_of(leaf), next(found), leaf.dtype) if leaf.requires_grad else None for leaf in leaves
        ]

    def launch(self, operands: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """The outputs, and all of the kernel's tensors as it has left them."""
        kernel, given = self.kernel, dict(zip(self.places, operands, strict=True))
        tensors = [given[i] if i in given else self._constant(i) for i in range(len(self._tensors))]
        for tensor, attributes, original in zip(tensors, kernel.attributes, kernel.originals, strict=True):
            vars(tensor).update(attributes | vars(tensor) if tensor is not original else {})
        each, (leaves, structure) = iter(tensors), kernel.arguments
        args, kwargs = _torch.unflatten([next(each) if type(leaf) is View else leaf for leaf in leaves], structure)
        self._shelter.undo()
        self._draws.restore()
        dtype, device = self._autocast, tensors[0].device.type if tensors else "cpu"
        copies = [tensor for tensor, original in zip(tensors, kernel.originals, strict=True) if tensor is not original]
        with (
            torch.autocast(device, dtype, enabled=dtype is not None, cache_enabled=False),
            self._shelter.watching(copies),
        ):
            result = getattr(kernel.function, "apply", kernel.function)(*args, **kwargs)
        return tensors_in(_torch.flatten(result)[0]), tensors

    def _constant(self, place: int) -> Tensor:
        original, dtype = self.kernel.originals[place], self.dtypes[place]
        if original is None or original.dtype != dtype:
            return (self._tensors[place] if original is None else original).detach().to(dtype, copy=True)
        return original


def _with_attributes(copy: Tensor, leaf: Tensor) -> Tensor:
    vars(copy).update(vars(leaf))
    return copy


def _fits_16_bits(values: Tensor) -> bool:
    return any(torch.equal(values, values.to(dtype).to(values.dtype)) for dtype in (torch.bfloat16, torch.float16))
