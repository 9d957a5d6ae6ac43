"""How the ranks' own gradients add up to the derivative of the sum of their losses.

Where collectives are differentiated exactly, they simply do. Tensor parallelism mostly hands each rank the whole
gradient of what all of them hold, and one loss. Then equal gradients count once, and the sum lacks a factor.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import isclose

from gradguard.step.peers import Peers

SAME_FIGURE = 1e-4
"""Ranks that repeat a computation may sum in another order."""


@dataclass(frozen=True)
class Convention:
    tolerance: float | None = None
    """Replicas' gradients that are this close are one. None where each is a part of the sum."""
    factor: float = 1.0
    """Common to all tensors."""
    corrections: Mapping[str, float] = field(default_factory=dict)
    """What the run's own reduction has shown a gradient to count for, beside that."""
    shards: frozenset[str] = frozenset()
    """These are never one, as where all ranks have drawn their shards from the same seed."""
    has_passed: bool = False
    pools: bool = False
    """Only the sum over replicas has to be right. Otherwise each rank's part is tested, which shows more."""
    alike: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """In the latest check, the ranks that shift each tensor as this one does."""
    copies: Mapping[str, float] = field(default_factory=dict)
    """What a gradient is divided by in the sum. It is known only of those that the latest check has exercised."""
    gains: Mapping[str, float] = field(default_factory=dict)
    """What a shift is multiplied by, so that the plain sum of the gradients predicts its effect."""

    @property
    def has_twins(self) -> bool:
        return self.tolerance is not None

    @property
    def is_plain_sum(self) -> bool:
        return not (self.has_twins or self.corrections) and self.factor == 1

    def share_of(self, figures: Mapping[int, float], peers: Peers) -> float:
        """This rank's part of what some nodes' figures come to. Nodes that do the same work have the same figure."""
        ranks: Sequence[Mapping[int, float]] = peers.gather(figures) if self.has_twins else [figures]
        return self.factor * sum(
            figure / max(1, sum(isclose(rank.get(node, 0.0), figure, rel_tol=SAME_FIGURE) for rank in ranks))
            for node, figure in figures.items()
        )
