"""Measurements of the last link of the chain, from a backward pass to the weights. None holds a tensor."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from math import isfinite
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gradguard.report import Site

Entries = NDArray[np.float64]


@dataclass(frozen=True)
class Sketch:
    """A gradient in a few hundred numbers."""

    entries: Entries
    """A fixed sample."""
    projections: Entries
    """Sums of all entries with fixed random signs, which keep lengths. Empty if the sample is the whole."""
    norm: float
    tiny: float = 0.0
    """Below this an entry has lost digits."""

    @classmethod
    def of(cls, entries: Entries, projections: Entries) -> "Sketch":
        return cls(entries, projections, float(np.linalg.norm(projections if len(projections) else entries)))

    @property
    def linear(self) -> Entries:
        return self.projections if len(self.projections) else self.entries

    @property
    def is_finite(self) -> bool:
        return isfinite(self.norm)

    def plus(self, other: "Sketch | None", times: float = 1.0) -> "Sketch":
        if other is None:
            return self
        return Sketch.of(self.entries + times * other.entries, self.projections + times * other.projections)

    def equals(self, other: "Sketch | None") -> bool:
        return other is not None and self.norm == other.norm and self.linear.tobytes() == other.linear.tobytes()


Sketches = Mapping[str, Sketch]
"""A tensor without a gradient is absent."""


@dataclass(frozen=True)
class Observation:
    pass


@dataclass(frozen=True)
class Discarded(Observation):
    """Backward passes that were cleared from every parameter that they reached, before any weight had moved."""

    parameters: tuple[str, ...] = ()
    passes: int = 0
    line: str = ""


@dataclass(frozen=True)
class Handover(Observation):
    """What one optimizer was given, beside what the backward passes had left for it."""

    accumulated: Sketches
    given: Sketches
    otherwise: Sequence[Sketches] = ()
    """What it may rightly be given instead: the sum of all passes, cleared or not."""
    scale: float = 1.0
    """Of a loss scaler."""
    divisor: float = 1.0
    """What the scaler has divided by since the backward pass."""
    scaled: Sketches | None = None
    """Just before the scaler divides, if it does."""
    leftovers: Mapping[str, tuple[Sketch, Sketch]] = field(default_factory=dict)
    """What lay in ``.grad`` before the first pass, and what the update before had applied."""
    foreign: Sequence[str] = ()
    """These hold a share of a pass that another optimizer had finished with, below a pass of their own. Or they hold
    passes that went through them to another optimizer's tensors, in turn with passes of their own."""
    discarded: Discarded = Discarded()
    discards_again: bool = True
    """False if the update that was followed before this one had lost no pass."""
    earlier: "Handover | None" = None
    line: str = ""


@dataclass(frozen=True)
class Course:
    """One tensor's weights at two times, in the sampled entries that have a gradient."""

    before: Entries
    stepped: Entries
    """As the last step left them, before any clamp that follows it."""
    after: Entries
    gradient: Entries
    """What that step was given."""
    rates: tuple[float, float, float]
    """At the start, halfway, and in that step."""
    highest_rate: float
    epsilon: float
    has_remainder: bool = False
    """The optimizer keeps what rounding loses."""


@dataclass(frozen=True)
class Movement(Observation):
    """Of those tensors of one optimizer that have hardly moved."""

    courses: Mapping[str, Course]
    updates: int
    still_for: int
    """Updates since any tensor of this optimizer was seen to move."""
    run_length: int
    anything_moves: bool
    """Of any optimizer."""


@dataclass(frozen=True)
class Frozen(Observation):
    """All that an optimizer holds, which still steps."""

    parameters: tuple[str, ...]
    updates: int


@dataclass(frozen=True)
class Repeat(Observation):
    """One step on the sampled entries of some tensors, end to end, beside what the optimizer's rule makes of them."""

    sizes: Mapping[str, int]
    before: Entries
    after: Entries
    expected: Sequence[Entries]
    """In the weights' dtype and, unless that gives ``after`` bit for bit, in float64."""
    epsilon: float
    tiny: float
    optimizer: str
    line: str


@dataclass(frozen=True)
class Division(Observation):
    """One batch's share of an accumulation window's loss, and the same if the window were twice as large."""

    share: float
    share_of_double: float
    batches: int
    is_sum: bool
    """A sum over samples needs no division."""


@dataclass(frozen=True)
class Skips(Observation):
    """Updates in a row whose gradient was not finite."""

    parameters: tuple[str, ...]
    count: int
    scale: float
    is_whole_run: bool = False


@dataclass(frozen=True)
class Idle(Observation):
    """Parameters that got a gradient and stayed where they were, with no update of theirs in between."""

    parameters: tuple[str, ...]
    are_held: bool = False
    orphans: int = 0
    """Tensors of the optimizers that belong to no module, and get no gradient."""


@dataclass(frozen=True)
class Drift:
    """Of one rank's copy of a tensor, since the replicas were last compared."""

    apart: float
    """How much further it lies from their mean."""
    moved: float
    shares_gradient: bool

    @property
    def share(self) -> float:
        return self.apart / max(self.moved, self.apart)


@dataclass(frozen=True)
class Replicas(Observation):
    tensors: Mapping[str, Drift]


@dataclass(frozen=True)
class Delivery:
    """One rank's side of an update, which says nothing until it is set beside the others'."""

    own: Mapping[str, Entries]
    """A sample of what its own backward passes have made."""
    given: Sketches
    placed: Collection[str]
    """Those whose layout is declared."""
    partial: Collection[str]
    """Those whose gradient is declared to be a part of a sum."""
    epsilon: float
    line: str
    handover: Handover | None = None


class Factor(NamedTuple):
    value: float
    error: float
    """As a share of it."""


@dataclass(frozen=True)
class Reduction(Observation):
    """On each rank, what an optimizer is given as a multiple of what all replicas' backward passes have made."""

    factors: Sequence[Mapping[str, Factor]]
    unit: float | None = None
    """The factor that makes it the gradient of the mean of the ranks' losses, if those make one objective."""
    line: str = ""


@dataclass(frozen=True)
class Influence(Observation):
    """By what share each module's output for some samples changes when the others are replaced, in running order."""

    changes: Sequence[tuple[Site, float]]
    parameters: Mapping[str, tuple[str, ...]]
    epsilon: float
