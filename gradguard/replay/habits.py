"""What a kernel or a hook is seen to do in a recording that marks a solver or an estimator."""

from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field

from gradguard.constants import SEARCH


@dataclass
class Habits:
    calls: Counter[tuple[Hashable, Hashable]] = field(default_factory=Counter)
    """Of each function from each line, by the route that led there."""
    tests: int = 0
    """Single floats that were compared or read, as a test of convergence does."""
    slices: defaultdict[int, set[int]] = field(default_factory=lambda: defaultdict(set))
    """For each storage, where the views of it begin."""
    draws_forward: bool = False
    """Or is handed noise."""
    draws_backward: bool = False
    reduces: bool = False
    """Some output with a gradient is far smaller than the operands."""

    @property
    def iterates(self) -> bool:
        """A loop takes one route again and again, unlike a long formula that uses a helper in many places.

        One over chunks or time steps is no iteration: it takes a new slice of its input each time.
        """
        repeats = Counter[Hashable]()
        for (call, _), count in self.calls.items():
            repeats[call] += count if count > 1 else 0
        walks = any(2 * len(offsets) >= SEARCH for offsets in self.slices.values())
        return max(repeats.values(), default=0) >= SEARCH and (2 * self.tests >= SEARCH or not walks)

    @property
    def draws(self) -> bool:
        return self.draws_forward or self.draws_backward


@dataclass
class Prelude:
    """What the step has done outside the graph since its last kernel, which may be handed a solver's result."""

    habits: Habits = field(default_factory=Habits)
    has_iterated: bool = False

    def rejoins_the_graph(self) -> None:
        if self.habits.calls:
            self.has_iterated, self.habits = self.has_iterated or self.habits.iterates, Habits()
