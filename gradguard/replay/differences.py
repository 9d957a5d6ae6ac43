"""The difference that a shift makes to one operator's results, given the differences in its arguments.

A sum or a product is applied to the differences themselves, in the step's own dtype, where nothing cancels. Any other
operator is run on both sides of its arguments in float64. No derivative formula is used.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradguard.tensors import map_tensors, tensors_in

GAIN = 2.0**26
"""Differences are stored this much larger than they are, which keeps them clear of float32's slow denormals."""
PIECE_ON_CPU, PIECE_ELSEWHERE = 1 << 17, 1 << 24
"""Entries that are in float64 at one time: few enough for a CPU's cache, or enough to keep a GPU busy."""

Lookup = Callable[[Tensor], Tensor | None]
"""The difference in a tensor, or None if the shift does not reach it."""


class Linearity(NamedTuple):
    """Positions of arguments. Only the first result depends on them."""

    addends: tuple[int, ...] = ()
    """The result is linear in all of these together."""
    factors: tuple[int, ...] = ()
    """Its other term is linear in each of these while the rest stay."""


_IN_THE_FIRST = (
    "clone _to_copy neg sum mean cumsum cat stack index index_select gather embedding repeat roll flip tril triu "
    "zero nll_loss_forward nll_loss2d_forward avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d "
    "upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d "
    "upsample_bicubic2d upsample_trilinear3d reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d "
    "pixel_shuffle pixel_unshuffle im2col col2im repeat_interleave div"
)

LINEAR: dict[str, Linearity] = {
    **dict.fromkeys(_IN_THE_FIRST.split(), Linearity((0,))),
    **dict.fromkeys(("add", "sub", "rsub", "copy", "fill"), Linearity((0, 1))),
    **dict.fromkeys(("masked_fill", "masked_scatter", "index_put", "constant_pad_nd"), Linearity((0, 2))),
    **dict.fromkeys(("scatter", "scatter_add", "index_add", "index_copy"), Linearity((0, 3))),
    "where": Linearity((1, 2)),
    **dict.fromkeys(("mul", "matmul", "mm", "bmm", "mv", "dot", "_grouped_mm"), Linearity((), (0, 1))),
    **dict.fromkeys(("addmm", "addmv", "baddbmm", "addbmm", "addcmul"), Linearity((0,), (1, 2))),
    "convolution": Linearity((2,), (0, 1)),
}


def linearity_of(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], lookup: Lookup) -> Linearity | None:
    """None unless this call is linear in every argument that moves."""
    linearity = LINEAR.get(name)
    if linearity is None or kwargs.get("reduce") or kwargs.get("rounding_mode"):
        return None
    rest = [arg for position, arg in enumerate(args) if position not in (*linearity.addends, *linearity.factors)]
    return None if any(lookup(tensor) is not None for tensor in tensors_in((rest, kwargs))) else linearity


def through_linear(
    func: Any, linearity: Linearity, args: tuple[Any, ...], kwargs: dict[str, Any], lookup: Lookup, *, in_place: bool
) -> Tensor:
    def difference(value: Any, moves: bool = True) -> Any:
        if isinstance(value, list | tuple):
            return [difference(item) for item in value]
        if not isinstance(value, Tensor):
            return value and type(value)(0)
        found = lookup(value) if moves else None
        return value.new_zeros(()).expand(value.shape) if found is None else found

    moving = [i for i in linearity.factors if isinstance(args[i], Tensor) and lookup(args[i]) is not None]
    terms: list[Tensor] = []
    for factor in moving or linearity.factors[:1] or (-1,):
        term = [
            difference(arg, i == factor or not terms) if i == factor or i in linearity.addends else arg
            for i, arg in enumerate(args)
        ]
        if in_place and (linearity.factors or lookup(args[0]) is None):
            term[0] = term[0].clone()
        terms.append(tensors_in(func(*term, **kwargs))[0])
    return terms[0].add_(terms[1]) if terms[1:] else terms[0]


def through_any(func: Any, name: str, arguments: Any, lookup: Lookup, into: list[Tensor], *, in_place: bool) -> None:
    """Fill in the central difference of each result. A large call that treats its rows apart goes piece by piece."""
    first = into[0]
    piece = PIECE_ON_CPU if first.is_cpu else PIECE_ELSEWHERE
    axis = _axis_of_rows(func, name, arguments[0], first) if first.numel() > piece else None
    if axis is None:
        right, left = (func(*args, **kwargs) for args, kwargs in _both_sides(arguments, lookup, copy=in_place))
        for target, more, less in zip(into, tensors_in(right), tensors_in(left), strict=True):
            if target.is_floating_point() and target.numel():
                target.copy_(more.sub_(less)).mul_(GAIN / 2)
        return
    length = first.shape[axis]
    rows = max(1, piece * length // first.numel())
    for start in range(0, length, rows):
        cut = partial(_narrowed, axis=axis, length=length, rows=slice(start, start + rows))
        through_any(func, name, map_tensors(cut, arguments), lookup, map_tensors(cut, into), in_place=in_place)


def _narrowed(tensor: Tensor, axis: int, length: int, rows: slice) -> Tensor:
    if tensor.dim() < -axis or tensor.shape[axis] != length:  # it is broadcast
        return tensor
    return tensor.narrow(axis, rows.start, min(rows.stop, length) - rows.start)


def _axis_of_rows(func: Any, name: str, args: tuple[Any, ...], result: Tensor) -> int | None:
    """The first axis that can be cut, counted from the end as broadcasting does."""
    if name in ("softmax", "_softmax", "_log_softmax", "_safe_softmax"):
        free = args[1] % result.dim()
    elif name == "native_layer_norm":
        free = result.dim() - len(args[1])
    else:
        free = result.dim() if torch.Tag.pointwise in func.tags else 0
    return next((axis - result.dim() for axis in range(free) if result.shape[axis] > 1), None)


def _both_sides(value: Any, lookup: Lookup, *, copy: bool) -> tuple[Any, Any]:
    """``value`` in float64, moved forwards and backwards by its differences."""
    if isinstance(value, Tensor) and value.is_floating_point():
        wide, difference = value.to(torch.float64, copy=True), lookup(value)
        if difference is None:
            return wide, wide.clone() if copy else wide
        difference = difference.to(torch.float64, copy=True)
        return wide.add_(difference, alpha=1 / GAIN), torch.sub(wide, difference, alpha=2 / GAIN, out=difference)
    if isinstance(value, dict):
        right, left = _both_sides(list(value.values()), lookup, copy=copy)
        return dict(zip(value, right, strict=True)), dict(zip(value, left, strict=True))
    if isinstance(value, list | tuple):
        pairs = [_both_sides(item, lookup, copy=copy) for item in value]
        return [pair[0] for pair in pairs], [pair[1] for pair in pairs]
    return (torch.float64, torch.float64) if value is torch.float32 else (value, value)
