"""Operators that saturate, as those of a confident model's loss do. What changes is then a last digit of 1 + ε."""

from typing import Any

import torch
from torch import Tensor

from gradguard.tape.tape import Call
from gradguard.tensors import widest_dtype

SOFTMAXES = frozenset({"softmax", "_softmax", "_log_softmax", "_safe_softmax"})
SATURATING = SOFTMAXES | {"logsumexp", "logaddexp", "sigmoid", "tanh", "erf", "erfc", "exp"}
"""They are smooth on a scale of one, whatever the size of their arguments, and so can take a long step."""
LOG_SOFTMAX_BACKWARD = "_log_softmax_backward_data"
"""It forms p from log p, and subtracts it from 1. For a confident class, float32 leaves few digits of that."""
SMALLEST_PIECE, MOST_PIECES = 1 << 17, 16


def needs_float64(call: Call, args: tuple[Any, ...]) -> bool:
    is_plain = call.traits.name == LOG_SOFTMAX_BACKWARD and not call.written and args[0].dim() > 0
    return bool(is_plain and args[0].dtype == torch.float32 and widest_dtype(args[0].device) == torch.float64)


def through_float64(call: Call, gradient: Tensor, log_p: Tensor, dim: int) -> Tensor:
    """PyTorch's own kernel, on a few rows at a time."""
    result, others = gradient.new_empty(gradient.shape), set(range(gradient.dim())) - {dim % gradient.dim()}
    pieces = min(MOST_PIECES, 1 + gradient.numel() // SMALLEST_PIECE) if others else 1
    across = max(others, key=gradient.size, default=0)
    for piece, *parts in zip(*(each.chunk(pieces, across) for each in (result, gradient, log_p)), strict=True):
        piece.copy_(call.op(*(part.double() for part in parts), dim, torch.float64))
    return result
