"""FSDP2's sharded weights, gathered one at a time."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class GatherShards(torch.autograd.Function):
    """Assemble one sharded weight for the operation that is about to use it."""

    @staticmethod
    def forward(ctx: Any, shard: Tensor, rows: int) -> Tensor:
        ranks = dist.get_world_size()
        ctx.held, ctx.chunk = len(shard), -(-rows // ranks)
        padded = shard.new_zeros(ctx.chunk, *shard.shape[1:])
        padded[: len(shard)] = shard
        parts = [torch.empty_like(padded) for _ in range(ranks)]
        dist.all_gather(parts, padded)
        return torch.cat(parts)[:rows].clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        total = grad.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        first = dist.get_rank() * ctx.chunk
        return total[first : first + ctx.held].clone(), None
