"""One run of the user's code: under the modes that watch it, or through its compiled form, which tolerates none."""

from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
from torch import Tensor

from gradguard import _patches, _torch
from gradguard.replay.attention.routing import intercepting_inner_attention
from gradguard.replay.calls import CallMode
from gradguard.replay.context import Context
from gradguard.replay.extensions import intercepting_bindings
from gradguard.replay.operators import OperatorMode
from gradguard.replay.sites import MODULE_HOOK
from gradguard.replay.standins import name_of


def _not_kept(saved: None) -> Tensor:
    raise RuntimeError("this replay keeps no saved tensors")


def prepare(context: Context) -> None:
    """On top of the rewound state, put in what stands in for the parameters."""
    if any(_torch.is_sharded(source.tensor) for source in context.standins.sources.values()):
        for module in context.locator.modules.values():
            _torch.drop_sharding_hooks(module)
    for site in context.plan.repaired:
        if site.operation == MODULE_HOOK:
            for hooks in _torch.module_backward_hooks(context.locator.modules[site.module]):
                hooks.clear()
    if context.plan.resident:
        context.standins.install(context.locator.modules.values())


def execute_watched(context: Context) -> Tensor:
    plan, calls = context.plan, CallMode(context)
    context.locator.floor = _torch.caller()
    with ExitStack() as stack:
        # Compiled code that meets a dispatch mode stays eager for good, so the stance must come first.
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        # TorchScript would count replays among its profiling runs, and switch kernels at another step.
        stack.enter_context(torch.jit.optimized_execution(False))  # type: ignore[attr-defined]
        stack.enter_context(torch.set_grad_enabled(plan.grad))
        if plan.grad and not (plan.backward or plan.keep_graph):
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, _not_kept))
        stack.enter_context(_patches.intercepting_functions(calls.function, context.aliases))
        stack.enter_context(_patches.intercepting_checkpoints(calls.checkpoint))
        stack.enter_context(intercepting_bindings(calls.extension, context.aliases))
        if context.blocks is not None:
            root = context.locator.modules[""] if plan.modules_are_blocks else None
            stack.enter_context(context.blocks.watching(root))
        stack.enter_context(intercepting_inner_attention(context))
        if context.propagator is not None:
            stack.enter_context(context.propagator)
        stack.enter_context(OperatorMode(context))
        precision: AbstractContextManager[Any] = context.step.precision() if plan.dtype is None else nullcontext()
        # Each thread numbers its own nodes, so a step's own call of autograd has to stay on this one.
        with precision, torch.autograd.set_multithreading_enabled(False), calls:
            loss = context.step.run(context.see)
        loss = context.standins.redirect(loss)
        if plan.backward:
            _backward(context, calls, loss)
    return loss


def _backward(context: Context, calls: CallMode, loss: Tensor) -> None:
    for leaf in context.standins.leaves():
        leaf.grad = None
    leaves = [leaf for leaf in context.standins.leaves() if name_of(leaf) in (context.plan.wanted or ())]
    if not (loss.requires_grad and leaves):
        return
    context.objections.raise_any()  # a backward kernel gets the indices as they were saved
    with _torch.unobserved():
        if context.blocks is not None and context.native.recording:
            context.recording.tape.settle()  # a block that runs again reads it
        cotangent = torch.full_like(loss, context.scale * context.plan.cotangent)
        if context.plan.observer is not None:
            context.plan.observer.before_backward(loss)
    context.in_backward = True
    with calls:  # naming the leaves keeps the gradient from all other tensors, but reentrant checkpoints forbid it
        _torch.run_backward(loss, cotangent, () if context.reentered else leaves)


def execute_compiled(context: Context) -> Tensor:
    for tensor in context.recording.written:
        context.journal.before_write(tensor)
    stance = nullcontext() if context.step.may_compile else torch.compiler.set_stance("eager_on_recompile")
    with stance, torch.enable_grad(), _patches.outside_cuda_graphs():
        with context.step.precision():
            loss = context.step.run(context.see)
        if context.plan.backward and loss.requires_grad:
            loss.backward(torch.full_like(loss, context.scale))
            for parameter in context.step.parameters.values():
                if parameter.grad is not None:  # used through an alias, which only function modes redirect
                    leaf = context.standins.leaf(parameter)
                    leaf.grad, parameter.grad = parameter.grad + (0 if leaf.grad is None else leaf.grad), None
    return loss
