"""Run a custom ``Function`` or fused attention: in the replay's dtype if it can, and otherwise in its own."""

import inspect
from typing import Any

import torch

from gradguard import _torch
from gradguard.errors import is_out_of_memory
from gradguard.replay.context import Context
from gradguard.replay.native_kernels import NativeKernel
from gradguard.replay.plan import Run
from gradguard.replay.recording import KernelCall
from gradguard.replay.shards import GatherShards
from gradguard.step.generators import GlobalGenerators
from gradguard.tensors import EPSILON, tensors_in, widening


def _cast_by_custom_fwd(function: Any) -> torch.dtype | None:
    """The ``cast_inputs`` of ``torch.amp.custom_fwd``: the dtype that the kernel really works in."""
    forward = getattr(function, "forward", None)
    cast = (
        inspect.getclosurevars(forward).nonlocals.get("cast_inputs")
        if hasattr(forward, "__wrapped__") and inspect.isfunction(forward)
        else None
    )
    return cast if isinstance(cast, torch.dtype) else None


class _NoContext:
    """Takes the place of ``ctx`` when a forward runs without its backward."""

    needs_input_grad = (True,) * 64

    def __getattr__(self, name: str) -> Run:
        return lambda *args, **kwargs: None


def forward_alone(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    separate = cls.setup_context is not torch.autograd.Function.setup_context
    return cls.forward(*args, **kwargs) if separate else cls.forward(_NoContext(), *args, **kwargs)


def run_kernel(context: Context, function: Any, run: Run, /, *args: Any, **kwargs: Any) -> Any:
    if context.kernels:
        return run(*args, **kwargs)
    kernel = _native_call(context, function, args, kwargs)
    if context.native.recording and kernel.autocast and (cast := _cast_by_custom_fwd(function)):
        kernel.dtypes = [cast if dtype in EPSILON and dtype.is_floating_point else dtype for dtype in kernel.dtypes]
    ours = function in (_torch.ModuleHookFunction, GatherShards) or kernel.communicates
    can_run_natively = not ours and any(dtype in widening(context.plan.dtype) for dtype in kernel.dtypes)
    context.kernels.append(kernel)
    try:
        if can_run_natively and (kernel.opaque or context.plan.native_kernels):
            return NativeKernel(context, kernel, run, (args, kwargs))()
        try:
            return run(*args, **kwargs)
        except Exception as error:
            if not can_run_natively or is_out_of_memory(error):
                raise
        kernel.opaque = True
        return NativeKernel(context, kernel, run, (args, kwargs))()
    finally:
        context.last_kernel = context.kernels.pop()


def _native_call(context: Context, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> KernelCall:
    name = function.__name__
    context.recording.has_kernels = True

    def describe() -> KernelCall:
        tensors = tensors_in((args, kwargs))
        device = tensors[0].device.type if tensors else "cpu"
        autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        with _torch.unobserved():
            return KernelCall(name, [t.dtype for t in tensors], autocast, GlobalGenerators(context.devices))

    return context.native.hold(("kernel", context.in_backward, name), describe)  # type: ignore[no-any-return]
