"""The difference that a shift makes to one operator's results, given the differences in its arguments.

A sum or a product is applied to the differences themselves, in the step's own dtype, where nothing cancels. Any other
operator is run on both sides of its arguments in float64. No derivative formula is used.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradguard.errors import is_out_of_memory
from gradguard.replay.domains import confined, may_assert
from gradguard.replay.traits import Traits
from gradguard.tensors import is_strided, map_tensors, tensors_in

PROPAGATED = (torch.float32, torch.float64)
GAIN = 2.0**26
"""Differences are stored this much larger than they are, which keeps them clear of float32's slow denormals."""
PIECE_ON_CPU, PIECE_ELSEWHERE = 1 << 17, 1 << 24
"""Entries that are in float64 at one time: few enough for a CPU's cache, or enough to keep a GPU busy."""
FEWEST_PIECES = 8
"""Both sides of one piece, before and after the operator, then take as much memory as the whole result."""


class Call(NamedTuple):
    func: Any
    traits: Traits
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    moved: dict[int, Tensor]
    """The difference in each argument that the shift reaches, by the argument's ``id``."""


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


def differences_in(call: Call, results: list[Tensor]) -> list[Tensor] | None:
    """For the first of ``results`` or for all, or None if they cannot be had. A write may update its own in place."""
    inexact = [out for out in results if out.is_floating_point() or out.is_complex()]
    if call.traits.seeded or not all(out.dtype in PROPAGATED and is_strided(out) for out in inexact):
        return None
    if not inexact:
        return []
    try:
        if linearity := _linearity_of(call):
            return [_through_linear(call, linearity)]
        differences = [torch.empty_like(out) for out in results]
        largest = PIECE_ON_CPU if results[0].is_cpu else PIECE_ELSEWHERE
        _through_any(call, differences, min(max(results[0].numel() // FEWEST_PIECES, PIECE_ON_CPU), largest))
    except (RuntimeError, ValueError) as error:  # such as an operator without a float64 kernel
        if is_out_of_memory(error):
            raise
        return None
    return differences


def _linearity_of(call: Call) -> Linearity | None:
    """None unless this call is linear in every argument that moves."""
    linearity = LINEAR.get(call.traits.stem)
    if linearity is None or call.kwargs.get("reduce") or call.kwargs.get("rounding_mode"):
        return None
    rest = [arg for i, arg in enumerate(call.args) if i not in linearity.addends and i not in linearity.factors]
    return None if any(id(tensor) in call.moved for tensor in tensors_in((rest, call.kwargs))) else linearity


def _through_linear(call: Call, linearity: Linearity) -> Tensor:
    func, traits, args, kwargs, moved = call
    terms: list[Tensor] = []
    for factor in [i for i in linearity.factors if id(args[i]) in moved] or linearity.factors[:1] or (-1,):
        term = [
            _difference(arg, moved if i == factor or not terms else {})
            if i == factor or i in linearity.addends
            else arg
            for i, arg in enumerate(args)
        ]
        if traits.written and (linearity.factors or id(args[0]) not in moved):
            term[0] = term[0].clone()
        terms.append(tensors_in(func(*term, **kwargs))[0])
    return terms[0].add_(terms[1]) if terms[1:] else terms[0]


def _difference(value: Any, moved: dict[int, Tensor]) -> Any:
    """Zero for whatever does not move."""
    if isinstance(value, Tensor):
        return moved[id(value)] if id(value) in moved else value.new_zeros(()).expand(value.shape)
    if isinstance(value, list | tuple):
        return [_difference(item, moved) for item in value]
    return value and type(value)(0)


def _through_any(call: Call, into: list[Tensor], piece: int) -> None:
    """Fill in the central difference of each result. A large call that treats its rows apart goes piece by piece."""
    first = into[0]
    axis = _axis_of_rows(call, first) if first.numel() > piece else None
    if axis is None:
        right, left = (_evaluate(call, tuple(args), kwargs) for args, kwargs in _both_sides(call))
        for target, more, less in zip(into, right, left, strict=True):
            if target.is_floating_point() and target.numel():
                target.copy_(more.sub_(less)).mul_(GAIN / 2)
        return
    length = first.shape[axis]
    rows = max(1, piece * length // first.numel())
    for start in range(0, length, rows):
        cut = partial(_narrowed, axis=axis, length=length, rows=slice(start, start + rows))
        args, kwargs = map_tensors(cut, (call.args, call.kwargs))
        pairs = zip(tensors_in((call.args, call.kwargs)), tensors_in((args, kwargs)), strict=True)
        moved = {id(part): cut(call.moved[id(whole)]) for whole, part in pairs if id(whole) in call.moved}
        _through_any(Call(call.func, call.traits, args, kwargs, moved), map_tensors(cut, into), piece)


def _evaluate(call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """NaN where a side lies outside the operator's range."""
    args, flags = confined(call.traits.name, args) if call.traits.asserts and may_assert(args) else (args, [])
    results = tensors_in(call.func(*args, **kwargs))
    for flag in flags:
        results = [torch.where(flag, torch.nan, out) if out.is_floating_point() else out for out in results]
    return results


def _narrowed(tensor: Tensor, axis: int, length: int, rows: slice) -> Tensor:
    if tensor.dim() < -axis or tensor.shape[axis] != length:  # it is broadcast
        return tensor
    return tensor.narrow(axis, rows.start, min(rows.stop, length) - rows.start)


def _axis_of_rows(call: Call, result: Tensor) -> int | None:
    """The first axis that can be cut, counted from the end as broadcasting does."""
    if call.traits.name in ("softmax", "_softmax", "_log_softmax", "_safe_softmax"):
        free = call.args[1] % result.dim()
    elif call.traits.name == "native_layer_norm":
        free = result.dim() - len(call.args[1])
    else:
        free = result.dim() if torch.Tag.pointwise in call.func.tags else 0
    return next((axis - result.dim() for axis in range(free) if result.shape[axis] > 1), None)


def _both_sides(call: Call) -> list[tuple[list[Any], dict[str, Any]]]:
    both = zip(_sides(call.args, call), _sides(list(call.kwargs.values()), call), strict=True)
    return [(args, dict(zip(call.kwargs, values, strict=True))) for args, values in both]


def _sides(value: Any, call: Call) -> tuple[Any, Any]:
    """``value`` in float64, moved forwards and backwards by its difference."""
    if isinstance(value, list | tuple):
        pairs = [_sides(item, call) for item in value]
        return [pair[0] for pair in pairs], [pair[1] for pair in pairs]
    if not (isinstance(value, Tensor) and value.is_floating_point()):
        return (torch.float64, torch.float64) if value is torch.float32 else (value, value)
    wide = value.to(torch.float64, copy=True)
    if id(value) not in call.moved:
        return wide, wide.clone() if call.traits.written else wide
    difference = call.moved[id(value)].to(torch.float64, copy=True)
    return wide.add_(difference, alpha=1 / GAIN), torch.sub(wide, difference, alpha=2 / GAIN, out=difference)
