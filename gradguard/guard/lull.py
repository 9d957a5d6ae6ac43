"""Batches without any gradient, such as those of a sparse reward. A check that falls on one stays owed."""

from collections.abc import Mapping

import torch
from torch import Tensor

from gradguard import _torch
from gradguard.tensors import real_entries

NO_GRADIENT = (
    "no sampled parameter had a gradient, and finite differences agree that the loss is flat. "
    "Look for a weight, a mask or an advantage that is always zero."
)
ONLY_ROUNDING = (
    "no sampled parameter had a gradient beyond its own rounding: the loss is flat, or has all but vanished."
)
LONG = 96
"""After this many in a row the user is told. It is one of those that are measured."""


class Lull:
    """A zero may be wrong, so the first such batch is measured, and ever fewer of those that follow."""

    def __init__(self) -> None:
        self.length, self._next = 0, 1

    def lengthen(self) -> bool:
        """Says whether to measure this batch. The gaps fall into step with no period."""
        self.length += 1
        if self.length < self._next:
            return False
        self._next = 2 * self.length + self.length.bit_length()
        return True

    def end(self) -> None:
        self.length, self._next = 0, 1


def sizes_of(gradients: Mapping[str, Tensor | None], device: torch.device) -> Tensor:
    zero = torch.zeros((), dtype=torch.float32, device=device)
    # One at a time: together they would be a float32 copy of all 16-bit gradients.
    entries = (zero if g is None else real_entries(_torch.local_values(g)) for g in gradients.values())
    return torch.stack([torch.linalg.vector_norm(each).to(zero) for each in entries])


def nonzero_in(gradients: Mapping[str, Tensor | None], device: torch.device) -> list[str]:
    return [name for name, size in zip(gradients, sizes_of(gradients, device).tolist(), strict=True) if size != 0]
