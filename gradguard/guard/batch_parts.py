"""Cut a batch of any structure down to its first examples."""

import copy
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from gradguard.step.reach import tensors_within


def smaller(value: Any, size: int, keep: int) -> Any:
    """The first ``keep`` of the ``size`` examples in a batch."""
    if isinstance(value, Tensor):
        return value[:keep] if value.dim() and len(value) == size else value
    if isinstance(value, list | tuple):
        if len(value) == size and all(isinstance(item, str) for item in value):
            return value[:keep]
        items = [smaller(item, size, keep) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, Mapping):
        part: Any = copy.copy(value)
        for key, item in value.items():
            part[key] = smaller(item, size, keep)
        return part
    if hasattr(value, "__dataclass_fields__"):
        part = copy.copy(value)
        for name in value.__dataclass_fields__:
            object.__setattr__(part, name, smaller(getattr(value, name), size, keep))
        return part
    return value


def batch_size(batch: Any) -> int:
    tensors = tensors_within(batch)
    return next((len(tensor) for tensor in tensors if tensor.dim()), 0)
