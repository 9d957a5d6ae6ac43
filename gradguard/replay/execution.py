"""One run of the user's code: under the modes that watch it, or through its compiled form, which tolerates none."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, nullcontext

import torch
from torch import Tensor

from gradguard import _patches, _torch
from gradguard.parallel import _private
from gradguard.replay.calls import CallMode
from gradguard.replay.context import Context
from gradguard.replay.extensions import intercepting_bindings
from gradguard.replay.operators import OperatorMode
from gradguard.replay.shards import gathering_again


def _not_kept(saved: None) -> Tensor:
    raise RuntimeError("this replay keeps no saved tensors")


def prepare(context: Context) -> None:
    """On top of the rewound state, put in what stands in for the parameters."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        context.hooks.enter_context(_private.plain_collectives(context.step.device))
        for module in context.locator.modules.values():
            _private.drop_sharding_hooks(module)
        context.gatherer.install(context.locator.modules.values(), context.hooks)
    if context.plan.installs:
        context.standins.install(context.locator.modules.values())


@contextmanager
def intercepting(context: Context) -> Iterator[tuple[CallMode, OperatorMode]]:
    """The user's code may run inside, under the two modes that this yields."""
    calls = CallMode(context)
    with (
        # Compiled code that meets a dispatch mode stays eager for good, so the stance must come first.
        torch.compiler.set_stance("force_eager"),
        # TorchScript would count replays among its profiling runs, and switch kernels at another step.
        torch.jit.optimized_execution(False),  # type: ignore[attr-defined]
        # Each thread numbers its own nodes, so all have to be made on this one.
        torch.autograd.set_multithreading_enabled(False),
        _patches.intercepting_functions(calls.function, context.aliases),
        _patches.intercepting_recomputation(calls.recomputation),
        _patches.without_autotuning(),
        intercepting_bindings(calls.extension, context.aliases),
    ):
        yield calls, OperatorMode(context)


def execute_watched(context: Context, wanted: Collection[str], scale: float) -> Tensor:
    plan = context.plan
    context.locator.floor = _torch.caller()
    with intercepting(context) as (calls, operators), torch.enable_grad(), ExitStack() as saving:
        if not (plan.backward or plan.keep_graph):
            saving.enter_context(torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, _not_kept))
        elif context.gatherer.is_needed:
            saving.enter_context(gathering_again())
        with operators, context.step.precision(), calls:
            loss = context.step.run(context.see)
        loss = context.standins.redirect(loss)
        if plan.backward and loss.requires_grad:
            _backward(context, calls, operators, loss, torch.full_like(loss, scale), wanted)
    return loss


def _backward(
    context: Context, calls: CallMode, operators: OperatorMode, loss: Tensor, cotangent: Tensor, wanted: Collection[str]
) -> None:
    leaves = [leaf for leaf in context.standins.leaves(wanted).values() if leaf.requires_grad]
    for leaf in leaves:
        leaf.grad = None
    context.objections.raise_any()  # a backward kernel gets the indices as they were saved
    context.plan.observer.before_backward(loss, cotangent)
    # Naming the leaves keeps the gradient from all others. A pass that starts further passes must not name any.
    starts_others = loss.grad_fn is None or (context.plan.reenters and bool(context.facts.reentrant))
    if leaves or starts_others:
        context.in_backward = True
        with operators, calls:
            _torch.run_backward(loss, cotangent, () if starts_others else leaves)


def execute_compiled(context: Context, wanted: Collection[str], scale: float) -> Tensor:
    stance = nullcontext() if context.step.may_compile else torch.compiler.set_stance("eager_on_recompile")
    with stance, torch.enable_grad(), _patches.outside_cuda_graphs():
        with context.step.precision():
            loss = context.step.run(context.see)
        if context.plan.backward and loss.requires_grad:
            loss.backward(torch.full_like(loss, scale))
            for parameter in context.step.parameters.values():
                if parameter.grad is not None:  # used through an alias, which only function modes redirect
                    leaf = context.standins.redirect(parameter)
                    leaf.grad, parameter.grad = parameter.grad + (0 if leaf.grad is None else leaf.grad), None
    return loss
