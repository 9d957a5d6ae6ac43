"""Kernels that refuse the reference dtype run in their own, inside a replay that is otherwise wider.

A shift small enough for float64 would vanish in the kernel's rounding. So the kernel measures its own response to
the change in its inputs with a much larger local step, and scales that response back down.
"""

from collections.abc import Callable, Sequence
from copy import copy
from math import sqrt
from typing import Any

import torch
from torch import Tensor

from gradguard import _torch
from gradguard.constants import KERNEL_STEP, MARGIN, TARGET
from gradguard.errors import Abort, is_out_of_memory
from gradguard.replay.context import Context
from gradguard.replay.recording import KernelCall
from gradguard.tensors import EPSILON, is_coarse, overwrite, same_bits, tensors_in, widening


class NativeKernel:
    def __init__(self, context: Context, kernel: KernelCall, run: Callable[..., Any], arguments: Any) -> None:
        self._context, self._kernel, self._run = context, kernel, run
        self._leaves, self._structure = _torch.flatten(arguments)
        slots = [i for i, leaf in enumerate(self._leaves) if isinstance(leaf, Tensor)]
        self._dtypes = {
            i: dtype for i, dtype in zip(slots, kernel.dtypes, strict=True) if self._leaves[i].dtype != dtype
        }
        self._slots = [i for i in slots if i in self._dtypes or self._leaves[i].requires_grad]
        self._wider = widening(context.plan.dtype)
        self._autocast, self._inputs = kernel.autocast, list[Tensor]()
        self._in_place: dict[int, int] = {}
        """For each result that is one of the inputs, which."""
        self._epsilon = max((EPSILON[dtype] for dtype in kernel.dtypes if dtype in EPSILON), default=0.0)

    def __call__(self) -> Any:
        if is_coarse(self._epsilon) and not self._context.plan.native_kernels:
            if self._kernel.takes_float32 is None:
                self._kernel.takes_float32 = not self._kernel.reads_addresses and self._is_the_same_in_float32()
            if self._kernel.takes_float32:
                self._go_float32()
        results = iter(Bridge.apply(self, *(self._leaves[i] for i in self._slots)))
        self._context.kernel_epsilons.append(self._epsilon)
        leaves = [next(results) if isinstance(leaf, Tensor) else leaf for leaf in self._result]
        for position, slot in self._in_place.items():
            leaves[position] = self._leaves[slot].copy_(leaves[position])
        return _torch.unflatten(leaves, self._result_structure)

    def _go_float32(self) -> None:
        wider = widening(torch.float32)
        self._dtypes = {slot: wider.get(dtype, dtype) for slot, dtype in self._dtypes.items()}
        self._epsilon, self._autocast = EPSILON[torch.float32], None

    def _is_the_same_in_float32(self) -> bool:
        """Whether a 16-bit kernel takes float32, computes the same there, and keeps the further digits."""
        values, twin = [self._leaves[slot] for slot in self._slots], copy(self)
        twin._go_float32()
        try:
            with self._context.native_kernel(), torch.no_grad(), _torch.without_function_modes():
                native = self._evaluate(self._narrow(values))
                rounded, fine = (twin._evaluate(twin._narrow(inputs)) for inputs in (self._narrow(values), values))
                pairs = [triple for triple in zip(native, rounded, fine, strict=True) if triple[0].dtype in EPSILON]
                same = all((b - a).norm() <= MARGIN * self._epsilon * b.norm() for a, b, _ in pairs)
                return same and any(
                    not (torch.equal(b, c) or torch.equal(c, c.to(a.dtype).to(c.dtype))) for a, b, c in pairs
                )
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return False

    def forward(self, inputs: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """The outputs, and those of them that carry no gradient."""
        base, key = self._context.base, ("kernel", self._kernel.name)
        with self._context.native_kernel():
            anchor = None if base.recording else base.take(key)
            origin = anchor or [tensor.detach().clone() for tensor in inputs]
            with torch.enable_grad():
                self._inputs = [
                    t.requires_grad_(x.requires_grad) for t, x in zip(self._narrow(origin), inputs, strict=True)
                ]
                self._outputs = self._evaluate([t.clone() if t.requires_grad else t for t in self._inputs], inputs)
            outputs = [out.detach().to(self._wider.get(out.dtype, out.dtype), copy=True) for out in self._outputs]
            if base.recording:
                base.put(key, origin)
            elif anchor:
                self._add_response(anchor, inputs, outputs)
        return outputs, [new for new, old in zip(outputs, self._outputs, strict=True) if not old.requires_grad]

    def backward(self, grads: Sequence[Tensor | None]) -> list[Tensor | None]:
        with self._context.native_kernel():
            pairs = [
                (o, _cast(g, o.dtype))
                for o, g in zip(self._outputs, grads, strict=True)
                if g is not None and o.requires_grad
            ]
            wanted = [tensor for tensor in self._inputs if tensor.requires_grad]
            outputs, cotangents = zip(*pairs, strict=True) if pairs else ((), ())
            found = iter(
                torch.autograd.grad(outputs, wanted, cotangents, retain_graph=True, allow_unused=True)
                if pairs
                else [None] * len(wanted)
            )
            results = [next(found) if tensor.requires_grad else None for tensor in self._inputs]
            return [None if g is None else g.to(self._wider.get(g.dtype, g.dtype)) for g in results]

    def _narrow(self, values: Sequence[Tensor]) -> list[Tensor]:
        return [
            v.detach().to(self._dtypes.get(i, v.dtype), copy=True) for i, v in zip(self._slots, values, strict=True)
        ]

    def _evaluate(self, values: list[Tensor], outside: Sequence[Tensor] = ()) -> list[Tensor]:
        leaves = list(self._leaves)
        for slot, value in zip(self._slots, values, strict=True):
            leaves[slot] = value
        args, kwargs = _torch.unflatten(leaves, self._structure)
        self._kernel.generators.restore()
        dtype, device = self._autocast, tensors_in(leaves)[0].device.type
        with torch.autocast(device, dtype, enabled=dtype is not None, cache_enabled=False):
            self._result, self._result_structure = _torch.flatten(self._run(*args, **kwargs))
        returned = {id(leaf): position for position, leaf in enumerate(self._result)}
        self._in_place |= {
            returned[id(v)]: slot for slot, v in zip(self._slots, values, strict=True) if outside and id(v) in returned
        }
        # A kernel that overwrites its input must spoil the same tensors as it really does.
        if self._context.plan.backward:
            for value, before, source in zip(values, self._inputs, outside, strict=False):
                if id(value) not in returned and not same_bits(value.detach(), before.detach()):
                    overwrite(source, value.detach())
        return tensors_in(self._result)

    def _add_response(self, anchor: list[Tensor], inputs: Sequence[Tensor], outputs: list[Tensor]) -> None:
        changes = [(now.detach() - then).nan_to_num(0, 0, 0) for now, then in zip(inputs, anchor, strict=True)]
        size = max(_relative_size(change, then) for change, then in zip(changes, anchor, strict=True))
        if size == 0:
            return
        shift = self._context.plan.shift
        gain = (shift.stride if shift else 1.0) * KERNEL_STEP * sqrt(sqrt(self._epsilon)) / size
        result = self._result
        samples = [
            self._evaluate(
                self._narrow([then + k * gain * change for then, change in zip(anchor, changes, strict=True)])
            )
            for k in (-2, -1, 1, 2)
        ]
        self._result = result
        for out, (far_left, left, right, far_right) in zip(outputs, zip(*samples, strict=True), strict=True):
            if any(sample.shape != out.shape for sample in (far_left, left, right, far_right)):
                raise Abort(f"the output of {self._kernel.name} changes shape with its input")
            if out.dtype in EPSILON:
                magnitude = out.abs().nan_to_num(0, 0, 0)
                rounding = 2 * self._epsilon * (magnitude + magnitude.mean())
                out += _slope(far_left - out, left - out, right - out, far_right - out, rounding) / gain


class Bridge(torch.autograd.Function):
    """Gives a native kernel one node in the wider graph."""

    @staticmethod
    def forward(ctx: Any, native: NativeKernel, *inputs: Tensor) -> tuple[Tensor, ...]:
        outputs, constant = native.forward(inputs)
        ctx.native = native
        ctx.mark_non_differentiable(*constant)
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *ctx.native.backward(grads)


def _relative_size(change: Tensor, values: Tensor) -> float:
    moved = torch.linalg.vector_norm(change)
    scale = torch.linalg.vector_norm(torch.where(change != 0, values, 0))
    return float(moved / torch.where(scale > 0, scale, change.numel() ** 0.5 * TARGET)) if change.numel() else 0.0


def _slope(far_left: Tensor, left: Tensor, right: Tensor, far_right: Tensor, rounding: Tensor) -> Tensor:
    """The slope of each output entry from its rises at -2, -1, 1 and 2 steps, on the side that has no kink."""
    bends = [bend.abs().nan_to_num(torch.inf) for bend in (far_left - 2 * left, left + right, far_right - 2 * right)]
    near = (right - left) / 2
    central = near + (near - (far_right - far_left) / 2 / 2) / (2 * 2 - 1)  # Richardson's extrapolation
    central = torch.where(torch.maximum(bends[0], bends[2]) > MARGIN * (bends[1] + rounding), near, central)
    one_sided = torch.where(bends[0] < bends[2], far_left / 2 - 2 * left, 2 * right - far_right / 2)
    kinked = bends[1] > MARGIN * (torch.minimum(bends[0], bends[2]) + rounding)
    return torch.where(kinked, one_sided, central).nan_to_num(0, 0, 0)


def _cast(grad: Tensor, dtype: torch.dtype) -> Tensor:
    """Keep the strides too: misreading them is one of the faults that we look for."""
    if grad.dtype == dtype or grad.layout != torch.strided:
        return grad.to(dtype)
    whole = grad.as_strided((grad.untyped_storage().nbytes() // grad.element_size(),), (1,), 0)
    return whole.to(dtype).as_strided(grad.shape, grad.stride(), grad.storage_offset())
