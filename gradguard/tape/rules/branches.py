"""Operators that take a branch, and their smooth continuations along the branch that the real step took.

Each rule records a little about the branch, then computes the operator's value as if that branch were taken
again. On a kink it follows the subgradient that PyTorch's backward uses.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradguard.tape.rules import segments
from gradguard.tensors import map_tensors

SHARES_TIES = torch.__version__ >= "2.14"
"""Since then a clamp or fmax on a tie shares the gradient with a tensor bound, and gives none at a fixed one."""


class Rule(NamedTuple):
    record: Callable[..., Any]
    """Takes the operator's arguments, after its result if ``from_result``. None leaves this call alone."""
    repeat: Callable[..., Any]
    """Takes what was recorded, then the operator's arguments."""
    from_result: bool = False
    is_linear: bool = False
    """``repeat`` is linear in the operator's first argument, and reads no other tensor."""
    is_constant: bool = False


def _copy(result: Any, *args: Any, **kwargs: Any) -> Any:
    return map_tensors(torch.clone, result)


CONSTANT = Rule(_copy, _copy, from_result=True, is_constant=True)


class _Sides(NamedTuple):
    below: Tensor | None
    above: Tensor | None
    on_low: Tensor | None = None
    on_high: Tensor | None = None
    """Ties at which the gradient is shared with the bound."""
    stuck: tuple[Tensor, Tensor] | None = None
    """Entries that get no gradient at all, and their values."""


def _bounds(x: Tensor, low: Any = None, high: Any = None) -> _Sides:
    raised = x if low is None else x.clamp_min(low)
    both = isinstance(low, Tensor) and isinstance(high, Tensor)
    if SHARES_TIES and not (isinstance(low, Tensor) or isinstance(high, Tensor)):
        return _Sides(None if low is None else x <= low, None if high is None else raised >= high)
    sides = _Sides(None if low is None else x < low, None if high is None else raised > high)
    if SHARES_TIES:
        apart = low < high if both else True
        return _Sides(*sides[:2], *(None if bound is None else (x == bound) & apart for bound in (low, high)))
    return _Sides(*sides[:2], stuck=((x < low) & (low == high), low.clone())) if both else sides


def _clamp(sides: _Sides, x: Tensor, low: Any = None, high: Any = None) -> Tensor:
    for tie, bound in ((sides.on_low, low), (sides.on_high, high)):
        x = x if tie is None else torch.where(tie, (x + bound) / 2, x)
    for beyond, bound in ((sides.below, low), (sides.above, high)):
        x = x if beyond is None else torch.where(beyond, bound, x)
    return x if sides.stuck is None else torch.where(*sides.stuck, x)


