"""The maximum or minimum of each segment, as graph networks take it. Its backward finds the winners by equality."""

from math import inf
from typing import Any

import torch
from torch import Tensor

_EXTREMES = {"max": -inf, "min": inf}
_backward = torch.ops.aten._segment_reduce_backward


def _segments(options: dict[str, Any]) -> dict[str, Any]:
    return {key: options[key] for key in ("lengths", "offsets", "axis") if key in options}


def winners(result: Tensor, data: Tensor, reduce: str, **options: Any) -> Tensor | None:
    ones = torch.ones_like(result)
    return _backward(ones, result, data, reduce, **_segments(options)) != 0 if reduce in _EXTREMES else None


def mean_of_winners(won: Tensor, data: Tensor, reduce: str, initial: float | None = None, **options: Any) -> Tensor:
    total, count = (
        torch.segment_reduce(part, "sum", unsafe=True, **_segments(options))
        for part in (torch.where(won, data, 0), won.to(data.dtype))
    )
    return torch.where(count > 0, total / count.clamp_min(1), _EXTREMES[reduce] if initial is None else initial)


def backward_to_winners(won: Tensor, grad: Tensor, result: Tensor, data: Tensor, reduce: str, **options: Any) -> Any:
    return _backward(grad, torch.ones_like(grad), won.to(grad.dtype), reduce, **_segments(options))
