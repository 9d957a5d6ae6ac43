"""Get calls through a wider replay that look at dtypes before any operator runs, or that have no wider kernel."""

from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradguard import _torch
from gradguard.errors import is_out_of_memory
from gradguard.replay.context import Context
from gradguard.replay.cuts import writes_first_argument
from gradguard.replay.native_kernels import run_natively
from gradguard.replay.plan import Run
from gradguard.replay.recording import KernelCall
from gradguard.step.generators import GlobalGenerators
from gradguard.tensors import EPSILON, map_tensors, tensors_in, widening

NEEDS_GRAD = frozenset(
    [Tensor.register_hook, Tensor.retain_grad, Tensor.backward, torch.autograd.grad, torch.autograd.backward]
)
_CASTS = frozenset([Tensor.float, Tensor.to])
FROM_NUMBERS = frozenset([torch.tensor, torch.as_tensor, Tensor.new_tensor])


def _first(tensor: Tensor, *rest: Any) -> Tensor:
    return tensor


class Promotion:
    def __init__(self, context: Context) -> None:
        self._context, self._plan, self._wider = context, context.plan, widening(context.plan.dtype)
        self._all_float32 = context.recording.formats.used == {torch.float32}
        parameters = [source for source in context.standins.sources.values() if source.name]
        self._pretend = bool(self._wider) and all(source.values.dtype != torch.float64 for source in parameters)

    def apparent(self, dtype: torch.dtype) -> torch.dtype:
        """Promoted tensors still say float32, so that dtype checks and ``finfo`` take the course they really take."""
        if not self._pretend or dtype not in EPSILON:
            return self._wider.get(dtype, dtype)
        return torch.complex64 if dtype.is_complex else torch.float32

    def runner(self, func: Run, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Run:
        if not self._wider:
            return func
        if func in _CASTS and self._is_idle_cast(func, args, kwargs):
            return _first
        return partial(self._from_numbers if func in FROM_NUMBERS else self._run_promoted, func)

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
        if not writes_first_argument(func) and func not in NEEDS_GRAD:  # and some have no float64 kernel
            for dtype in dict.fromkeys((torch.float32, self._context.recording.formats.coarsest)):
                if isinstance(dtype, torch.dtype) and dtype in self._wider:
                    with suppress(RuntimeError):
                        return self._natively(func, dtype, args, kwargs)
        raise refusal

    def _natively(self, func: Run, dtype: torch.dtype, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        dtypes = [dtype if t.dtype in EPSILON and not t.is_complex() else t.dtype for t in tensors_in((args, kwargs))]
        with _torch.unobserved():
            kernel = KernelCall(func.__name__, dtypes, None, GlobalGenerators(self._context.devices, host=False))
        kernel.takes_float32 = False  # that has been tried
        return run_natively(self._context, kernel, func, (args, kwargs))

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
