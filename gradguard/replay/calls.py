"""The view from above autograd: send calls to stand-ins, and pass them to cuts, islands and observers."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction

from gradguard import _torch
from gradguard.errors import is_out_of_memory
from gradguard.replay.context import Context
from gradguard.replay.cuts import Cuts, writes_first_argument
from gradguard.replay.islands import Bridge, Island
from gradguard.replay.recording import KernelCall
from gradguard.replay.shards import GatherShards
from gradguard.replay.sites import definition
from gradguard.report import Site
from gradguard.step.generators import GlobalGenerators
from gradguard.step.snapshot import LARGE
from gradguard.tensors import EPSILON, map_tensors, tensors_in, widening

Run = Callable[..., Any]


def _getters(names: str) -> list[Any]:
    return [getattr(Tensor, name).__get__ for name in names.split()]


def _methods(names: str) -> list[Any]:
    return [getattr(Tensor, name) for name in names.split()]


_METADATA = frozenset(
    _getters("shape ndim device layout is_cuda is_cpu is_meta is_nested is_sparse requires_grad grad_fn is_leaf")
    + _methods("size dim numel stride is_contiguous is_floating_point is_complex __len__ get_device")
    + [torch.is_floating_point, torch.is_complex, torch.numel]
)
_RAW_MEMORY = frozenset(_methods("data_ptr numpy untyped_storage tolist __array__ __dlpack__"))
_NEEDS_GRAD = frozenset([*_methods("register_hook retain_grad backward"), torch.autograd.grad, torch.autograd.backward])
_TO_NUMPY = frozenset(_methods("numpy __array__"))
_CASTS = frozenset([Tensor.float, Tensor.to])
_FROM_NUMBERS = frozenset([torch.tensor, torch.as_tensor, Tensor.new_tensor])
_UNSEEN_READS = frozenset([*_RAW_MEMORY, *_FROM_NUMBERS, *_methods("storage __deepcopy__ __reduce_ex__")])
_DTYPE, SET_DATA = Tensor.dtype.__get__, Tensor.data.__set__  # type: ignore[attr-defined]


def hook_site(context: Context, hook: Any) -> Site:
    return Site(context.locator.here("").module, "a tensor hook", definition(hook))


class CallMode(TorchFunctionMode):
    def __init__(self, context: Context) -> None:
        super().__init__()
        self._context, self._plan, self._cuts = context, context.plan, Cuts(context)
        self._wider = widening(context.plan.dtype)
        self._all_float32 = bool(self._wider) and context.recording.formats.used == {torch.float32}
        sources = context.standins.sources.values()
        self._sharded = any(_torch.is_sharded(source.tensor) for source in sources)
        self._pretend = bool(self._wider) and all(
            source.values.dtype != torch.float64 for source in sources if source.name
        )

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        context, kwargs = self._context, kwargs or {}
        if context.in_island:
            return func(*args, **kwargs)
        if func in _METADATA and args:
            return func(context.standins.peek(args[0]), *args[1:], **kwargs)
        if func == _DTYPE:
            return self._apparent(context.standins.peek(args[0]).dtype)
        if func is _torch.SET_GRAD_ENABLED:
            self._cuts.grad_mode_changes(args[0])
            return func(*args)
        if context.carrier is not None and func in _UNSEEN_READS:
            context.carrier.expose(map(context.standins.redirect, tensors_in((args, kwargs))))
        if not context.kernels and not torch.is_grad_enabled() and _torch.inside_function_forward():
            context.recording.missed_function |= not context.in_backward
            return func(*map_tensors(context.standins.redirect, args), **kwargs)  # no cut, and no call of its own
        if context.native.recording:
            context.note(opaque=func in _RAW_MEMORY)
            context.recording.needs_grad |= func in _NEEDS_GRAD
            if self._plan.backward and not (context.recording.compiled or context.in_backward):
                context.recording.compiled = any(map(_torch.is_compile_wrapper, context.locator.frames()))
        if func in _TO_NUMPY and args[0].nbytes > LARGE:  # too large to have been copied, and NumPy's writes are unseen
            with _torch.unobserved():
                context.journal.before_write(args[0])
        run = partial(self._run_promoted, func) if self._wider else func
        if func == SET_DATA:
            run = self._set_data
        elif func in _CASTS and self._is_idle_cast(func, args, kwargs):
            run = _first
        elif func in _FROM_NUMBERS and self._wider:
            run = partial(self._from_numbers, func)
        elif func is F.scaled_dot_product_attention:
            run = partial(self._kernel, func, run)
        elif func is Tensor.register_hook and hook_site(context, args[1]) in self._plan.repaired:
            args = (args[0], lambda grad: None)
        return self._call(func, run, args, kwargs)

    def function(self, cls: Any, apply: Run, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A custom ``Function`` is being applied."""
        if self._context.in_island or cls is Bridge or _torch.inside_functorch():
            return apply(*args, **kwargs)
        if cls is CheckpointFunction:
            recomputes = self.recomputes()
            self._context.reentered |= recomputes
            return apply(*args) if recomputes else args[0](*args[2:])
        repairable = self._plan.repaired and cls is not _torch.ModuleHookFunction
        if repairable and self._context.locator.function_site(cls) in self._plan.repaired:
            apply = partial(_forward_alone, cls)
        with _torch.without_function_modes():
            return self._call(cls, partial(self._kernel, cls, partial(_observed, apply)), args, kwargs)

    def recomputes(self) -> bool:
        """Checkpoints are plain calls in most replays, so that cuts, draws and islands inside them are met once."""
        context = self._context
        if not context.native.recording and self._plan.recomputed is None:
            return False
        site = context.locator.here("a checkpoint's recomputation")
        if context.native.recording:
            context.recording.checkpoints[site] = None
        return self._plan.recomputed is not None and self._plan.recomputed(site)

    def _call(self, function: Any, run: Run, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        redirect = self._gather if self._sharded and function is not GatherShards else self._context.standins.redirect
        args = map_tensors(redirect, args)
        if kwargs:
            kwargs = map_tensors(redirect, kwargs)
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
        return GatherShards.apply(standin, len(tensor)) if _torch.is_sharded(tensor) else standin

    def _apparent(self, dtype: torch.dtype) -> torch.dtype:
        """Promoted tensors still say float32, so that dtype checks and ``finfo`` take the course they really take."""
        if not self._pretend or dtype not in EPSILON:
            return self._wider.get(dtype, dtype)
        return torch.complex64 if dtype.is_complex else torch.float32

    def _run_promoted(self, func: Run, /, *args: Any, **kwargs: Any) -> Any:
        """Try harder and harder, since most calls need nothing beyond what the operator mode does."""
        try:
            return func(*args, **kwargs)
        except (RuntimeError, ValueError, TypeError) as error:
            tensors = tensors_in((args, kwargs))
            if is_out_of_memory(error) or not any(tensor.dtype in EPSILON for tensor in tensors):
                raise
            refusal = error
        if any(tensor.dtype in self._wider for tensor in tensors):  # some compare dtypes before any operator runs
            widened = map_tensors(lambda tensor: tensor.to(self._wider.get(tensor.dtype, tensor.dtype)), (args, kwargs))
            with suppress(RuntimeError):
                return func(*widened[0], **widened[1])
        if not writes_first_argument(func) and func not in _NEEDS_GRAD:  # and some have no float64 kernel
            for dtype in dict.fromkeys((torch.float32, self._context.recording.formats.coarsest)):
                if isinstance(dtype, torch.dtype) and dtype in self._wider:
                    with suppress(RuntimeError):
                        return self._as_island(func, dtype, args, kwargs)
        raise refusal

    def _as_island(self, func: Run, dtype: torch.dtype, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        dtypes = [dtype if t.dtype in EPSILON and not t.is_complex() else t.dtype for t in tensors_in((args, kwargs))]
        with _torch.unobserved():
            kernel = KernelCall(func.__name__, dtypes, None, GlobalGenerators(self._context.devices, host=False))
        return Island(self._context, kernel, func, (args, kwargs))()

    def _is_idle_cast(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """A float32 step casts to float32 for nothing. In a wider replay that would copy the tensor."""
        to_float32 = func is Tensor.float or (len(args) == 2 and args[1] is torch.float32)
        return self._all_float32 and not kwargs and to_float32 and args[0].dtype == self._plan.dtype

    def _from_numbers(self, func: Run, /, *args: Any, **kwargs: Any) -> Any:
        """Python's numbers may come from ``.item()``, and would lose a shift on their way through float32."""
        result = func(*args, **kwargs)
        rounded = result.dtype == self._plan.dtype and not result.requires_grad
        return (
            func(*args, **{**kwargs, "dtype": result.dtype})
            if rounded and len(args) == 1 + (func is Tensor.new_tensor)
            else result
        )

    def _set_data(self, tensor: Tensor, values: Tensor) -> None:
        if hasattr(tensor, "_gradguard_source") and tensor.shape == values.shape:
            tensor.data.copy_(values.detach())  # an ordinary write, which the operator mode knows how to repeat
            return
        with _torch.unobserved():
            self._context.journal.before_rebinding(tensor)
        tensor.data = values

    def _kernel(self, function: Any, run: Run, /, *args: Any, **kwargs: Any) -> Any:
        context = self._context
        if context.kernels:
            return run(*args, **kwargs)
        kernel = self._native_call(function, args, kwargs)
        if context.native.recording and kernel.autocast and (cast := _cast_by_custom_fwd(function)):
            kernel.dtypes = [cast if dtype in EPSILON and dtype.is_floating_point else dtype for dtype in kernel.dtypes]
        ours = function in (_torch.ModuleHookFunction, GatherShards) or kernel.communicates
        can_be_island = not ours and any(dtype in self._wider for dtype in kernel.dtypes)
        context.kernels.append(kernel)
        try:
            if can_be_island and (kernel.opaque or self._plan.all_islands):
                return Island(context, kernel, run, (args, kwargs))()
            try:
                return run(*args, **kwargs)
            except Exception as error:
                if not can_be_island or is_out_of_memory(error):
                    raise
            kernel.opaque = True
            return Island(context, kernel, run, (args, kwargs))()
        finally:
            context.last_kernel = context.kernels.pop()

    def _native_call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> KernelCall:
        context, name = self._context, function.__name__
        context.recording.has_kernels = True

        def describe() -> KernelCall:
            tensors = tensors_in((args, kwargs))
            device = tensors[0].device.type if tensors else "cpu"
            autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
            with _torch.unobserved():
                return KernelCall(name, [t.dtype for t in tensors], autocast, GlobalGenerators(context.devices))

        return context.native.hold(("kernel", context.in_backward, name), describe)  # type: ignore[no-any-return]


def _cast_by_custom_fwd(function: Any) -> torch.dtype | None:
    """The ``cast_inputs`` of ``torch.amp.custom_fwd``: the dtype that the kernel really works in."""
    forward = getattr(function, "forward", None)
    cast = (
        inspect.getclosurevars(forward).nonlocals.get("cast_inputs")
        if hasattr(forward, "__wrapped__") and inspect.isfunction(forward)
        else None
    )
    return cast if isinstance(cast, torch.dtype) else None


def _first(tensor: Tensor, *rest: Any) -> Tensor:
    return tensor


def _observed(apply: Run, /, *args: Any, **kwargs: Any) -> Any:
    with _torch.with_function_modes():
        return apply(*args, **kwargs)


class _NoContext:
    """Takes the place of ``ctx`` when a forward runs without its backward."""

    needs_input_grad = (True,) * 64

    def __getattr__(self, name: str) -> Run:
        return lambda *args, **kwargs: None


def _forward_alone(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    separate = cls.setup_context is not torch.autograd.Function.setup_context
    return cls.forward(*args, **kwargs) if separate else cls.forward(_NoContext(), *args, **kwargs)
