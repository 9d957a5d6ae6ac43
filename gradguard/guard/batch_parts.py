"""Cut a batch of any structure down to its first examples, and long sequences to their beginnings."""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from gradguard.step.reach import tensors_within

SHORTEST = 16
"""No sequence is cut to fewer positions."""


class Extent(NamedTuple):
    examples: int
    positions: int = 0
    """Zero unless the examples are sequences."""

    @classmethod
    def of(cls, batch: Any) -> "Extent":
        first = next((tensor for tensor in tensors_within(batch) if tensor.dim()), None)
        if first is None:
            return cls(0)
        is_sequence = first.dim() == (3 if first.is_floating_point() else 2)
        return cls(len(first), first.shape[1] if is_sequence else 0)

    def times(self, share: float) -> "Extent":
        """Examples go first."""
        examples = min(self.examples, max(1, int(share * self.examples)))
        rest = min(1.0, share * self.examples / max(examples, 1))
        return Extent(examples, max(min(self.positions, SHORTEST), int(rest * self.positions)))

    def describe(self, part: "Extent") -> str:
        positions = f", cut to {part.positions} of {self.positions} positions," * (part.positions < self.positions)
        return f"{part.examples} of its {self.examples} examples{positions}"


def smaller(value: Any, whole: Extent, part: Extent) -> Any:
    if isinstance(value, Tensor):
        if not value.dim() or len(value) not in (1, whole.examples):
            return value
        if part.positions == whole.positions:
            return value[: part.examples]
        later = (slice(part.positions if size == whole.positions else None) for size in value.shape[1:])
        front = value[(slice(part.examples), *later)]
        return front.contiguous() if value.is_contiguous() else front
    if isinstance(value, list | tuple):
        if len(value) == whole.examples and all(isinstance(item, str) for item in value):
            return value[: part.examples]
        items = [smaller(item, whole, part) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, Mapping):
        cut: Any = copy.copy(value)
        for key, item in value.items():
            cut[key] = smaller(item, whole, part)
        return cut
    if hasattr(value, "__dataclass_fields__"):
        cut = copy.copy(value)
        for name in value.__dataclass_fields__:
            object.__setattr__(cut, name, smaller(getattr(value, name), whole, part))
        return cut
    return value
