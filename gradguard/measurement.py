"""What methods are asked and what they answer. Everything here is frozen, and holds no tensor and no replay."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from math import hypot, inf
from typing import NamedTuple

import torch

from gradguard.constants import COARSE_TARGET, COARSE_TOLERANCE, TARGET, TOLERANCE
from gradguard.errors import Trouble
from gradguard.report import Distance, Site
from gradguard.tensors import is_coarse


class Link(Enum):
    """A gradient is right if a chain holds: true derivative = reference backward = real gradient."""

    RULE = auto()
    """The true derivative against the reference backward."""
    RUN = auto()
    """The reference backward against the real gradient."""
    WHOLE = auto()
    """Both at once."""
    HOOK = auto()
    """The real gradient against what a hook on the parameter passes on."""
    CUT = auto()
    """The derivative with some cuts held against the one without."""
    ZERO = auto()
    """The real gradient against zero, with its own rounding as the error bar."""
    KERNEL = auto()
    """One kernel's backward against its own forward. Its gaps are those of its operands, and not of parameters."""
    FORM = auto()
    """What any backward must be: finite, of the right shape, and linear."""


@dataclass(frozen=True)
class Reference:
    """Which function of the parameters the loss is taken to be."""

    dtype: torch.dtype | None = None
    propagated: bool = False
    lean: bool = False
    """Its backward runs one block at a time, and keeps only a fold of each gradient."""
    spared: frozenset[int] = frozenset()
    """Kernel calls that have been measured alone, and whose backward is now taken at its word."""
    compiled: bool = False
    free_branches: bool = False
    free_in_kernels: bool = False
    native_kernels: bool = False
    held: frozenset[Site] = frozenset()
    balanced: bool = False
    """Each cut is settled by the balance of the operations, and allowed surrogates count as part of the loss."""
    spares_kernels: bool = False
    """16-bit kernels are taken on trust, so that their rounding hides nothing elsewhere."""
    nudged: bool = False
    """At weights a little off the real ones."""

    @property
    def backward(self) -> "Reference":
        """What is left of it in a backward pass. The links of one chain have this in common."""
        if self.lean:
            return Reference(self.dtype, lean=True)
        return replace(self, held=frozenset(), balanced=False, spares_kernels=False, nudged=False)

    @property
    def link(self) -> Link:
        """What its differences test. Compiled code has no reference backward, so there it is the real gradient."""
        return Link.WHOLE if self.compiled else Link.RULE

    @property
    def is_shortcut(self) -> bool:
        """It can only agree, and what it misses is tried again in full."""
        return self.propagated or self.lean

    @property
    def is_partial(self) -> bool:
        """Agreement under it does not vouch for the real gradient."""
        return self.spares_kernels or self.nudged


AS_IT_RAN = Reference()


@dataclass(frozen=True)
class Question:
    link: Link
    tensors: tuple[str, ...]
    reference: Reference = AS_IT_RAN
    setting: int = 0
    """Which of a method's step sizes or sample counts to use."""
    sites: tuple[Site, ...] = ()
    """The cuts or the hook that it is about."""
    kernels: tuple[int, ...] = ()
    """The kernel calls that it is about, by their turns."""
    null: frozenset[str] = field(default=frozenset(), compare=False)
    """Tensors whose gradient has been found to be only rounding."""


@dataclass(frozen=True)
class Gap:
    """Backprop ``g`` against the truth ``n``."""

    size: float
    """``‖g − n‖``"""
    backprop: float
    true: float
    along: float = 0.0
    """The multiple of ``g`` that comes closest to ``n``."""
    error: float = 0.0
    """The uncertainty of ``size`` from the measurement."""
    spread: float = 0.0
    """Its uncertainty from looking along only a few directions."""
    length_error: float = inf
    """The uncertainty of ``excess``, in which the errors of many entries cancel."""
    yardstick: float = 0.0
    """The size of gradient that the step suited, where that is more than this one's."""

    @property
    def unit(self) -> float:
        return max(self.yardstick, self.backprop, self.true)

    @property
    def distance(self) -> Distance:
        total = self.backprop + self.true
        return Distance(self.size / total, hypot(self.error, self.spread) / total) if total else Distance(0.0, 0.0)

    @property
    def excess(self) -> float:
        """How much longer or shorter ``g`` is than ``n``, along ``n``."""
        return abs(self.along * self.backprop * self.backprop / self.true - self.true) if self.true else self.size

    @property
    def across(self) -> float:
        """The share of ``n`` that is at right angles to ``g``."""
        return float(max(0.0, 1 - (self.along * self.backprop / self.true) ** 2) ** 0.5) if self.true else 0.0


ALL_WRONG = Gap(1.0, 0.0, 1.0)


class Probe(Enum):
    RANDOM = auto()
    """All the tensors at once, along one fresh direction. Measurements of one question are pooled."""
    ALONG = auto()
    """All at once, along their gradients. That shows errors in size, and pools likewise."""
    APART = auto()
    """Each tensor on its own, along several directions."""
    EXACT = auto()
    """Every entry."""


class Weight(Enum):
    """What a gap amounts to, given how complete its error bar is."""

    GLANCE = auto()
    """Nothing. The measurement can only agree."""
    DOUBT = auto()
    PROOF = auto()


class Standard(NamedTuple):
    tolerance: float
    target: float

    @classmethod
    def at(cls, epsilon: float) -> "Standard":
        return cls(COARSE_TOLERANCE, COARSE_TARGET) if is_coarse(epsilon) else FINE


FINE = Standard(TOLERANCE, TARGET)
TF32 = Standard(TOLERANCE, COARSE_TARGET)
"""Only factors are rounded, so any gap beyond the imitated rounding counts. Where that is large, it is no obstacle."""


@dataclass(frozen=True)
class Measurement:
    question: Question
    gaps: Mapping[str, Gap]
    probe: Probe
    weight: Weight
    standard: Standard = FINE


def malformed(names: Collection[str]) -> Measurement:
    """For gradients that no backward may give, such as ones that are not finite."""
    return Measurement(Question(Link.FORM, tuple(names)), dict.fromkeys(names, ALL_WRONG), Probe.EXACT, Weight.PROOF)


@dataclass(frozen=True)
class Obstacle:
    reason: str
    trouble: Trouble = Trouble.OTHER
    question: Question | None = None
    """None if it ends the whole check."""
    ways_out: bool = False
    """The remedy is to keep a side effect out of the replays."""


@dataclass(frozen=True)
class Sample:
    """The tensors of one check, and what is known of them before any measurement."""

    tensors: tuple[str, ...] = ()
    zero: frozenset[str] = frozenset()
    """Their gradient is zero or missing."""
    starving: frozenset[str] = frozenset()
    """They are being optimized, and have no gradient at all."""
    rivals: tuple[Reference, ...] = ()
    """References that must have had their say before a rule is accused. The true derivative is always one."""
    coarse: bool = False
    """The step rounds to 16 bits or TF32."""
    redraws: bool = False
    """Compiled code drew its own random numbers, so the chain is an eager step's and the real gradient needs more."""
