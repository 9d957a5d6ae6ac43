"""Keep out of a GPU's kernels the values that they assert against. One such assert ends the whole process.

Arguments are clamped on the device, and a flag there says whether any had to be, so the host waits for nothing.
"""

from collections.abc import Callable, Iterator
from math import inf, prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradguard import _torch
from gradguard.errors import Abort
from gradguard.tensors import is_strided, map_tensors, to_floats

_OUTSIDE = "a value lies outside the range that {} takes"


class Range(NamedTuple):
    values: Tensor
    low: float
    high: float
    exempt: int | None = None


def _along_each(x: Tensor, indices: list[Tensor | None], *_: Any) -> Iterator[Range]:
    dim = 0
    for index in indices:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        if index is not None and not is_mask and dim < x.dim():
            yield Range(index, -x.shape[dim], x.shape[dim] - 1)
        dim += index.dim() if index is not None and is_mask else 1


def _along_one(x: Tensor, dim: int, index: Tensor, *_: Any) -> Iterator[Range]:
    yield Range(index, 0, (x.size(dim) if x.dim() else 1) - 1)


def _from_either_end(x: Tensor, dim: int, index: Tensor, *_: Any) -> Iterator[Range]:
    size = x.size(dim) if x.dim() else 1
    yield Range(index, -size, size - 1)


def _classes(x: Tensor, target: Tensor, weight: Any, reduction: int, ignored: int, *_: Any) -> Iterator[Range]:
    yield Range(target, 0, x.shape[min(1, x.dim() - 1)] - 1, ignored)


def _names(names: str, ranges: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    return dict.fromkeys(names.split(), ranges)


RANGES: dict[str, Callable[..., Any]] = {
    **_names("index index_put index_put_ _index_put_impl_", _along_each),
    **_names("index_select gather", _along_one),
    **_names("index_add index_add_ index_copy index_copy_ index_reduce index_reduce_", _along_one),
    **_names("scatter scatter_ scatter_add scatter_add_ scatter_reduce scatter_reduce_", _along_one),
    **_names("index_fill index_fill_", _from_either_end),
    **_names("take put put_", lambda x, index, *_: [Range(index, -x.numel(), x.numel() - 1)]),
    **_names(
        "embedding _embedding_bag _embedding_bag_forward_only", lambda table, ids, *_: [Range(ids, 0, len(table) - 1)]
    ),
    **_names("nll_loss_forward nll_loss2d_forward", _classes),
    **_names("nll_loss_backward nll_loss2d_backward", lambda grad, *rest: _classes(*rest)),
    "multi_margin_loss": lambda x, target, *_: [Range(target, 0, x.shape[-1] - 1)],
    **_names("max_unpool2d max_unpool3d", lambda x, indices, size, *_: [Range(indices, 0, prod(size) - 1)]),
    "binary_cross_entropy": lambda p, target, *_: [Range(p, 0, 1), Range(target, 0, 1)],
    "bernoulli": lambda p, *scalar: [] if scalar else [Range(p, 0, 1)],
    "bernoulli_": lambda x, p=0.5: [Range(p, 0, 1)] if isinstance(p, Tensor) else [],
    **_names("multinomial poisson", lambda weights, *_: [Range(weights, 0, torch.finfo(weights.dtype).max)]),
    "repeat_interleave": lambda counts, *_: [] if counts.is_floating_point() else [Range(counts, 0, inf)],
    "_assert_async": lambda *_: [],
}
OF_VALUES = frozenset({"binary_cross_entropy", "bernoulli", "multinomial", "poisson", "_assert_async"})
"""Those that assert something of a float. The others assert it of an index, which a shift moves only through a cast."""


def confined(operator: str, args: tuple[Any, ...]) -> tuple[tuple[Any, ...], list[Tensor]]:
    """Arguments that the operator takes, and flags that are true if they are not the given ones."""
    if operator == "_assert_async":
        return (torch.ones_like(args[0]), *args[1:]), [args[0].reshape(()) == 0]
    safe, flags = {}, []
    for values, low, high, exempt in RANGES[operator](*args):
        if is_strided(values) and low <= high:
            inside = values.nan_to_num().clamp(low, high) if values.is_floating_point() else _clamp(values, low, high)
            outside = inside != values if exempt is None else (inside != values) & (values != exempt)
            safe[id(values)] = torch.where(outside, inside, values)  # which leaves a propagated difference whole
            flags.append(outside.any())
    args = map_tensors(lambda tensor: safe.get(id(tensor), tensor), args)
    if operator == "multinomial":
        empty = args[0].sum(-1, keepdim=True) == 0
        return (args[0] + empty, *args[1:]), [*flags, empty.any()]
    return args, flags


def _clamp(indices: Tensor, low: float, high: float) -> Tensor:
    return indices.clamp(int(low), int(min(high, torch.iinfo(indices.dtype).max)))


class Objections:
    """Reasons to discard a replay, which are known on the device long before the host asks."""

    def __init__(self) -> None:
        self._flags: list[tuple[Tensor, str]] = []

    def add(self, flag: Tensor, reason: str) -> None:
        self._flags.append((flag, reason))

    def confine(self, operator: str, args: tuple[Any, ...]) -> tuple[Any, ...]:
        args, flags = confined(operator, args)
        self._flags += [(flag, _OUTSIDE.format(operator)) for flag in flags]
        return args

    def raise_any(self) -> None:
        flags, self._flags = self._flags, []
        with _torch.unobserved():
            raised = to_floats(flag for flag, _ in flags)
        for is_raised, (_, reason) in zip(raised, flags, strict=True):
            if is_raised:
                raise Abort(reason)


class InRange(_torch.DispatchMode):
    """Outside a replay: raise an ordinary error, as a CPU does, where the device would assert."""

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        operator = func.overloadpacket.__name__
        if func.namespace == "aten" and operator in RANGES and any(to_floats(confined(operator, args)[1])):
            raise RuntimeError(_OUTSIDE.format(operator))
        return func(*args, **(kwargs or {}))


def may_assert(args: tuple[Any, ...]) -> bool:
    """A CPU raises an ordinary error."""
    return bool(args) and isinstance(args[0], Tensor) and not args[0].is_cpu
