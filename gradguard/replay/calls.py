"""The view from above autograd: send calls to stand-ins, and show each to the observer."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction, checkpoint

from gradguard import _torch
from gradguard.replay import extensions
from gradguard.replay.context import Context
from gradguard.replay.control_flow import spelt_out
from gradguard.replay.journal import UNSEEN
from gradguard.replay.plan import Run
from gradguard.replay.shards import GatherShards
from gradguard.replay.standins import source_of
from gradguard.report import Site
from gradguard.tensors import map_tensors, tensors_in


def _getters(names: str) -> list[Any]:
    return [getattr(Tensor, name).__get__ for name in names.split()]


def methods(names: str) -> list[Any]:
    return [getattr(Tensor, name) for name in names.split()]


_METADATA = frozenset(
    _getters("shape ndim device layout is_cuda is_cpu is_meta is_nested is_sparse requires_grad grad_fn is_leaf")
    + methods("size dim numel stride is_contiguous is_floating_point is_complex __len__ get_device")
    + [torch.is_floating_point, torch.is_complex, torch.numel]
)
ADDRESSES = frozenset(methods("data_ptr untyped_storage"))
TO_NUMPY = frozenset(methods("numpy __array__"))
DTYPE, GRAD, DATA = _getters("dtype grad data")
SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_AUGMENTED = frozenset({"__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__", "__ipow__"})
_CHECKPOINT = "a checkpoint's recomputation"


def writes_first_argument(function: Any) -> bool:
    name = getattr(function, "__name__", "")
    return name == "__setitem__" or (name.endswith("_") and not name.endswith("__")) or name in _AUGMENTED


class CallMode(TorchFunctionMode):
    def __init__(self, context: Context) -> None:
        super().__init__()
        self._context, self._observer, self._standins = context, context.plan.observer, context.standins
        self._redirect = context.gatherer.redirect if context.gatherer.is_needed else context.standins.redirect

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        context, kwargs = self._context, kwargs or {}
        if func in _METADATA and args:
            return func(self._standins.peek(args[0]), *args[1:], **kwargs)
        if func == DTYPE:
            return self._show(func, func, (self._standins.peek(args[0]),), kwargs)
        if func == GRAD and self._standins.is_past_backward and (weight := self._trained(args[0])) is not None:
            return torch.ones_like(weight)
        if func is _torch.FLATTEN_RNN_WEIGHTS:  # it would move frozen weights, which have no stand-in
            return None
        if not (context.kernel or context.in_backward or torch.is_grad_enabled()):
            context.facts.missed_kernel |= _torch.inside_function_forward()
        if context.plan.backward and not (context.facts.compiled or context.in_backward):
            context.facts.compiled = any(map(_torch.is_compile_wrapper, context.locator.frames()))
        if func in extensions.operators:
            return self._kernel(func, func, args, kwargs)
        args, kwargs = self._redirected(args, kwargs)
        if _torch.is_higher_order(func):
            context.facts.is_spelt_out = True
            with self:
                return spelt_out(func, args, kwargs)
        if func in ADDRESSES or func in TO_NUMPY:
            self._before_raw_access(func, args[0])
        result = self._show(func, self._set_data if func == SET_DATA else func, args, kwargs)
        if _torch.is_operator(func) and not context.kernel and extensions.makes_cpp_node(result):
            extensions.operators.add(func)
            context.facts.missed_kernel = True
        return result

    def _show(self, function: Any, run: Run, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        show = self._observer.call_in_kernel if self._context.kernel else self._observer.call
        return show(function, args, kwargs, run)

    def _trained(self, tensor: Tensor) -> Tensor | None:
        source = self._standins.sources.get(id(tensor)) or source_of(tensor)
        return self._standins.redirect(tensor) if source and source.name and source.requires_grad else None

    def _before_raw_access(self, func: Any, tensor: Tensor) -> None:
        """Writes through an address or through NumPy are unseen."""
        with _torch.unobserved():
            if func in ADDRESSES:
                self._context.expose([tensor])
                self._standins.pin(tensor)  # one that was built for one use must outlive the launch
            else:
                self._context.journal.before_write(tensor, UNSEEN)

    def function(self, cls: Any, apply: Run, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A custom ``Function`` is being applied."""
        context = self._context
        if _torch.inside_functorch():
            return apply(*args, **kwargs)
        if cls is not CheckpointFunction:
            return self._kernel(cls, apply, args, kwargs)
        with _torch.without_function_modes():
            site, inputs = context.locator.here(_CHECKPOINT), self._redirected(args[2:], {})[0]
            is_tracked = any(isinstance(given, Tensor) and given.requires_grad for given in inputs)
        context.facts.reentrant[site] = context.facts.reentrant.get(site, True) and is_tracked
        if context.plan.reenters:
            return apply(*args[:2], *inputs)
        return checkpoint(args[0], *inputs, use_reentrant=False, preserve_rng_state=args[1], determinism_check="none")

    def recomputation(self, block: Callable[..., Any]) -> Callable[..., Any]:
        """What a checkpoint that is not reentrant runs in place of its block, when the backward pass asks."""
        return partial(_recompute, self._context, self._context.locator.here(_CHECKPOINT), block)

    def extension(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """An extension's function is being called."""
        return self._kernel(function, function, args, kwargs)

    def _kernel(self, function: Any, apply: Run, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with _torch.without_function_modes():
            if function is GatherShards:
                return self._show(function, partial(self._run_kernel, apply), args, kwargs)
            return self._show(function, partial(self._run_kernel, apply), *self._redirected(args, kwargs))

    def _run_kernel(self, apply: Run, /, *args: Any, **kwargs: Any) -> Any:
        context = self._context
        outer, context.kernel = context.kernel, context.kernel or object()
        try:
            exposed = _expose_bystanders(context, args, kwargs)
            with _torch.with_function_modes():
                result = apply(*args, **kwargs)
        finally:
            context.kernel = outer
        node = next((tensor.grad_fn for tensor in tensors_in(result) if tensor.grad_fn is not None), None)
        if exposed and node is not None:
            context.hooks.enter_context(node.register_prehook(partial(_expose_again, context, exposed)))
        return result

    def _redirected(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return map_tensors(self._redirect, args), map_tensors(self._redirect, kwargs) if kwargs else kwargs

    def _set_data(self, tensor: Tensor, values: Tensor) -> None:
        if torch.nn.parameter.is_lazy(tensor):
            raise ValueError("the model has lazy parameters. Run one forward pass first.")
        if source_of(tensor) and (tensor.shape, tensor.dtype) == (values.shape, values.dtype):
            tensor.data.copy_(values.detach())  # an ordinary write to a weight, which stays that weight
            return
        with _torch.unobserved():
            self._context.journal.before_rebinding(tensor)
        tensor.data = values


def _recompute(context: Context, site: Site, block: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    outer, context.recomputing = context.recomputing, site
    try:
        return block(*args, **kwargs)
    finally:
        context.recomputing = outer


def _expose_bystanders(context: Context, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """An extension takes addresses unseen. It may write to the buffers that it gets, and to what hangs on a weight."""
    with _torch.unobserved():
        operands = tensors_in((args, kwargs))
        buffers = [tensor for tensor in operands if not (tensor.requires_grad or isinstance(tensor, nn.Parameter))]
        return context.expose([*buffers, *tensors_in([vars(tensor) for tensor in operands])])


def _expose_again(context: Context, exposed: list[Tensor], cotangents: Any) -> None:
    with _torch.unobserved():
        context.expose(exposed)
