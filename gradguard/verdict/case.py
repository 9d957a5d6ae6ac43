"""What a check is given, what it remembers for the next one, and what it finds."""

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal
from weakref import WeakValueDictionary

from gradguard.probes.gaps import Gap
from gradguard.probes.gauges import Gauge
from gradguard.probes.graph import Call
from gradguard.probes.leaks import Balance
from gradguard.probes.profile import Profile
from gradguard.replay.plan import Plan
from gradguard.replay.replay import Replay
from gradguard.report import Cut, Site
from gradguard.step.capture import Backprop, Gradients
from gradguard.verdict.allow import Allowances

TOLERANCE = 2e-3
"""A gradient that is off by less than this share of its size is not called broken. As a distance it is half that."""
TARGET = 1e-2
"""A tensor counts as checked only if a fault of this size would have been seen."""
TARGET_16_BIT = 0.3
"""The same, for what only happens in a 16-bit format."""
REGROWTH = 30
"""Rounding noise varies by less than this factor from batch to batch."""


def is_coarse(epsilon: float) -> bool:
    return epsilon > 1e-5


@dataclass(frozen=True)
class Policy:
    allow: Allowances = field(default_factory=Allowances)
    cuts_fail: bool = False
    optimized: Collection[str] | None = None
    """The parameters for which getting no gradient at all is a fault. None means all."""
    exhaustive: bool = False


@dataclass
class Carrying:
    """Whether carried differences have been shown to be enough for this model."""

    vouched: set[str] = field(default_factory=set)
    """Tensors that have had a gradient in a passing check since the last failure."""
    _misses: int = 0
    _pause: int = 0

    def passed(self) -> None:
        self._misses = 0

    def missed(self, *, for_long: bool = False) -> None:
        """Each miss in a row doubles the pause, so a step that cannot be carried wastes few attempts."""
        self._misses += 6 if for_long else 1
        self._pause = 2**self._misses // 2

    def takes_a_pause(self) -> bool:
        self._pause -= 1
        return self._pause >= 0


@dataclass
class Memory:
    """What earlier checks learnt about this model. It saves work, and no failure rests on it."""

    cuts: dict[Site, tuple[Cut, Gap]] = field(default_factory=dict)
    """Cuts that change the gradient, and so are held from the start."""
    null: dict[str, float] = field(default_factory=dict)
    """Tensors whose gradient was largely rounding, with its loudness at the time. Screens skip the quiet ones."""
    rounding: dict[str, tuple[float, float]] = field(default_factory=dict)
    """How far rounding last moved each gradient, as a whole and in length, relative to its size."""
    has_surrogates: bool = False
    carrying: Carrying = field(default_factory=Carrying)
    needs_backward: bool = False
    """The step is coarse, so its first recording may as well include the backward pass."""
    must_copy: WeakValueDictionary[int, Any] = field(default_factory=WeakValueDictionary)
    """Large tensors and arrays that the step overwrites after reading them."""

    def still_null(self, profile: Profile) -> set[str]:
        quiet = [name for name in profile.gradients if name in self.null and profile.is_quiet(name)]
        return {name for name in quiet if profile.loudness(name) <= REGROWTH * self.null[name]}

    def learn(self, case: "Case", findings: "Findings") -> None:
        coarse, profile = case.is_coarse, case.profile
        self.needs_backward = coarse and not case.replay.keep_graph
        if findings.broken:
            self.carrying.vouched.clear()
            return
        self.carrying.vouched.update(name for name in case.names if profile.norm[name])
        rough = [] if coarse else [name for name, distance in findings.distances.items() if distance > TOLERANCE / 20]
        kept = self.still_null(profile)
        self.null = {name: loudness for name, loudness in self.null.items() if name not in findings.resolution}
        for name in {*findings.unexercised, *rough}:
            if profile.norm[name] and not (name in kept and name in self.null):
                self.null[name] = profile.loudness(name)


@dataclass
class Case:
    replay: Replay
    backprop: Backprop
    policy: Policy
    memory: Memory
    bit_exact: bool = True
    """Whether the replay gave the real loss to the last bit."""
    cut_sites: dict[Site, bool] = field(default_factory=dict)
    """Every cut that the step passes, on any rank, and whether it is silent: PyTorch's own, or allowed."""
    near_miss: frozenset[Site] | None = None
    """If the screen missed by no more than float32's rounding may explain, the cuts that it held."""

    @property
    def names(self) -> list[str]:
        return list(self.backprop.gradients)

    @cached_property
    def profile(self) -> Profile:
        return Profile(self.replay, self.backprop.gradients)

    @property
    def is_coarse(self) -> bool:
        """Whether any rank's step rounds to 16 bits or TF32."""
        return self.replay.peers.any(is_coarse(self.replay.recording.epsilon))

    @property
    def known_cuts(self) -> frozenset[Site]:
        return frozenset(site for site, silent in self.cut_sites.items() if silent or site in self.memory.cuts)

    @property
    def all_cuts(self) -> frozenset[Site]:
        return frozenset(self.cut_sites)

    def excuses(self, site: Site, call: Call | None = None) -> bool:
        function, applied_at = (call.function, call.applied_at) if call else (None, "")
        return self.policy.allow.cover(site, self.replay.locator.modules, function, applied_at)


@dataclass
class Findings:
    plan: Plan
    resolution: dict[str, float]
    """For each checked tensor, the smallest fault that would have been seen."""
    distance: float
    error_bar: float
    unexercised: list[str] = field(default_factory=list)
    gauge: Gauge | None = None
    distances: dict[str, float] = field(default_factory=dict)
    broken: dict[str, Gap] = field(default_factory=dict)
    fault: Literal["rule", "precision", "run"] = "rule"
    """Wrong in every dtype; only in the real step's dtypes; or only as the real step ran, compiled or checkpointed."""
    needed_cuts: frozenset[Site] = frozenset()
    """The gradient clearly disagreed until these were held too."""
    balance: Balance | None = None
    subject: Gradients = field(default_factory=dict)
    truth: Gradients | None = None
    notes: list[str] = field(default_factory=list)
