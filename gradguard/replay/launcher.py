"""One call of a kernel, which can be made again on other values: in its own dtypes, or in float32 if it takes that."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from copy import copy
from math import sqrt
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor

from gradguard import _torch
from gradguard.constants import KERNEL_STEP, MARGIN
from gradguard.errors import is_out_of_memory
from gradguard.replay.blocks import keeping_everything
from gradguard.replay.context import Context
from gradguard.replay.inner_rounding import rounding_inside
from gradguard.replay.recording import KernelCall
from gradguard.replay.standins import attributes_of
from gradguard.step.reach import ATOMS
from gradguard.tensors import EPSILON, cast_as_laid_out, is_coarse, tensors_in, widening

T = TypeVar("T")
_A_TENSOR = object()


class Launcher:
    """It holds no operand, so that a block can let go of them."""

    def __init__(
        self,
        context: Context,
        kernel: KernelCall,
        run: Callable[..., Any],
        arguments: Any,
        is_operand: Callable[[Tensor], bool] = lambda tensor: False,
    ) -> None:
        """Operands are the tensors that require a gradient or have been promoted, and any that ``is_operand`` adds."""
        self.context, self.kernel, self._run = context, kernel, run
        leaves, self._structure = _torch.flatten(arguments)
        places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
        self._dtypes = dict(zip(places, kernel.dtypes, strict=True))
        self.slots = [
            i for i in places if leaves[i].dtype != self._dtypes[i] or leaves[i].requires_grad or is_operand(leaves[i])
        ]
        self.wanted = [leaves[slot].requires_grad for slot in self.slots]
        self._attributes = [attributes_of(leaves[slot]) for slot in self.slots]
        self._rest = [None if i in self.slots else leaf for i, leaf in enumerate(leaves)]
        self.epsilon, self._autocast = kernel.epsilon, kernel.autocast
        self.in_place: dict[int, int] = {}
        """For each output that is one of the operands, which."""

    def operands_in(self, arguments: Any) -> list[Tensor]:
        leaves = _torch.flatten(arguments)[0]
        return [leaves[slot] for slot in self.slots]

    @property
    def step(self) -> float:
        """The share of its size by which an operand moves in a local difference."""
        return KERNEL_STEP * sqrt(sqrt(self.epsilon))

    def in_float32(self) -> "Launcher":
        twin, wider = copy(self), widening(torch.float32)
        twin._dtypes = {slot: wider.get(dtype, dtype) for slot, dtype in self._dtypes.items()}
        twin.epsilon, twin._autocast = EPSILON[torch.float32], None
        return twin

    def finest(self, operands: Sequence[Tensor]) -> "Launcher":
        """In float32 if it works in 16 bits and does the same in that. Its epsilon counts what it rounds inside."""
        kernel, known = self.kernel, self.context.recording.kernel_facts
        settings = [leaf for leaf in self._rest if type(leaf) in ATOMS]
        alike = (kernel.name, kernel.autocast, *kernel.dtypes, *(t.shape for t in operands), *settings)
        if is_coarse(self.epsilon) and kernel.takes_float32 is None:
            is_known = alike in known.take_float32
            kernel.takes_float32 = kernel.is_typed and (is_known or self._try(self._is_the_same_in_float32, operands))
            known.take_float32.update([alike] * kernel.takes_float32)
        finest = self.in_float32() if is_coarse(self.epsilon) and kernel.takes_float32 else self
        if kernel.is_users and finest.epsilon == EPSILON[torch.float32]:
            if kernel.inner_epsilon is None:
                if alike not in known.inner_epsilon:
                    known.inner_epsilon[alike] = self._try(finest.rounding_inside, operands)
                kernel.inner_epsilon = known.inner_epsilon[alike]
            if kernel.inner_epsilon:
                finest = copy(finest)
                finest.epsilon = kernel.inner_epsilon
        return finest

    def _try(self, probe: Callable[[Sequence[Tensor]], T], operands: Sequence[Tensor]) -> T | Literal[False]:
        """A kernel need not take other dtypes or values than its own."""
        try:
            with self.context.native_kernel(), torch.no_grad(), _torch.without_function_modes():
                return probe(operands)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return False

    def _is_the_same_in_float32(self, operands: Sequence[Tensor]) -> bool:
        """It has to give the same outputs, and keep the further digits of its inputs and outputs."""
        twin, values = self.in_float32(), self.narrow(operands)
        barely_moved = [v * (1 + self.epsilon**2) if v.dtype in EPSILON else v for v in twin.narrow(values)]
        wide = twin.outputs(values)  # first, so that a refusal costs no launch
        outputs = self.outputs(values), wide, twin.outputs(barely_moved)
        triples = [triple for triple in zip(*outputs, strict=True) if triple[0].dtype in EPSILON]
        same = all((b - a).norm() <= MARGIN * self.epsilon * b.norm() for a, b, _ in triples)
        return same and any(
            not (torch.equal(a.to(b.dtype), b) or torch.equal(b, c) or _fits_16_bits(c)) for a, b, c in triples
        )

    def rounding_inside(self, operands: Sequence[Tensor]) -> float:
        return rounding_inside(self.outputs, self.narrow(operands))

    def narrow(self, values: Sequence[Tensor]) -> list[Tensor]:
        """Copies in the kernel's own dtypes, which it may overwrite."""
        return [v.detach().to(self._dtypes[slot], copy=True) for slot, v in zip(self.slots, values, strict=True)]

    def outputs(self, values: Sequence[Tensor]) -> list[Tensor]:
        with torch.no_grad():
            return self._launch(self.narrow(values))

    def traced(
        self, values: Sequence[Tensor], saving: AbstractContextManager[None] | None = None
    ) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        """The leaves of a graph of its own, the operands as the kernel has left them, and the outputs."""
        with torch.enable_grad(), saving or (keeping_everything() if self.context.blocks else nullcontext()):
            leaves = [t.requires_grad_(wanted) for t, wanted in zip(self.narrow(values), self.wanted, strict=True)]
            given = [leaf.clone() for leaf in leaves]
            return leaves, given, self._launch(given)

    def gradients(self, values: Sequence[Tensor], cotangents: Sequence[Tensor | None]) -> list[Tensor | None]:
        leaves, _, outputs = self.traced(values)
        return backward_through(leaves, outputs, cotangents)

    def _launch(self, values: list[Tensor]) -> list[Tensor]:
        leaves = list(self._rest)
        for slot, value, attributes in zip(self.slots, values, self._attributes, strict=True):
            vars(value).update(attributes)
            leaves[slot] = value
        args, kwargs = _torch.unflatten(leaves, self._structure)
        self.kernel.generators.restore()
        dtype, device = self._autocast, tensors_in(leaves)[0].device.type
        with torch.autocast(device, dtype, enabled=dtype is not None, cache_enabled=False):
            result, structure = _torch.flatten(self._run(*args, **kwargs))
        outputs, positions = tensors_in(result), {id(value): i for i, value in enumerate(values)}
        self._result = [_A_TENSOR if isinstance(leaf, Tensor) else leaf for leaf in result], structure
        self.in_place = {i: positions[id(out)] for i, out in enumerate(outputs) if id(out) in positions}
        return outputs

    def result(self, outputs: Sequence[Tensor], operands: Sequence[Tensor]) -> Any:
        """What the call returns, with these in place of its outputs."""
        written = {i: operands[position] for i, position in self.in_place.items()}
        tensors = (written[i].copy_(out) if i in written else out for i, out in enumerate(outputs))
        leaves, structure = self._result
        return _torch.unflatten([next(tensors) if leaf is _A_TENSOR else leaf for leaf in leaves], structure)


def backward_through(
    leaves: Sequence[Tensor], outputs: Sequence[Tensor], cotangents: Sequence[Tensor | None]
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
    found = iter(_torch.gradients_of(outputs, given, wanted))
    return [next(found) if leaf.requires_grad else None for leaf in leaves]


def _fits_16_bits(values: Tensor) -> bool:
    return any(torch.equal(values, values.to(dtype).to(values.dtype)) for dtype in (torch.bfloat16, torch.float16))