def _ignoring_nan(wins: Callable[[Tensor, Tensor], Tensor]) -> Rule:
    def record(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        first = wins(a, b) | b.isnan()
        return first if SHARES_TIES else first | (a == b), wins(b, a) | a.isnan()

    return Rule(record, _either)


def _remainder(result: Tensor, a: Any, b: Any) -> Tensor:
    return torch.round((a - result.float()) / b)


def _either(sides: tuple[Tensor, Tensor], a: Tensor, b: Tensor) -> Tensor:
    return torch.where(sides[0], a, torch.where(sides[1], b, a / 2 + b / 2))


def _elu(positive: Tensor, x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    return scale * torch.where(positive, x, alpha * torch.expm1(x * input_scale))


def _elu_backward(
    positive: Tensor, grad: Tensor, alpha: float, scale: float, input_scale: float, is_result: bool, x: Tensor
) -> Tensor:
    below = x + alpha * scale if is_result else alpha * scale * torch.exp(x * input_scale)
    return grad * torch.where(positive, scale, input_scale * below)


def _hard_sides(x: Tensor) -> tuple[Tensor, Tensor]:
    return x <= -3, x >= 3


def _hard(sides: tuple[Tensor, Tensor], below: Any, between: Tensor, above: Any) -> Tensor:
    return torch.where(sides[0], below, torch.where(sides[1], above, between))


def _selection(position: int, default: int = -1) -> Rule:
    """An operator that returns values and their indices along the dimension given at ``position``."""

    def record(result: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        return result[1].clone() if isinstance(result, tuple) else _ties(result, x)

    def repeat(indices: Tensor, *args: Any, **kwargs: Any) -> Any:
        x = args[0]
        if indices.dtype == torch.bool:
            return _mean_of_ties(indices, x)
        dim = args[position] if len(args) > position else kwargs.get("dim", default)
        kept = indices if indices.dim() == x.dim() else indices.unsqueeze(dim)
        return x.gather(dim, kept).reshape(indices.shape), indices.clone()

    return Rule(record, repeat, from_result=True, is_linear=True)


def _ties(result: Tensor, x: Tensor, dim: Any = (), keepdim: bool = False) -> Tensor:
    for axis in sorted(axis % x.dim() for axis in dim) if x.dim() and not keepdim else ():
        result = result.unsqueeze(axis)
    return x == result


def _mean_of_ties(ties: Tensor, x: Tensor, dim: Any = (), keepdim: bool = False) -> Tensor:
    return torch.where(ties, x, 0).sum(dim, keepdim) / ties.sum(dim, keepdim)


def _norm_branch(result: Tensor, x: Tensor, order: float = 2, dim: Any = None, keepdim: bool = False, **_: Any) -> Any:
    """The signs under an L1 or a maximum norm, and for the others which results sit in the corner at zero."""
    if x.is_complex() or order == 0:
        return None
    if order == 1:
        return x.sign().to(torch.int8), None
    if abs(order) == float("inf"):
        return x.sign().to(torch.int8), _ties(result.to(x.dtype), x.abs(), dim or (), keepdim)
    return None, result == 0


def _norm(branch: Any, x: Tensor, order: float = 2, dim: Any = None, keepdim: bool = False, **_: Any) -> Tensor:
    signs, mask = branch
    if signs is None:
        return torch.where(mask, 0, torch.linalg.vector_norm(x, order, dim, keepdim))
    return (x * signs).sum(dim, keepdim) if mask is None else _mean_of_ties(mask, x * signs, dim or (), keepdim)


def _pooling(dims: int) -> Rule:
    def repeat(indices: Tensor, x: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
        return x.flatten(-dims).gather(-1, indices.flatten(-dims)).view(indices.shape), indices.clone()

    return Rule(lambda result, *args: result[1].clone(), repeat, from_result=True, is_linear=True)


_POSITIVE: dict[str, Callable[..., Any]] = {
    "relu": lambda on, x: torch.where(on, x, 0),
    "leaky_relu": lambda on, x, slope=0.01: torch.where(on, x, x * slope),
    "_prelu_kernel": lambda on, x, weight: torch.where(on, x, x * weight),
    "elu": _elu,
}
_PIECEWISE_CONSTANT = "sign floor ceil round trunc heaviside floor_divide histc"
"""Any operator that makes only integers or booleans of floats is one too."""


def _coinciding(distances: Tensor, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """The distances that are only the root of a rounding error, as those of each point to itself are."""
    squares = x.square().sum(-1, keepdim=True) + y.square().sum(-1).unsqueeze(-2)
    return distances.square() <= 4 * torch.finfo(x.dtype).eps * squares, distances.clone()


def _distances(memo: tuple[Tensor, Tensor], x: Tensor, y: Tensor) -> Tensor:
    return torch.where(*memo, torch.cdist(x, y, compute_mode="use_mm_for_euclid_dist"))


BRANCHES: dict[str, Rule] = {
    "_euclidean_dist": Rule(_coinciding, _distances, from_result=True),
    **dict.fromkeys(_PIECEWISE_CONSTANT.split(), CONSTANT),
    **{
        name: Rule(lambda x, *rest: x > 0, repeat, is_linear="relu" in name.split("_"))
        for name, repeat in _POSITIVE.items()
    },
    "sgn": Rule(
        lambda result, x: None if x.is_complex() else result.clone(), _copy, from_result=True, is_constant=True
    ),
    "abs": Rule(
        lambda x: None if x.is_complex() else x.sign().to(torch.int8), lambda sign, x: x * sign, is_linear=True
    ),
    "threshold": Rule(lambda x, level, value: x > level, lambda on, x, level, value: torch.where(on, x, value)),
    "hardtanh": Rule(
        lambda x, low=-1, high=1: _Sides(x <= low, x >= high),
        lambda sides, x, low=-1, high=1: _clamp(sides, x, low, high),
    ),
    "hardsigmoid": Rule(_hard_sides, lambda sides, x: _hard(sides, 0, x / 6 + 0.5, 1)),
    "hardswish": Rule(_hard_sides, lambda sides, x: _hard(sides, 0, x * (x / 6 + 0.5), x)),
    "hardshrink": Rule(lambda x, size=0.5: x.abs() > size, lambda on, x, size=0.5: torch.where(on, x, 0)),
    "softshrink": Rule(
        lambda x, size=0.5: (x < -size, x > size),
        lambda sides, x, size=0.5: _hard(sides, x + size, torch.zeros_like(x), x - size),
    ),
    "clamp": Rule(_bounds, _clamp),
    "clamp_min": Rule(_bounds, _clamp),
    "clamp_max": Rule(lambda x, high: _bounds(x, None, high), lambda sides, x, high: _clamp(sides, x, None, high)),
    "maximum": Rule(lambda a, b: (a > b, a < b), _either),
    "minimum": Rule(lambda a, b: (a < b, a > b), _either),
    "fmax": _ignoring_nan(torch.gt),
    "fmin": _ignoring_nan(torch.lt),
    "frac": Rule(torch.trunc, lambda whole, x: x - whole),
    **dict.fromkeys(
        ("remainder", "fmod"),
        Rule(_remainder, lambda whole, a, b: a - whole.to(torch.result_type(a, b)) * b, from_result=True),
    ),
    "linalg_vector_norm": Rule(_norm_branch, _norm, from_result=True),
    "amax": Rule(_ties, _mean_of_ties, from_result=True),
    "amin": Rule(_ties, _mean_of_ties, from_result=True),
    **dict.fromkeys(("max", "min", "median", "mode", "sort", "cummax", "cummin"), _selection(1)),
    **dict.fromkeys(("topk", "kthvalue"), _selection(2)),
    **dict.fromkeys(("max_pool2d_with_indices", "adaptive_max_pool2d", "fractional_max_pool2d"), _pooling(2)),
    **dict.fromkeys(("max_pool3d_with_indices", "adaptive_max_pool3d", "fractional_max_pool3d"), _pooling(3)),
    "segment_reduce": Rule(segments.winners, segments.mean_of_winners, from_result=True),
    # Backward kernels that decide the branch again from a saved tensor.
    "_segment_reduce_backward": Rule(
        lambda grad, *args, **kwargs: segments.winners(*args, **kwargs), segments.backward_to_winners
    ),
    "threshold_backward": Rule(lambda grad, x, level: x > level, lambda on, grad, *rest: torch.where(on, grad, 0)),
    "leaky_relu_backward": Rule(
        lambda grad, x, *rest: x > 0, lambda on, grad, x, slope, is_result: torch.where(on, grad, grad * slope)
    ),
    "_prelu_kernel_backward": Rule(
        lambda grad, x, weight: x > 0,
        lambda on, grad, x, weight: (torch.where(on, grad, grad * weight), torch.where(on, 0, grad * x)),
    ),
    "elu_backward": Rule(lambda *args: args[-1] > 0, _elu_backward),
    "hardtanh_backward": Rule(
        lambda grad, x, low, high: (x > low) & (x < high), lambda on, grad, *rest: torch.where(on, grad, 0)
    ),
    "hardsigmoid_backward": Rule(lambda grad, x: _hard_sides(x), lambda sides, grad, x: _hard(sides, 0, grad / 6, 0)),
    "hardswish_backward": Rule(
        lambda grad, x: _hard_sides(x), lambda sides, grad, x: _hard(sides, 0, grad * (x / 3 + 0.5), grad)
    ),
    **dict.fromkeys(
        ("hardshrink_backward", "softshrink_backward"),
        Rule(lambda grad, x, size: x.abs() > size, lambda on, grad, *rest: torch.where(on, grad, 0)),
    ),
}
