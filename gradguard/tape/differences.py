"""The difference that a shift makes to one operator's results, given the differences in its arguments.

Subtracting two losses leaves mostly rounding. A difference that is kept apart from its value has all its digits. A sum
or a product is applied to the differences themselves, where nothing cancels. Any other operator is run on both sides
of its arguments in float64. No derivative formula is used.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradguard import _torch
from gradguard.constants import HUGE, KINK, LONGEST_SHORT_STEP, SHORT_STEP, SMOOTH_STEP
from gradguard.tape.attention.launch import FUSED
from gradguard.tape.attention.spelt import Attention, Operands
from gradguard.tape.long_steps import by_long_steps, last_digit
from gradguard.tape.operators import Arguments, Results, in_dtype
from gradguard.tape.rules.linear import LINEAR, Linearity
from gradguard.tape.rules.saturating import SATURATING, SOFTMAXES
from gradguard.tape.tape import Call
from gradguard.tensors import EPSILON, is_dense, map_tensors, tensors_in, to_floats, widening, widest_dtype

PIECE_ON_CPU, PIECE_ELSEWHERE = 1 << 17, 1 << 24
"""Entries that are in float64 at one time: few enough for a CPU's cache, or enough to keep a GPU busy."""
FEWEST_PIECES = 8
"""Both sides of one piece, before and after the operator, then take as much memory as the whole result."""
_FLOAT64 = widening(torch.float64)


@dataclass(frozen=True)
class Step:
    short: float
    """The multiple of a difference by which an argument moves in float64."""
    stride: float = 1.0
    """Scales the long steps of operators that have no float64 kernel."""
    is_bounded: bool = False
    """Fit it to a difference that is huge, as in chaos, or tiny, as after a layer scale. That takes a wait."""
    is_one_sided: bool = False
    """Right on a kink that no rule holds, take the slope ahead, and not the mean of both."""
    is_doubted: bool = False
    """For the error bar of a call that is out of balance: add its arguments' last digit, as terms may cancel."""

    @property
    def is_for_error_bar(self) -> bool:
        return self.stride < 0


class Moved(NamedTuple):
    """One call with its arguments."""

    call: Call
    run: Callable[[Any, Arguments], Results]
    """Takes a memo."""
    memo: Any
    arguments: Arguments
    differences: dict[int, Tensor]
    """In each argument that the shift reaches, by its ``id``."""


