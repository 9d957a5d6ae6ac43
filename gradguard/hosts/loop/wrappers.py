"""See through what DDP, ``torch.compile``, Fabric, Accelerate and DeepSpeed put around a model and its optimizers."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from gradguard import _torch
from gradguard.guard.patches import Patches
from gradguard.hosts.loop.deepspeed import bypass, is_deepspeeds
from gradguard.tensors import map_tensors

_HOLD_A_MODULE = frozenset({"DistributedDataParallel", "DataParallel", "_FabricModule", "DeepSpeedEngine"})
_FABRICS_HOOK = "_register_backward_hook"


def layers_of(model: nn.Module) -> list[nn.Module]:
    """From the outermost wrapper to the user's own model."""
    inner: Any = _torch.compiled_from(model)
    if inner is None and not _HOLD_A_MODULE.isdisjoint(kind.__name__ for kind in type(model).__mro__):
        inner = model.module
    return [model] if inner is None else [model, *layers_of(inner)]


def innermost(optimizer: Any) -> Any:
    """The one whose ``step`` moves the weights. A wrapper skips it while gradients accumulate."""
    held = (each for each in vars(optimizer).values() if isinstance(each, torch.optim.Optimizer) or is_deepspeeds(each))
    inner = next((each for each in held if getattr(each, "param_groups", None) is optimizer.param_groups), None)
    return optimizer if inner is None else innermost(inner)


@contextmanager
def bypassing(layers: list[nn.Module]) -> Iterator[None]:
    """DDP's forward would arm its reducer, and Fabric's hook would refuse a backward pass that is not Fabric's."""

    def forward(original: Any, ddp: Any, /, *args: Any, **kwargs: Any) -> Any:
        if ddp.device_ids:
            args, kwargs = map_tensors(lambda t: t.to(torch.device(ddp.device_type, ddp.device_ids[0])), (args, kwargs))
        return ddp.module(*args, **kwargs)

    patches = Patches()
    try:
        patches.wrap_in_this_thread(DistributedDataParallel, "forward", forward)
        bypass(patches)
        for kind in (type(layer) for layer in layers if hasattr(type(layer), _FABRICS_HOOK)):
            patches.wrap_in_this_thread(kind, _FABRICS_HOOK, lambda original, module, tensor: tensor)
        yield
    finally:
        patches.remove()
