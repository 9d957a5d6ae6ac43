"""What a check found."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from math import nan
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gradguard.message import describe

Verdict = Literal["pass", "fail", "inconclusive"]
Kind = Literal["stale", "dropped", "altered", "unoptimized", "stalled", "diverged", "mixed", "misapplied"]
GRAVITY: dict[Verdict, int] = {"pass": 0, "inconclusive": 1, "fail": 2}


class Distance(NamedTuple):
    """``‖g − n‖ / (‖g‖ + ‖n‖)`` between backprop ``g`` and the true derivative ``n``, with its error bar."""

    distance: float
    error_bar: float


@dataclass(frozen=True)
class Site:
    """A place in the user's model."""

    module: str
    """A name from ``named_modules()``; ``""`` is the root."""
    operation: str
    location: str
    """``file:line``."""

    def __str__(self) -> str:
        return f"{self.module or 'the root module'}, in {self.operation} ({self.location})"


@dataclass(frozen=True)
class Cut(Site):
    """A place where the loss depends on parameters through a path that backprop does not follow."""

    parameters: tuple[str, ...] = ()
    share: float = nan
    """The size of what is removed, relative to the true gradient of ``parameters``. NaN for a surrogate."""
    makes_gradient: bool = field(default=False, compare=False)
    """Without the cut there would be little gradient or none, as in a ratio ``exp(p - p.detach())``."""


@dataclass(frozen=True)
class Problem:
    """Something that goes wrong between a backward pass and the weights, or between the samples of a batch."""

    kind: Kind
    parameters: tuple[str, ...]
    message: str

    def __str__(self) -> str:
        return f"{self.kind}: {self.message}"


class Jacobians(NamedTuple):
    """Both Jacobians of a small function, shaped (outputs, inputs)."""

    analytic: NDArray[np.float64]
    numerical: NDArray[np.float64]
    difference: NDArray[np.float64]


@dataclass(frozen=True)
class Workings:
    """What messages and plots are made from. Not public: it may change in any release."""

    allow: tuple[str, ...] = ()
    """For each culprit that could be meant, the source text of the ``allow=`` entry that declares it."""
    distances: Mapping[str, float] = field(default_factory=dict)
    imbalances: Mapping[str, float] = field(default_factory=dict)
    entries: tuple[tuple[float, float], ...] = ()
    """(backprop, finite difference) for some entries of the worst tensor."""
    excused: tuple[tuple[str, str, str], ...] = ()
    """For each solver or estimator: its line, what is said of it, and its ``allow=`` entry."""
    sampled: int = 0
    threshold: float = 1e-3
    """The distance beyond which the worst tensor counts as broken. It is higher where rounding is coarse."""
    consequence: str = ""
    """What a failure has meant for the weights."""
    headline: str = "backprop disagrees with finite differences"
    measured: bool = True
    """False where a gradient is not finite, and so has no distance."""
    locates: bool = True
    """False where there is no model in which to look for a culprit."""
    usage: str = "GradGuard(allow=[{}])"
    crossings: tuple[tuple[Site, frozenset[str]], ...] = ()
    """Where only the ranks' communication can be wrong: each place of it, with the tensors behind it."""
    trouble: Enum | None = None
    """The kind of obstacle that made the check inconclusive."""


@dataclass(frozen=True, repr=False)
class Report:
    """The result of one check. It is true only for ``pass``, so ``assert report`` works in a test."""

    verdict: Verdict
    step: int | None = None
    distance: float = nan
    error_bar: float = nan
    smallest_fault: float = nan
    """The smallest relative error in one checked tensor that this check could have seen."""
    reason: str = ""
    """What is wrong, or why there is no verdict and what would help."""
    checked: tuple[str, ...] = ()
    unexercised: tuple[str, ...] = ()
    """Sampled tensors whose gradient is zero on both sides."""
    unresolved: tuple[str, ...] = ()
    """Sampled tensors whose gradient is too close to rounding noise to be judged."""
    broken: Mapping[str, Distance] = field(default_factory=dict)
    culprits: tuple[Site, ...] = ()
    candidates: tuple[Site, ...] = ()
    """Places that may hold a fault, where the evidence singles out none."""
    cuts: tuple[Cut, ...] = ()
    notes: tuple[str, ...] = ()
    rank: int | None = None
    """With several processes, the first rank that gave this verdict, unless it is a pass."""
    evidence: str | None = None
    jacobians: Jacobians | None = field(default=None, compare=False)
    _workings: Workings = field(default_factory=Workings, compare=False)
    problems: tuple[Problem, ...] = ()

    @property
    def culprit(self) -> Site | None:
        return self.culprits[0] if self.culprits else None

    def _with_note(self, note: str) -> "Report":
        return replace(self, notes=(*self.notes, note))

    def __bool__(self) -> bool:
        if self.verdict != "pass" and "@pytest_ar" in sys._getframe(1).f_globals:
            print(self)  # pytest cuts the repr in a failed assertion to one line, and shows captured output whole
        return self.verdict == "pass"

    def __str__(self) -> str:
        return describe(self)

    def __repr__(self) -> str:
        return str(self)
