"""Opaque kernels in the replays that keep nothing of them: a lean backward pass, and a propagated forward pass."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradguard import _torch
from gradguard.replay.context import Context
from gradguard.replay.launcher import Launcher
from gradguard.replay.native_kernels import relative_size
from gradguard.replay.recording import KernelCall
from gradguard.replay.standins import OwnFunction
from gradguard.tensors import EPSILON, is_coarse, widening


def run_leanly(context: Context, kernel: KernelCall, run: Callable[..., Any], arguments: Any) -> Any:
    launcher = Launcher(context, kernel, run, arguments)
    operands = launcher.operands_in(arguments)
    launcher = launcher.finest(operands)
    return launcher.result(_Relaunch.apply(launcher, *operands), operands)


class _Relaunch(OwnFunction):
    """Its backward runs the kernel's forward again, so that the operands are all that is saved."""

    @staticmethod
    def forward(ctx: Any, launcher: Launcher, *operands: Tensor) -> tuple[Tensor, ...]:
        with launcher.context.native_kernel():
            native = launcher.traced(operands)[2]
            outputs = [_widened(launcher, out.detach()) for out in native]
            written = launcher.in_place.values()
            ctx.save_for_backward(*(t.clone() if i in written else t for i, t in enumerate(operands)))
        ctx.launcher, launcher.kernel.is_noisy = launcher, _is_noisy(launcher, operands, outputs)
        ctx.mark_non_differentiable(*(new for new, old in zip(outputs, native, strict=True) if not old.requires_grad))
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        launcher, operands = ctx.launcher, ctx.saved_tensors
        with launcher.context.native_kernel():
            gradients = launcher.gradients(operands, cotangents)
            launcher.context.plan.watch.after_backward(launcher, cotangents, gradients)
            return None, *(None if gradient is None else _widened(launcher, gradient) for gradient in gradients)


def run_propagated(context: Context, kernel: KernelCall, run: Callable[..., Any], arguments: Any) -> Any:
    propagator = context.propagator
    assert propagator is not None
    launcher = Launcher(context, kernel, run, arguments, propagator.has_difference)
    operands = launcher.operands_in(arguments)
    with _torch.unobserved():
        values, known = [operand.detach().clone() for operand in operands], propagator.differences_of(operands)
    with context.native_kernel(), propagator.paused():
        launcher = launcher.finest(values)
        outputs = [_widened(launcher, out) for out in launcher.outputs(values)]
    found: Sequence[Tensor | None] = [None] * len(outputs)
    if known is not None and all(difference is None for difference in known):
        return launcher.result(outputs, operands)
    if known is not None and _is_noisy(launcher, values, outputs):
        with _torch.unobserved():
            found = context.plan.watch.differences(launcher, known, outputs) or found
    elif known is not None:
        found = _central_differences(launcher, values, known)
    with _torch.unobserved():
        propagator.give(outputs, found)
    return launcher.result(outputs, operands)


def _central_differences(launcher: Launcher, values: list[Tensor], known: list[Tensor | None]) -> list[Tensor | None]:
    context, pairs = launcher.context, list(zip(values, known, strict=True))
    propagator = context.propagator
    assert propagator is not None

    def outputs_at(steps: int) -> list[Tensor]:
        with _torch.unobserved():
            moved = [value if change is None else value.addcmul(change, steps * gain) for value, change in pairs]
        with context.native_kernel(), propagator.paused():
            return launcher.outputs(moved)

    def rises(steps: int) -> list[Tensor | None]:
        sides = list(zip(outputs_at(steps), outputs_at(-steps), strict=True))
        with _torch.unobserved():
            return [
                torch.where(right == left, 0, right - left) / (2 * steps * gain)
                if right.dtype in EPSILON and right.shape == left.shape
                else None
                for right, left in sides
            ]

    with _torch.unobserved():
        size = torch.stack([relative_size(change, value) for value, change in pairs if change is not None]).max()
        gain = launcher.step / torch.where(size > 0, size, 1)
    both = list(zip(rises(1), rises(2), strict=True))
    with _torch.unobserved():  # Richardson's extrapolation
        return [None if near is None or far is None else near + (near - far) / 3 for near, far in both]


def _is_noisy(launcher: Launcher, operands: Sequence[Tensor], outputs: Sequence[Tensor]) -> bool:
    """Rounding swamps a difference of its outputs if it works in 16 bits, or sums many entries into each, as a loss."""
    taken, given = (max((t.numel() for t in side if t.dtype in EPSILON), default=0) for side in (operands, outputs))
    return is_coarse(launcher.epsilon) or given * given <= taken


def _widened(launcher: Launcher, tensor: Tensor) -> Tensor:
    return tensor.to(widening(launcher.context.plan.dtype).get(tensor.dtype, tensor.dtype))
