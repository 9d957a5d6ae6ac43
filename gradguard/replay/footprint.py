"""The memory that a float64 backward pass of the whole step would take, with all that a diagnosis keeps."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

BYTES_PER_ACTIVATION, BYTES_PER_WEIGHT = 16, 48
"""In float64: a value and its gradient; a stand-in and the five gradients that a diagnosis may hold at once."""
NEGLIGIBLE, SMALL = 256 << 20, 8 << 20
"""Bytes that no run minds, and that a reduced check aims at."""
LEAST_SHARE = 1 / 256
"""Of the batch. Under checkpointing a step holds about twice this share of what such a pass would."""


@dataclass(frozen=True)
class Footprint:
    activations: int
    weights: Mapping[str, float]
    """Both in entries."""

    @property
    def is_large(self) -> bool:
        return BYTES_PER_ACTIVATION * self.activations + BYTES_PER_WEIGHT * sum(self.weights.values()) > NEGLIGIBLE

    @property
    def share_of_batch(self) -> float:
        return min(max(SMALL / (BYTES_PER_ACTIVATION * self.activations + 1), LEAST_SHARE), 1.0)

    def has_room_for(self, names: Collection[str]) -> bool:
        room = max(SMALL, sum(self.weights.values()))  # a byte for each weight is an eighth of what AdamW's run holds
        return len(names) <= 1 or BYTES_PER_WEIGHT * sum(self.weights[name] for name in names) <= room