def differences_in(moved: Moved, step: Step) -> Results:
    """The arguments are left as they are."""
    call = moved.call
    if call.traits.collective and _only_adds(moved):
        return _through_collective(moved)
    if linearity := _linearity_of(moved):
        return _through_linear(moved, linearity)
    if call.traits.name == "embedding":
        return [_through_embedding(moved.differences[id(moved.arguments[0][0])], *moved.arguments[0][1:])]
    if call.traits.name in FUSED:
        operands = Operands.of(call.op, *moved.arguments)
        changes = Operands(*(None if t is None else _difference(t, moved.differences) for t in operands))  # type: ignore[arg-type]
        return [Attention(moved.memo).difference(operands, changes, partial(_through_softmax, step))]
    first = next((view for view in call.results if view is not None), None)
    if first is not None and widest_dtype(first.device) != torch.float64:
        run = partial(moved.run, moved.memo)
        return by_long_steps(run, moved.arguments, moved.differences, step.stride, is_doubted=step.is_doubted)
    largest = PIECE_ON_CPU if first is None or first.device.type == "cpu" else PIECE_ELSEWHERE
    if first is None or first.layout is None or first.entries <= PIECE_ON_CPU:
        return _two_sided(moved, step)
    return _in_pieces(moved, step, first.layout.shape, min(max(first.entries // FEWEST_PIECES, PIECE_ON_CPU), largest))


def _only_adds(moved: Moved) -> bool:
    """Whether a collective moves, sums or averages. Another one takes a maximum or the like."""
    args = moved.arguments[0]
    rules = [arg.op() for arg in args if isinstance(arg, torch.ScriptObject) and hasattr(arg, "op")]
    return all(rule in (0, 1) for rule in rules) and not {"max", "min", "product"}.intersection(
        a for a in args if type(a) is str
    )


def _through_collective(moved: Moved) -> Results:
    """All ranks call it, also those where nothing moves."""
    if not any(view.dtype in EPSILON for view in moved.call.reads):
        return []

    def difference(tensor: Tensor) -> Tensor:
        known = moved.differences.get(id(tensor))
        return torch.zeros_like(tensor) if known is None else torch.empty_like(tensor).copy_(known)

    return moved.run(moved.memo, map_tensors(difference, moved.arguments))


def _linearity_of(moved: Moved) -> Linearity | None:
    """None unless this call is linear in every argument that moves."""
    call, (args, kwargs) = moved.call, moved.arguments
    linearity = LINEAR.get(call.traits.stem) if call.rule is None else Linearity((0,)) if call.rule.is_linear else None
    if linearity is None or call.traits.foreign or kwargs.get("reduce") or kwargs.get("rounding_mode"):
        return None
    rest = [arg for i, arg in enumerate(args) if i not in linearity.addends and i not in linearity.factors]
    is_moved = bool(rest or kwargs) and any(id(tensor) in moved.differences for tensor in tensors_in((rest, kwargs)))
    return None if is_moved or any(position > 0 for position, _ in call.traits.written) else linearity


def _through_linear(moved: Moved, linearity: Linearity) -> Results:
    (args, kwargs), known, place = moved.arguments, moved.differences, -1 if moved.call.written else 0
    total: Tensor | None = None
    for factor in [i for i in linearity.factors if id(args[i]) in known] or linearity.factors[:1] or (-1,):
        term = [
            _difference(arg, known if i == factor or total is None else {})
            if i == factor or i in linearity.addends
            else arg
            for i, arg in enumerate(args)
        ]
        if moved.call.written:
            term[0] = term[0].clone()
        part = moved.run(moved.memo, (tuple(term), kwargs))[place]
        total = part if total is None else total.add_(part)
    rest = [None] * (len(moved.call.results) - 1)
    return [*rest, total] if moved.call.written else [total, *rest]


def _difference(value: Any, known: dict[int, Tensor]) -> Any:
    """Zero for whatever does not move."""
    if isinstance(value, Tensor):
        if id(value) in known:
            return known[id(value)]
        return value.new_zeros(()).expand(value.shape) if value.layout is torch.strided else value * 0
    if isinstance(value, list | tuple):
        return [_difference(item, known) for item in value]
    return value and type(value)(0)


def _through_embedding(table: Tensor, ids: Tensor, padding: int = -1, by_frequency: bool = False, *_: Any) -> Tensor:
    """PyTorch gives the padding row no gradient, and may divide each row's by its frequency: so must we."""
    rows = table[ids] / ids.flatten().bincount()[ids].unsqueeze(-1) if by_frequency else table[ids]
    return rows.masked_fill_((ids == padding).unsqueeze(-1), 0) if padding >= 0 else rows


def _through_softmax(step: Step, scores: Tensor, change: Tensor) -> Tensor:
    def run(arguments: Arguments) -> Results:
        return [_torch.softmax_or_zeros(arguments[0][0])]

    if widest_dtype(scores.device) != torch.float64:
        return by_long_steps(run, ((centred := _centred(scores, -1),), {}), {id(centred): change}, step.stride)[0]  # type: ignore[no-any-return]
    centred, step = _centred(scores.double(), -1), _bounded(step, [(scores, change)]) if step.is_bounded else step
    right, left = (run(((centred.add(change, alpha=side * step.short),), {}))[0] for side in (1, -1))
    return _quotient(right, left, step).to(scores.dtype)


def _quotient(more: Tensor, less: Tensor, step: Step) -> Tensor:
    """Deep in saturation both sides round to one number, at any step. An error bar has to show that last digit."""
    rise = (more - less).masked_fill_(more == less, 0)  # a masked entry is infinite on both sides
    if step.is_for_error_bar:
        rise.add_(torch.where(more.abs() < HUGE, more, 0), alpha=EPSILON[more.dtype] / 4)
    return rise.div_(2 * step.short)


def _centred(scores: Tensor, dim: int) -> Tensor:
    """A huge mask over a whole row would swallow the step, though PyTorch lets the gradient through."""
    return scores - scores.amax(dim, keepdim=True).nan_to_num(0, 0, 0) if scores.numel() else scores


def _two_sided(moved: Moved, step: Step) -> Results:
    call, (args, kwargs) = moved.call, in_dtype(torch.float64, moved.arguments)
    if step.is_bounded and not call.traits.collective:  # all ranks must take one step
        known = moved.differences
        pairs = ((t, known[id(t)]) for t in tensors_in(moved.arguments) if id(t) in known)
        step = _bounded(step, pairs, is_smooth=call.traits.stem in SATURATING)
    sides = [_sides(value, moved, step.short, centre=call.traits.name in SOFTMAXES) for value in args]
    named = {key: _sides(value, moved, step.short) for key, value in kwargs.items()}
    right, left = (
        moved.run(moved.memo, (tuple([pair[side] for pair in sides]), {key: pair[side] for key, pair in named.items()}))
        for side in (0, 1)
    )
    if step.is_one_sided and call.rule is None and not call.traits.collective:
        unmoved = map_tensors(lambda t: t.to(_FLOAT64.get(t.dtype, t.dtype), copy=True), (args, kwargs))
        here = moved.run(moved.memo, unmoved)
        left = [_straightened(*sides) for sides in zip(left, here, right, strict=False)]
    found: Results = []
    for view, more, less in zip(call.results, right, left, strict=True):
        if view is None or view.dtype not in EPSILON or more is None:
            found.append(None)
        elif more.layout is not torch.strided or more.is_nested:
            found.append((more + less * -1) * (0.5 / step.short))  # compressed layouts neither subtract nor divide
        else:
            found.append(_quotient(more, less, step))
    if step.is_doubted:
        moving = (tensor for tensor in tensors_in(moved.arguments) if id(tensor) in moved.differences)
        digit = last_digit(moving, EPSILON[torch.float64]) / step.short
        found = [each + digit if each is not None and is_dense(each) else each for each in found]
    return found


def _straightened(less: Any, here: Any, more: Any) -> Any:
    """What lies behind each entry that is on a kink, if the slope ahead of it went on there."""
    if not (isinstance(here, Tensor) and is_dense(here) and less.shape == here.shape == more.shape):
        return less
    bend = (more + less - 2 * here).abs()
    is_kink = bend > (more - less).abs() / KINK**2 + KINK**3 * EPSILON[here.dtype] * here.abs()
    return torch.where(is_kink, 2 * here - more, less)


def _bounded(step: Step, pairs: Iterable[tuple[Tensor, Tensor]], *, is_smooth: bool = False) -> Step:
    """For values and their differences."""
    largest = (t.abs().nan_to_num(0, 0, 0) for pair in pairs if is_dense(pair[0]) and pair[0].numel() for t in pair)
    sizes = to_floats(t.masked_fill_(t > HUGE, 0).max() if i % 2 == 0 else t.max() for i, t in enumerate(largest))
    moves = [(size, abs(step.short) * change) for size, change in zip(sizes[::2], sizes[1::2], strict=True) if change]
    if is_smooth and (longest := max((move for _, move in moves), default=SMOOTH_STEP)) < SMOOTH_STEP:
        return replace(step, short=step.short * SMOOTH_STEP / longest * (1 + step.is_for_error_bar))
    if (furthest := max((move / (1 + size) for size, move in moves), default=0.0)) > LONGEST_SHORT_STEP:
        return replace(step, short=step.short * LONGEST_SHORT_STEP / furthest / (1 + step.is_for_error_bar))
    furthest = max((move / size if size else 1.0 for size, move in moves), default=1.0)
    return replace(step, short=step.short * max(1.0, SHORT_STEP / furthest * (1 + abs(step.stride))))


def _sides(value: Any, moved: Moved, step: float, *, centre: bool = False) -> tuple[Any, Any]:
    """``value`` in float64, moved forwards and backwards by its difference."""
    if not isinstance(value, Tensor):
        if not isinstance(value, list | tuple) or not tensors_in(value):
            return value, value
        pairs = [_sides(item, moved, step) for item in value]
        return [pair[0] for pair in pairs], [pair[1] for pair in pairs]
    wide, difference = value.to(_FLOAT64.get(value.dtype, value.dtype)), moved.differences.get(id(value))
    if difference is None:
        return (wide.clone(), wide.clone()) if moved.call.written else (wide, wide)
    wide = _centred(wide, moved.arguments[0][1]) if centre else wide
    difference = difference.to(wide.dtype)
    return wide.add(difference, alpha=step), wide.sub(difference, alpha=step)


def _in_pieces(moved: Moved, step: Step, shape: tuple[int, ...], piece: int) -> Results:
    """A large call that treats its rows apart goes piece by piece."""
    entries = torch.Size(shape).numel()
    axis = _axis_of_rows(moved, shape) if entries > piece else None
    if axis is None:
        return _two_sided(moved, step)
    length, found = shape[axis], list[Any]()
    rows, dtype = max(1, piece * length // entries), next(iter(moved.differences.values())).dtype
    for start in range(0, length, rows):
        cut = partial(_narrowed, axis=axis, length=length, rows=slice(start, start + rows))
        arguments = map_tensors(cut, moved.arguments)
        pairs = zip(tensors_in(moved.arguments), tensors_in(arguments), strict=True)
        known = {id(part): cut(moved.differences[id(whole)]) for whole, part in pairs if id(whole) in moved.differences}
        part = Moved(moved.call, moved.run, map_tensors(cut, moved.memo), arguments, known)
        smaller = (*shape[:axis], min(rows, length - start), *shape[len(shape) + axis + 1 :])
        results = _in_pieces(part, step, smaller, piece)
        found = found or [None if r is None else _whole_like(r, axis, length, dtype) for r in results]
        for whole, result in zip(found, results, strict=True):
            if whole is not None:
                cut(whole).copy_(result)
    return found


def _whole_like(part: Tensor, axis: int, length: int, dtype: torch.dtype) -> Tensor:
    shape = list(part.shape)
    shape[axis] = length
    return part.new_empty(shape, dtype=dtype.to_complex() if part.is_complex() else dtype.to_real())


def _narrowed(tensor: Tensor, axis: int, length: int, rows: slice) -> Tensor:
    if tensor.dim() < -axis or tensor.shape[axis] != length:  # it is broadcast
        return tensor
    return tensor.narrow(axis, rows.start, min(rows.stop, length) - rows.start)


def _axis_of_rows(moved: Moved, shape: tuple[int, ...]) -> int | None:
    """The first axis that can be cut, counted from the end as broadcasting does."""
    traits, args = moved.call.traits, moved.arguments[0]
    if traits.name in SOFTMAXES:
        free = args[1] % len(shape)
    elif traits.name in ("native_layer_norm", "_fused_rms_norm"):
        free = len(shape) - len(args[1])
    else:
        free = len(shape) if traits.is_pointwise else 0
    return next((axis - len(shape) for axis in range(free) if shape[axis] > 1), None)
