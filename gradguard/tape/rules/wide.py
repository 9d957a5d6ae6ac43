"""Wide forms of operators whose own are missing, slow or lose digits. Each returns None to decline a call."""

from collections.abc import Callable, Sequence
from itertools import pairwise, product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

SMALL_IMAGE = 256
"""Output pixels. Below this the CPU's float64 convolution, one product per example, is bound by reading the weights."""


def _grouped_mm(a: Tensor, b: Tensor, offs: Tensor | None = None, bias: Any = None, out_dtype: Any = None) -> Any:
    """The product of a mixture of experts. ``offs`` ends each group along the dimension that is not batched."""
    if a.dtype != torch.float64 or bias is not None:
        return None
    if offs is None:
        return a @ b
    spans = [slice(*ends) for ends in pairwise([0, *offs.tolist()])]
    if a.dim() == b.dim():
        return torch.stack([a[:, span] @ b[span] for span in spans])
    result = a.new_zeros(a.shape[-2], b.shape[-1])
    for group, span in enumerate(spans):
        if a.dim() == 2:
            result[span] = a[span] @ b[group]
        else:
            result[:, span] = a[group] @ b[:, span]
    return result


def _convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    _: Any,
    groups: int,
) -> Any:
    plain = x.dim() == 4 and not transposed and len(stride) == len(padding) == 2 and tuple(dilation) == (1, 1)
    if not (plain and x.is_cpu and x.dtype == torch.float64):
        return None
    unusual = [tensor for tensor in (x, weight) if not tensor.is_contiguous()]
    if not all(tensor.is_contiguous(memory_format=torch.channels_last) for tensor in unusual):
        return None
    depthwise = 1 < groups == x.shape[1] == len(weight)
    if not depthwise and (groups > 1 or x.shape[2] * x.shape[3] > SMALL_IMAGE * stride[0] * stride[1]):
        return None
    padded = F.pad(x, (padding[1], padding[1], padding[0], padding[0]))
    windows = padded.unfold(2, weight.shape[2], stride[0]).unfold(3, weight.shape[3], stride[1])
    if depthwise:  # PyTorch's own takes the channels one at a time
        result = (
            x.new_zeros(windows.shape[:4]) if bias is None else bias[:, None, None].expand(windows.shape[:4]).clone()
        )
        for row, column in product(*map(range, weight.shape[2:])):
            result.addcmul_(windows[..., row, column], weight[:, :, row, column, None])
    else:
        result = F.linear(windows.permute(0, 2, 3, 1, 4, 5).flatten(3), weight.flatten(1), bias).permute(0, 3, 1, 2)
    return result.contiguous(memory_format=torch.channels_last if unusual else torch.contiguous_format)


def _lstm_layer(x: Tensor, weights: Sequence[Tensor], state: Sequence[Tensor], reverse: bool, biased: bool) -> Any:
    h, c, outputs = *state, []
    inputs = F.linear(x, weights[0], weights[2] + weights[3] if biased else None).unbind()
    for given in reversed(inputs) if reverse else inputs:
        enter, forget, cell, leave = (given + F.linear(h, weights[1])).chunk(4, -1)
        c = forget.sigmoid() * c + enter.sigmoid() * cell.tanh()
        outputs.append(h := leave.sigmoid() * c.tanh())
    return torch.stack(outputs[::-1] if reverse else outputs), h, c


def _onednn_lstm(*args: Any) -> Any:
    return *_lstm_layer(args[0], args[1:5], args[5:7], args[7], args[12]), None


def _onednn_lstm_backward(*args: Any) -> Any:
    with torch.enable_grad():
        leaves = [tensor.detach().requires_grad_() for tensor in args[:7]]
        outputs = _lstm_layer(leaves[0], leaves[1:5], leaves[5:7], args[13], args[17])
        pairs = [
            (out, given.view_as(out)) for out, given in zip(outputs, args[10:13], strict=True) if given is not None
        ]
        return torch.autograd.grad([out for out, _ in pairs], leaves, [g for _, g in pairs], materialize_grads=True)


def _softmax(x: Tensor, dim: int, half_to_float: bool) -> Any:
    return x.softmax(dim)


def _log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Any:
    """The kernel's own sum loses what a confident class leaves to the others. Over a vocabulary it also errs enough to
    let a common shift of the logits into the gradient."""
    if x.requires_grad or not (x.numel() and x.dim()):
        return x.log_softmax(dim)
    largest, place = x.max(dim, keepdim=True)
    result = torch.sub(x, largest, out=x.new_empty(x.shape))
    return result.sub_(result.exp().scatter_(dim, place, 0).sum(dim, keepdim=True).log1p_())


def _binary_cross_entropy_with_logits(
    x: Tensor, target: Tensor, weight: Tensor | None = None, pos_weight: Tensor | None = None, reduction: int = 1
) -> Any:
    """PyTorch's own takes the difference of two terms, which cancel for a confident negative."""
    positive = target if pos_weight is None else target * pos_weight
    losses = -positive * F.logsigmoid(x) - (1 - target) * F.logsigmoid(-x)
    losses = losses if weight is None else losses * weight
    return (lambda each: each, torch.mean, torch.sum)[reduction](losses)


WIDE_KERNELS: dict[str, Callable[..., Any]] = {
    "_grouped_mm": _grouped_mm,
    "convolution": _convolution,
    "mkldnn_rnn_layer": _onednn_lstm,
    "mkldnn_rnn_layer_backward": _onednn_lstm_backward,
    "_softmax": _softmax,
    "_log_softmax": _log_softmax,
    "binary_cross_entropy_with_logits": _binary_cross_entropy_with_logits,
}
SELECTIONS = frozenset({"embedding", "index", "index_select", "gather"})
"""These only pick entries of their first argument, so a large table need not be widened."""
