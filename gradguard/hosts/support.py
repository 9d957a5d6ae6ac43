"""The models that gradguard leaves alone in any host, because it has not been shown to be harmless with them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from gradguard import _torch

ELSEWHERE = "Run a few steps on one device, or with DDP or FSDP2, to check this model."
_UNTRIED = ("DeepSpeedEngine", "FullyShardedDataParallel", "DataParallel")


def unsupported_model(modules: Sequence[nn.Module], device: torch.device, ranks: int) -> str | None:
    """``modules`` are the wrappers around the model, and then the model."""
    for kind in (base.__name__ for module in modules for base in type(module).__mro__ if base.__name__ in _UNTRIED):
        return f"{kind} is not supported yet. {ELSEWHERE}"
    if any(isinstance(m, nn.parallel.DistributedDataParallel) and m.process_group.size() != ranks for m in modules):
        return f"DDP over only some of the ranks is not supported yet. {ELSEWHERE}"
    if device.type == "xla":
        return "XLA is not supported. Run a few steps on a CPU or a GPU to check this model."
    sharded = filter(_torch.is_sharded, modules[-1].parameters())
    if not all(_is_row_sharded(parameter, ranks) for parameter in sharded):
        return (
            "tensor parallelism and hybrid sharding are not supported yet. "
            "Run a few steps with fully_shard alone to check this model."
        )
    return None


def _is_row_sharded(parameter: Any, ranks: int) -> bool:
    placements = parameter.placements
    return len(placements) == 1 and placements[0].is_shard(0) and parameter.device_mesh.size() == ranks
