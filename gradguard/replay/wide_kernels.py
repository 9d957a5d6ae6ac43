"""Float64 versions of operators whose own are missing or needlessly slow. Each returns None to decline a call."""

from collections.abc import Callable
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


WIDE_KERNELS: dict[str, Callable[..., Any]] = {"_grouped_mm": _grouped_mm, "convolution": _convolution}

CHUNK = 1 << 22
"""Entries. A larger frozen weight is never promoted whole."""


def _lookup(
    wider: dict[torch.dtype, torch.dtype],
    table: Tensor,
    ids: Tensor,
    padding: int = -1,
    by_frequency: bool = False,
    *_: Any,
) -> Any:
    if table.dtype not in wider or table.numel() <= CHUNK or padding >= 0 or by_frequency:
        return None
    return table[ids].to(wider[table.dtype])


def _product(wider: dict[torch.dtype, torch.dtype], a: Tensor, b: Tensor) -> Any:
    if wider.get(b.dtype) != a.dtype or b.numel() <= CHUNK or not a.is_floating_point() or a.is_sparse or b.is_sparse:
        return None
    result, width = a.new_empty(len(a), b.shape[1]), max(1, CHUNK // len(b))
    for columns, part in zip(result.split(width, 1), b.split(width, 1), strict=True):
        columns.copy_(a @ part.to(a.dtype))
    return result


FRUGAL_KERNELS: dict[str, Callable[..., Any]] = {"embedding": _lookup, "mm": _product}
"""These get their operands before promotion."""
