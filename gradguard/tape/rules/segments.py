"""The maximum or minimum of each segment, as graph networks take it. Its backward finds the winners by equality."""

from math import inf
from typing import Any

import torch
from torch import Tensor

from gradguard._torch import segment_reduce_backward

_EXTREMES = {"max": -inf, "min": inf}


def _segments(options: dict[str, Any]) -> dict[str, Any]:
    return {key: options[key] for key in ("lengths", "offsets", "axis") if key in options}


def winners(result: Tensor, data: Tensor, reduce: str, **options: Any) -> Tensor | None:
    if reduce not in _EXTREMES:
        return None
    return segment_reduce_backward(torch.ones_like(result), result, data, reduce, **_segments(options)) != 0


def mean_of_winners(won: Tensor, data: Tensor, reduce: str, initial: float | None = None, **options: Any) -> Tensor:
    total, count = (
        torch.segment_reduce(part, "sum", unsafe=True, **_segments(options))
        for part in (torch.where(won, data, 0), won.to(data.dtype))
    )
    return torch.where(count > 0, total / count.clamp_min(1), _EXTREMES[reduce] if initial is None else initial)


def backward_to_winners(won: Tensor, grad: Tensor, result: Tensor, data: Tensor, reduce: str, **options: Any) -> Any:
    return segment_reduce_backward(grad, torch.ones_like(grad), won.to(grad.dtype), reduce, **_segments(options))
