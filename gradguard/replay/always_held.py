"""What is held besides branches: random draws, and the gradients that PyTorch defines in its own way."""

from typing import Any

import torch
from torch import Tensor

from gradguard import _torch
from gradguard.constants import HUGE
from gradguard.replay.branches import CONSTANT, Rule
from gradguard.replay.tape import Provided


def _embedding_rows(
    result: Tensor, weight: Tensor, ids: Tensor, padding: int = -1, by_frequency: bool = False, sparse: bool = False
) -> Tensor | None:
    return result.clone() if by_frequency else weight[padding].clone() if padding >= 0 else None


def _embedding(
    rows: Tensor, weight: Tensor, ids: Tensor, padding: int = -1, by_frequency: bool = False, sparse: bool = False
) -> Tensor:
    """PyTorch gives the padding row no gradient, and may divide each row's by its frequency: so must we."""
    found = weight[ids]
    if by_frequency:
        found = rows + (found - rows) / ids.flatten().bincount()[ids].unsqueeze(-1)
    return torch.where((ids == padding).unsqueeze(-1), rows, found)


def _threshold(dtype: torch.dtype) -> float:
    return -min(HUGE, torch.finfo(dtype).max / 2)


def _swallowed(result: Tensor, *args: Any, **kwargs: Any) -> Provided | None:
    if result.is_complex() or result.dim() < 2 or not result.numel():
        return None
    return Provided(result.nan_to_num(0, 0, 0).amin() < _threshold(result.dtype), result.dtype)


def _swallow(dtype: torch.dtype, a: Any, b: Any, alpha: float = 1) -> Tensor:
    total = torch.add(a, b, alpha=alpha)
    return torch.where(total < _threshold(dtype), total.to(dtype).to(total.dtype), total)


MASKING = Rule(_swallowed, _swallow, from_result=True)
"""A huge mask swallows what it is added to, and must do so in a wider dtype too."""
_DRAWN = (
    "rand randn randint rand_like randn_like randint_like randperm normal uniform exponential cauchy log_normal "
    "geometric random multinomial poisson binomial _sample_dirichlet"
)
ALWAYS_HELD: dict[str, Rule] = {
    **dict.fromkeys(_DRAWN.split(), CONSTANT),
    "bernoulli": Rule(
        lambda result, *args, **kwargs: result.to(torch.bool, copy=True),
        lambda mask, x, *args, **kwargs: mask.to(x.dtype, copy=True),
        from_result=True,
    ),
    "native_dropout": Rule(
        lambda result, x, p, train: result[1].clone() if train is not False and p < 1 else None,
        lambda mask, x, p, train: (x * mask / (1 - p), mask.clone()),
        from_result=True,
    ),
    "_standard_gamma": Rule(
        lambda result, shape, *rest, **kwargs: (result.clone(), shape.clone()),
        lambda then, shape, *rest, **kwargs: then[0] + _torch.gamma_slope(then[1], then[0]) * (shape - then[1]),
        from_result=True,
    ),
    "embedding": Rule(_embedding_rows, _embedding, from_result=True),
}
"""Reseeding would not do, since one seed gives other draws in another dtype."""
