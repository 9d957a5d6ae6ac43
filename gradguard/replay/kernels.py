"""Run a custom ``Function``, an extension or fused attention: in the replay's dtype if it can, or in its own."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from gradguard import _torch
from gradguard.errors import is_out_of_memory
from gradguard.replay.context import Context
from gradguard.replay.lean_kernels import run_leanly, run_propagated
from gradguard.replay.native_kernels import run_natively
from gradguard.replay.plan import Run
from gradguard.replay.recording import KernelCall
from gradguard.replay.shards import GatherShards
from gradguard.replay.sites import is_custom, is_extension
from gradguard.step.generators import GlobalGenerators
from gradguard.tensors import EPSILON, is_strided, tensors_in, widening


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
    kernel.is_users = not ours and (is_custom(function) or is_extension(function))
    if context.native.recording and kernel.is_users and context.plan.backward:
        kernel.site = context.locator.function_site(function)
        context.prelude.rejoins_the_graph()
        kernel.follows_a_solver, context.prelude.has_iterated = context.prelude.has_iterated, False
        with _torch.unobserved():
            given = (t for t in tensors_in((args, kwargs)) if is_strided(t) and not t.requires_grad)
            kernel.habits.draws_forward = any(tensor.untyped_storage() in context.noise for tensor in given)
    context.kernels.append(kernel)
    try:
        exposed = _expose_bystanders(context, args, kwargs) if kernel.is_users else []
        result = run(*args, **kwargs) if ours else _run_in_some_dtype(context, kernel, run, (args, kwargs))
        if kernel.is_users and context.plan.backward and not context.in_backward:
            _follow_backward(context, kernel, result, exposed)
            with _torch.unobserved():
                taken, made = ([t.numel() for t in tensors_in(x) if t.requires_grad] for x in ((args, kwargs), result))
                kernel.habits.reduces = 2 * min(made, default=0) < max(taken, default=0)
        return result
    finally:
        context.last_kernel = context.kernels.pop()


def _run_in_some_dtype(context: Context, kernel: KernelCall, run: Run, arguments: Any) -> Any:
    plan, (args, kwargs) = context.plan, arguments
    is_narrower = any(dtype in widening(plan.dtype) for dtype in kernel.dtypes)
    frugal = run_propagated if plan.propagated else run_leanly if plan.lean and plan.dtype else None
    can_run_apart = is_narrower or (frugal is not None and any(dtype in EPSILON for dtype in kernel.dtypes))
    if not (can_run_apart and (kernel.opaque or plan.native_kernels)):
        try:
            return plan.watch.forward(kernel, run, arguments) if kernel.is_users else run(*args, **kwargs)
        except Exception as error:
            if not is_narrower or is_out_of_memory(error):
                raise
        kernel.opaque = True
    return (frugal or run_natively)(context, kernel, run, arguments)


def _expose_bystanders(context: Context, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """An extension takes addresses unseen. It may write to the buffers that it gets, and to what hangs on a weight."""
    with _torch.unobserved():
        operands = tensors_in((args, kwargs))
        buffers = [tensor for tensor in operands if not (tensor.requires_grad or isinstance(tensor, nn.Parameter))]
        return context.expose([*buffers, *tensors_in([vars(tensor) for tensor in operands])])


def _follow_backward(context: Context, kernel: KernelCall, result: Any, exposed: list[Tensor]) -> None:
    def expose(cotangents: Any) -> None:
        with _torch.unobserved():
            context.expose(exposed)

    with _torch.unobserved():
        node = next((tensor.grad_fn for tensor in tensors_in(result) if tensor.grad_fn is not None), None)
    if node is not None and context.native.recording:
        context.kernel_of_node[_torch.node_number(node)] = kernel
    if node is not None and exposed:
        context.hooks.enter_context(node.register_prehook(expose))


def _native_call(context: Context, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> KernelCall:
    name = function.__name__

    def describe() -> KernelCall:
        tensors = tensors_in((args, kwargs))
        device = tensors[0].device.type if tensors else "cpu"
        autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        with _torch.unobserved():
            kernel = KernelCall(name, [t.dtype for t in tensors], autocast, GlobalGenerators(context.devices))
        kernel.function, kernel.opaque = function, is_extension(function)
        context.recording.kernels.append(kernel)
        return kernel

    return context.native.hold(("kernel", context.in_backward, name), describe)  # type: ignore[no-any-return]
