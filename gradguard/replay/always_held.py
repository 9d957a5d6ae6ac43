"""What is held besides branches: random draws, and the gradients that PyTorch defines in its own way."""

from typing import Any

import torch
from torch import Tensor

from gradguard import _torch
from gradguard.constants import HUGE
from gradguard.replay.branches import CONSTANT, Rule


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


def _swallowed(result: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor] | None:
    if result.is_complex() or result.dim() < 2:
        return None
    where = result.isfinite() & (result < -min(HUGE, torch.finfo(result.dtype).max / 2))
    return (where, result[where]) if where.any() else None


MASKING = Rule(
    _swallowed,
    lambda then, a, b, alpha=1: (total := torch.add(a, b, alpha=alpha)).masked_scatter(
        then[0], then[1].to(total.dtype)
    ),
    from_result=True,
)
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
