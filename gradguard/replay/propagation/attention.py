"""PyTorch's fused float32 attention kernels, spelt out a few queries at a time."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

MOST_SCORES = 1 << 22
"""Entries of the attention matrix that exist at one time."""

Pieces = Iterator[tuple[slice, Tensor]]


def _attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, scale: float | None
) -> Pieces:
    """Without dropout, whose mask a fused kernel keeps to itself."""
    if key.shape[-3] != query.shape[-3]:
        key, value = (t.repeat_interleave(query.shape[-3] // t.shape[-3], -3) for t in (key, value))
    queries, keys = query.shape[-2], key.shape[-2]
    step = max(1, MOST_SCORES // (query.shape[:-2].numel() * keys))
    for start in range(0, queries, step):
        rows = slice(start, start + step)
        scores = (query[..., rows, :] * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.mT
        if mask is not None:
            scores += mask.expand(*mask.shape[:-2], queries, keys)[..., rows, :]
        if causal:
            scores += scores.new_full(scores.shape[-2:], -torch.inf).triu_(start + 1)
        yield rows, scores.softmax(-1) @ value


def _on_cpu(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> Pieces:
    return _attend(query, key, value, attn_mask, is_causal, scale)


def _efficient(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | None,
    compute_log_sumexp: bool,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> Pieces:
    return _attend(query, key, value, attn_bias, is_causal, scale)


FUSED_ATTENTION: dict[str, Callable[..., Pieces]] = {
    "_scaled_dot_product_flash_attention_for_cpu": _on_cpu,
    "_scaled_dot_product_efficient_attention": _efficient,
}
