"""The models that gradguard leaves alone in any host, because it has not been shown to be harmless with them."""

from collections.abc import Sequence

import torch
from torch import nn

ELSEWHERE = "Run a few steps on one device, or with DDP, FSDP2 or ZeRO, to check this model."
_UNTRIED = ("PipelineEngine", "FullyShardedDataParallel", "DataParallel")


def unsupported_model(modules: Sequence[nn.Module], device: torch.device) -> str | None:
    """``modules`` are the wrappers around the model, and then the model."""
    for kind in (base.__name__ for module in modules for base in type(module).__mro__ if base.__name__ in _UNTRIED):
        return f"{kind} is not supported yet. {ELSEWHERE}"
    if device.type == "xla":
        return "XLA is not supported. Run a few steps on a CPU or a GPU to check this model."
    return None
