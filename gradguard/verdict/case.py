"""What a check is given, what it remembers for the next one, and what it finds."""

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from gradguard.probes.gaps import Gap
from gradguard.probes.gauges import Gauge
from gradguard.probes.graph import Call
from gradguard.probes.leaks import Balance
from gradguard.probes.profile import Profile
from gradguard.replay.plan import Plan
from gradguard.replay.replay import Replay
from gradguard.report import Site
from gradguard.step.capture import Backprop, Gradients
from gradguard.verdict.allow import Allowances
from gradguard.verdict.memory import Memory
from gradguard.verdict.standards import is_coarse


@dataclass(frozen=True)
class Policy:
    allow: Allowances = field(default_factory=Allowances)
    cuts_fail: bool = False
    optimized: Collection[str] | None = None
    """The parameters for which getting no gradient at all is a fault. None means all."""
    exhaustive: bool = False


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
