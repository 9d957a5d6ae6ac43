"""The view from above autograd: send calls to stand-ins, and pass them to cuts, kernels and observers."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction

from gradguard import _torch
from gradguard.replay import extensions
from gradguard.replay.attention.routing import ATTENTION, attend
from gradguard.replay.context import Context
from gradguard.replay.cuts import GRAD, SET_DATA, Cuts, writes_first_argument
from gradguard.replay.draws import RECURRENT, run_recurrent
from gradguard.replay.habits import Habits
from gradguard.replay.journal import UNSEEN
from gradguard.replay.kernels import forward_alone, run_kernel
from gradguard.replay.plan import Run
from gradguard.replay.promotion import FROM_NUMBERS, NEEDS_GRAD, Promotion
from gradguard.replay.shards import GatherShards
from gradguard.replay.shortcuts import directly, learning
from gradguard.replay.sites import definition, route_here
from gradguard.replay.standins import OwnFunction, name_of, source_of
from gradguard.report import Site
from gradguard.tensors import EPSILON, map_tensors, storage_address, tensors_in


def _getters(names: str) -> list[Any]:
    return [getattr(Tensor, name).__get__ for name in names.split()]


def _methods(names: str) -> list[Any]:
    return [getattr(Tensor, name) for name in names.split()]


_METADATA = frozenset(
    _getters("shape ndim device layout is_cuda is_cpu is_meta is_nested is_sparse requires_grad grad_fn is_leaf")
    + _methods("size dim numel stride is_contiguous is_floating_point is_complex __len__ get_device")
    + [torch.is_floating_point, torch.is_complex, torch.numel]
)
_ADDRESSES = frozenset(_methods("data_ptr untyped_storage"))
_RAW_MEMORY = _ADDRESSES.union(_methods("numpy tolist __array__ __dlpack__"))
_TO_NUMPY = frozenset(_methods("numpy __array__"))
_UNSEEN_READS = frozenset(
    [*_RAW_MEMORY, *FROM_NUMBERS, torch.asarray, *_methods("new apply_ map_ map2_ storage __deepcopy__ __reduce_ex__")]
)
_DTYPE = Tensor.dtype.__get__  # type: ignore[attr-defined]
_WIDEST = (torch.float64, torch.complex128)
_FLAG_SETTERS = (Tensor.requires_grad_, Tensor.requires_grad.__set__)  # type: ignore[attr-defined]


def hook_site(context: Context, hook: Any) -> Site:
    return Site(context.locator.here("").module, "a tensor hook", definition(hook))


class CallMode(TorchFunctionMode):
    def __init__(self, context: Context) -> None:
        super().__init__()
        self._context, self._plan, self._cuts = context, context.plan, Cuts(context)
        self._promotion = Promotion(context)
        self._sharded = any(_torch.is_sharded(source.tensor) for source in context.standins.sources.values())

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        context, kwargs = self._context, kwargs or {}
        if func in _ADDRESSES:
            with _torch.unobserved():
                context.expose([context.standins.peek(args[0])])
        if context.in_native_kernel:
            if context.propagator is not None and func in _RAW_MEMORY:
                context.propagator.expose(args[:1])
            return func(*args, **kwargs)
        if func in _METADATA and args:
            return func(context.standins.peek(args[0]), *args[1:], **kwargs)
        if func == _DTYPE:
            return self._dtype_of(args[0])
        if func == GRAD and context.standins.is_past_backward and (weight := self._trained(args[0])) is not None:
            with _torch.unobserved():
                return context.journal.made(torch.ones_like(weight))
        if func is _torch.SET_GRAD_ENABLED:
            self._cuts.grad_mode_changes(args[0])
            return func(*args)
        if func is _torch.FLATTEN_RNN_WEIGHTS:  # it would move frozen weights, which have no stand-in
            return None
        if context.propagator is not None and func in _UNSEEN_READS:
            context.propagator.expose(map(context.standins.redirect, tensors_in((args, kwargs))))
        if not context.kernels and not torch.is_grad_enabled() and _torch.inside_function_forward():
            context.recording.missed_function |= not context.in_backward
            return func(*map_tensors(context.standins.redirect, args), **kwargs)  # no cut, and no call of its own
        self._take_note(func, args)
        context.call_has_grad = torch.is_grad_enabled()
        if func in _FLAG_SETTERS:
            context.standins.pin(args[0])
        run = self._set_data if func == SET_DATA else self._promotion.runner(func, args, kwargs)
        if func is ATTENTION:
            run = partial(attend, context, run)
        elif func in _ADDRESSES:
            run = partial(self._lend_address, func)
        elif func in extensions.operators:
            run = partial(run_kernel, context, func, func)
        elif func in RECURRENT and args[0].is_cuda:
            run = partial(run_recurrent, context, func, run)
        elif func is Tensor.register_hook and hook_site(context, args[1]) in self._plan.repaired:
            args = (args[0], lambda grad: None)
        elif func is Tensor.register_hook and context.native.recording:
            habits = context.recording.hooks.setdefault(hook_site(context, args[1]), Habits())
            run = partial(_register_watched_hook, context.running_hooks, habits)
        elif context.native.recording:
            run = partial(learning, context, func, run)
        elif self._plan.shortcuts and context.recording.plain.get(func):
            run = partial(directly, context, run)
        result = self._call(func, run, args, kwargs)
        if context.native.recording and self._plan.backward and getattr(result, "grad_fn", None) is not None:
            context.prelude.rejoins_the_graph()
        is_new = context.native.recording and _torch.is_operator(func) and func not in extensions.operators
        if is_new and extensions.makes_cpp_node(result):
            extensions.operators.add(func)
            context.recording.missed_function = True
        return result

    def _trained(self, tensor: Tensor) -> Tensor | None:
        standins = self._context.standins
        source = standins.sources.get(id(tensor)) or source_of(tensor)
        return standins.peek(tensor) if source and source.name and source.requires_grad else None

    def _lend_address(self, func: Run, tensor: Tensor) -> Any:
        context, apparent = self._context, self._promotion.apparent(tensor.dtype)
        in_forward = context.native.recording and not (context.kernels or context.in_backward)
        return context.addresses.lend(func, tensor, apparent, recording=in_forward)

    def _dtype_of(self, tensor: Tensor) -> torch.dtype:
        context = self._context
        for kernel in context.running_kernels() if context.native.recording else ():
            kernel.typed.add(storage_address(context.standins.peek(tensor)))
        source = context.standins.sources.get(id(tensor)) if self._sharded else None
        dtype = self._promotion.apparent((source and source.sharded_as) or context.standins.peek(tensor).dtype)
        if context.native.recording or not context.recording.formats.used.isdisjoint(_WIDEST):
            recorded = context.native.hold(("dtype", _calling_line()), lambda: dtype)
            if recorded in _WIDEST and dtype in EPSILON and recorded.is_complex == dtype.is_complex:
                return recorded  # type: ignore[no-any-return]  # the step has widened this tensor itself
        return dtype

    def _take_note(self, func: Any, args: tuple[Any, ...]) -> None:
        context = self._context
        if context.native.recording:
            context.recording.outline.add(call := hash((getattr(func, "__name__", ""), _calling_line())))
            for habits in context.habits():
                habits.calls[call, route_here()] += 1
            context.note(opaque=func in _RAW_MEMORY and func is not Tensor.tolist)
            for kernel in context.running_kernels() if func in _ADDRESSES else ():
                kernel.opaque = True
                kernel.addressed.add(storage_address(context.standins.peek(args[0])))
            context.recording.needs_grad |= func in NEEDS_GRAD
            if self._plan.backward and not (context.recording.compiled or context.in_backward):
                context.recording.compiled = any(map(_torch.is_compile_wrapper, context.locator.frames()))
        if func in _TO_NUMPY:  # NumPy's writes are unseen
            with _torch.unobserved():
                context.journal.before_write(context.standins.peek(args[0]), UNSEEN)

    def function(self, cls: Any, apply: Run, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A custom ``Function`` is being applied."""
        if self._context.in_native_kernel or issubclass(cls, OwnFunction) or _torch.inside_functorch():
            return apply(*args, **kwargs)
        if cls is CheckpointFunction:
            if (instead := self.checkpoint(args[0], args[2:], {})) is None:
                self._context.reentered = True
                return apply(*args)
            with instead:
                return args[0](*args[2:])
        repairable = self._plan.repaired and cls is not _torch.ModuleHookFunction
        if repairable and self._context.locator.function_site(cls) in self._plan.repaired:
            apply = partial(forward_alone, cls)
        return self._kernel(cls, apply, args, kwargs)

    def extension(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """An extension's function is being called."""
        if self._context.in_native_kernel or self._context.kernels or self._context.in_backward:
            return function(*args, **kwargs)
        return self._kernel(function, function, args, kwargs)

    def _kernel(self, function: Any, apply: Run, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        context, run = self._context, partial(run_kernel, self._context, function, partial(_observed, apply))
        with _torch.without_function_modes():
            if context.step.spares_unsampled:  # autograd would refuse a wide gradient for a narrow weight
                standins = context.standins
                args, kwargs = map_tensors(lambda t: standins.widened(standins.redirect(t)), (args, kwargs))
            return self._call(function, run, args, kwargs)

    def checkpoint(
        self, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> AbstractContextManager[None] | None:
        """What takes a checkpoint's place, if anything. Mostly a plain call, so that all inside it is met once."""
        context, recomputed = self._context, self._plan.recomputed
        if context.native.recording or recomputed is not None:
            site = context.locator.here("a checkpoint's recomputation")
            if context.native.recording:
                context.recording.checkpoints[site] = None
            if recomputed is not None and recomputed(site):
                return None
        blocks = context.blocks
        return blocks.checkpoint(run, args, kwargs) if blocks and blocks.is_in_forward() else nullcontext()

    def _call(self, function: Any, run: Run, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        redirect = self._gather if self._sharded and function is not GatherShards else self._context.standins.redirect
        args = map_tensors(redirect, args)
        if kwargs:
            kwargs = map_tensors(redirect, kwargs)
        if self._context.native.recording:
            self._context.recording.used.update(map(name_of, tensors_in((args, kwargs))))
        if self._context.standins.any_frozen and function not in _FLAG_SETTERS and not writes_first_argument(function):
            args, kwargs = map_tensors(self._context.standins.unless_frozen, (args, kwargs))
        if self._cuts.active:
            run = partial(self._through_cuts, function, run)
        observer = self._plan.observer
        if observer is None or self._context.kernels or self._context.in_backward:
            return run(*args, **kwargs)
        return observer.call(function, args, kwargs, lambda: run(*args, **kwargs))

    def _through_cuts(self, function: Any, run: Run, /, *args: Any, **kwargs: Any) -> Any:
        return self._cuts.call(function, run, args, kwargs)

    def _gather(self, tensor: Tensor) -> Tensor:
        standin = self._context.standins.redirect(tensor)
        if not _torch.is_sharded(tensor):
            return standin
        dtype = self._context.standins.sources[id(tensor)].sharded_as
        return GatherShards.apply(standin.to(dtype or standin.dtype), len(tensor))  # type: ignore[no-any-return]

    def _set_data(self, tensor: Tensor, values: Tensor) -> None:
        if torch.nn.parameter.is_lazy(tensor):
            raise ValueError("the model has lazy parameters. Run one forward pass first.")
        if source_of(tensor) and tensor.shape == values.shape:
            tensor.data.copy_(values.detach())  # an ordinary write, which the operator mode knows how to repeat
            return
        with _torch.unobserved():
            self._context.journal.before_rebinding(tensor)
        tensor.data = values


def _register_watched_hook(running: list[Habits], habits: Habits, tensor: Tensor, hook: Run) -> Any:
    def watched(gradient: Tensor) -> Any:
        running.append(habits)
        try:
            return hook(gradient)
        finally:
            running.pop()

    return tensor.register_hook(watched)


def _calling_line() -> tuple[str, int]:
    """The innermost line that is running outside this file."""
    frame = _torch.caller()
    while frame.f_back is not None and frame.f_code.co_filename == __file__:
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def _observed(apply: Run, /, *args: Any, **kwargs: Any) -> Any:
    with _torch.with_function_modes():
        return apply(*args, **kwargs)
