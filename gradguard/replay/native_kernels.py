"""Kernels that refuse the reference dtype run in their own, inside a replay that is otherwise wider.

A shift small enough for float64 would vanish in the kernel's rounding. So the kernel measures its own response to
the change in its inputs with a much larger local step, and scales that response back down.
"""

from collections.abc import Callable, Sequence
from copy import copy
from typing import Any

import torch
from torch import Tensor

from gradguard.constants import MARGIN, TARGET
from gradguard.errors import Abort
from gradguard.replay.context import Context
from gradguard.replay.launcher import Launcher, backward_through
from gradguard.replay.recording import KernelCall
from gradguard.replay.standins import OwnFunction
from gradguard.tensors import EPSILON, overwrite, same_bits, widening


def run_natively(context: Context, kernel: KernelCall, run: Callable[..., Any], arguments: Any) -> Any:
    launcher = Launcher(context, kernel, run, arguments)
    operands = launcher.operands_in(arguments)
    launcher = launcher if context.plan.native_kernels else launcher.finest(operands)
    outputs = _Bridge.apply(launcher, *operands)
    context.kernel_epsilons.append(launcher.epsilon)
    return launcher.result(outputs, operands)


class _Bridge(OwnFunction):
    """Gives a native kernel one node in the wider graph."""

    @staticmethod
    def forward(ctx: Any, launcher: Launcher, *inputs: Tensor) -> tuple[Tensor, ...]:
        context, key = launcher.context, ("kernel", launcher.kernel.name)
        base, wider = context.base, widening(context.plan.dtype)
        with context.native_kernel():
            anchor = None if base.recording else base.take(key)
            origin = anchor or [tensor.detach().clone() for tensor in inputs]
            leaves, given, native = launcher.traced(origin)
            if context.plan.backward:
                _spoil_alike(launcher, inputs, leaves, given)
            outputs = [out.detach().to(wider.get(out.dtype, out.dtype), copy=True) for out in native]
            if base.recording:
                base.put(key, origin)
            elif anchor:
                _add_response(copy(launcher), anchor, inputs, outputs)
        ctx.graph, ctx.context = (leaves, native), context
        ctx.mark_non_differentiable(*(new for new, old in zip(outputs, native, strict=True) if not old.requires_grad))
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        wider = widening(ctx.context.plan.dtype)
        with ctx.context.native_kernel():
            gradients = backward_through(*ctx.graph, cotangents)  # type: ignore[call-arg]
            return None, *(None if g is None else g.to(wider.get(g.dtype, g.dtype)) for g in gradients)


def _spoil_alike(launcher: Launcher, inputs: Sequence[Tensor], before: list[Tensor], after: list[Tensor]) -> None:
    """A kernel that overwrites its input must spoil the same tensors as it really does."""
    for position, (source, old, new) in enumerate(zip(inputs, before, after, strict=True)):
        if position not in launcher.in_place.values() and not same_bits(new.detach(), old.detach()):
            overwrite(source, new.detach())


def _add_response(launcher: Launcher, anchor: list[Tensor], inputs: Sequence[Tensor], outputs: list[Tensor]) -> None:
    changes = [(now.detach() - then).nan_to_num(0, 0, 0) for now, then in zip(inputs, anchor, strict=True)]
    size = max(float(relative_size(change, then)) for change, then in zip(changes, anchor, strict=True))
    if size == 0:
        return
    shift = launcher.context.plan.shift
    gain = (shift.stride if shift else 1.0) * launcher.step / size
    samples = [
        launcher.outputs([then + k * gain * change for then, change in zip(anchor, changes, strict=True)])
        for k in (-2, -1, 1, 2)
    ]
    for out, (far_left, left, right, far_right) in zip(outputs, zip(*samples, strict=True), strict=True):
        if any(sample.shape != out.shape for sample in (far_left, left, right, far_right)):
            raise Abort(f"the output of {launcher.kernel.name} changes shape with its input")
        if out.dtype in EPSILON:
            magnitude = out.abs().nan_to_num(0, 0, 0)
            rounding = 2 * launcher.epsilon * (magnitude + magnitude.mean())
            slope, ambiguity = _slope(
                far_left - out, left - out, right - out, far_right - out, rounding, launcher.epsilon
            )
            out += slope / gain
            launcher.context.ambiguities.append(ambiguity)


def relative_size(change: Tensor, values: Tensor) -> Tensor:
    moved = torch.linalg.vector_norm(change)
    scale = torch.linalg.vector_norm(torch.where(change != 0, values, 0))
    return moved / torch.where(scale > 0, scale, max(change.numel(), 1) ** 0.5 * TARGET)  # type: ignore[no-any-return]


def _slope(
    far_left: Tensor, left: Tensor, right: Tensor, far_right: Tensor, rounding: Tensor, epsilon: float
) -> tuple[Tensor, Tensor]:
    """The slope of each output entry from its rises at -2, -1, 1 and 2 steps, on the side that has no kink.

    Right on a kink the backward may take either side. The second result is the share of the slope left open.
    """
    bends = [bend.abs().nan_to_num(torch.inf) for bend in (far_left - 2 * left, left + right, far_right - 2 * right)]
    near = (right - left) / 2
    central = near + (near - (far_right - far_left) / 2 / 2) / (2 * 2 - 1)  # Richardson's extrapolation
    central = torch.where(torch.maximum(bends[0], bends[2]) > MARGIN * (bends[1] + rounding), near, central)
    one_sided = torch.where(bends[0] < bends[2], far_left / 2 - 2 * left, 2 * right - far_right / 2)
    kinked = bends[1] > MARGIN * (torch.minimum(bends[0], bends[2]) + rounding)
    straight = rounding + MARGIN * epsilon * (far_left.abs() + far_right.abs())
    on_a_kink = (torch.maximum(bends[0], bends[2]) <= straight) & (bends[1] > MARGIN * MARGIN * straight)
    open_part, whole = (t.nan_to_num(0, 0, 0).norm() for t in (bends[1] * on_a_kink, right.abs() + left.abs()))
    return torch.where(kinked, one_sided, central).nan_to_num(0, 0, 0), (open_part / whole).nan_to_num(0)
