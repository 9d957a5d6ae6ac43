"""Attention spelt out a few queries at a time, in any dtype, as the function that a fused kernel computed."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradguard import _torch
from gradguard.constants import HUGE
from gradguard.replay.attention.launch import Launch, Mask

FEWEST_SCORES, MOST_SCORES = 1 << 18, 1 << 24
"""Entries of the score matrix that exist at one time. Between these, as many as the queries have."""


@dataclass(frozen=True)
class Attention:
    launch: Launch
    causal: bool
    scale: float
    rounded: Callable[[Tensor], Tensor]
    """Imitates the kernel's rounding where it has some: it keeps scores and sums in float32."""
    unwatched: Callable[[], AbstractContextManager[Any]]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, first_row: int = 0) -> Tensor:
        mask = self.launch.mask()
        pieces = [
            self.rounded(_dropped(self._weights(query, key, bias, rows), mask, rows)) @ value
            for rows in _pieces(query, key, first_row)
        ]
        return self.rounded(torch.cat(pieces, -2) if pieces[1:] else pieces[0])

    def differentiate(
        self, grad: Tensor, out: Tensor, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None
    ) -> list[Tensor | None]:
        mask, of_query, of_key, of_value = self.launch.mask(), [], torch.zeros_like(key), torch.zeros_like(value)
        of_bias = torch.zeros_like(bias) if bias is not None and bias.requires_grad else None
        for rows in _pieces(query, key):
            weights, arriving = self._weights(query, key, bias, rows), grad[..., rows, :]
            of_value += self.rounded(_dropped(weights, mask, rows)).mT @ arriving
            mean = (arriving * out[..., rows, :]).sum(-1, keepdim=True)
            of_scores = self.rounded(weights * (_dropped(arriving @ value.mT, mask, rows) - mean))
            of_query.append(of_scores @ key)
            of_key += of_scores.mT @ query[..., rows, :]
            if of_bias is not None:
                part = _rows_of(of_bias, rows)
                part += of_scores.sum_to_size(part.shape)
        found = [torch.cat(of_query, -2) * self.scale, of_key * self.scale, of_value, of_bias]
        return [None if gradient is None else self.rounded(gradient) for gradient in found]

    def _weights(self, query: Tensor, key: Tensor, bias: Tensor | None, rows: slice) -> Tensor:
        scores = (query[..., rows, :] * self.scale) @ key.mT
        if bias is not None:
            bias = _rows_of(bias, rows)
            if bias.dtype == torch.bool:
                scores = torch.where(bias, scores, -torch.inf)
            elif scores.dtype == torch.float64:  # in the kernel's float32, a huge mask swallows the score
                scores = torch.where(bias < -HUGE, bias, scores + bias)
            else:
                scores = scores + bias
        if self.causal:
            scores += scores.new_full(scores.shape[-2:], -torch.inf).triu_(rows.start + 1)
        return scores.softmax(-1) if bias is None else _torch.softmax_or_zeros(scores)


class Spelt(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, attention: Attention, query: Tensor, key: Tensor, value: Tensor, bias: Any) -> Tensor:
        query, key, value = map(attention.rounded, (query, key, value))
        out = attention.attend(query, key, value, bias)
        ctx.attention = attention
        ctx.save_for_backward(out, query, key, value, bias)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved, attention = ctx.saved_tensors, ctx.attention
        with attention.unwatched():
            return None, *attention.differentiate(attention.rounded(grad), *saved)


def _pieces(query: Tensor, key: Tensor, first_row: int = 0) -> Iterator[slice]:
    scores = min(max(FEWEST_SCORES, query.numel()), MOST_SCORES)
    step = max(1, scores // (query.shape[:-2].numel() * key.shape[-2]))
    return (slice(start, start + step) for start in range(first_row, query.shape[-2], step))


def _rows_of(bias: Tensor, rows: slice) -> Tensor:
    return bias[..., rows, :] if bias.dim() > 1 and bias.shape[-2] > 1 else bias


def _dropped(weights: Tensor, mask: Mask | None, rows: slice) -> Tensor:
    return weights if mask is None else weights * mask.factors(rows, weights)
