"""Measure what each cut takes from the gradient."""

from collections.abc import Collection
from dataclasses import replace

from gradguard.diagnosis.culprits import bisect_sites
from gradguard.probes.directions import Direction
from gradguard.probes.gaps import Gap, estimate_gap
from gradguard.probes.gauges import Gauge, LossGauge, Points, Reading
from gradguard.probes.profile import Profile
from gradguard.report import Cut, Site
from gradguard.verdict.case import Case, Findings
from gradguard.verdict.survey import MOST_GROUPS

NOTICEABLE = 1e-4
"""In units of one tensor's gradient."""
SMALL_MODEL = 200_000
"""Below this many entries, replays are cheap enough to measure a cut's share closely."""


class _Reconnected(Gauge):
    """The slope that the loss would have if backprop were right and the ``free`` cuts were not there."""

    def __init__(self, held: LossGauge, free: Collection[Site], profile: Profile, *, verified: bool) -> None:
        self.replay, self.plan, self.loss, self.island_epsilon = held.replay, held.plan, held.loss, held.island_epsilon
        self._held, self._free, self._profile, self._verified = held, free, profile, verified

    def read(self, direction: Direction, points: Points, stride: float = 1.0) -> Reading:
        free = self._held.read(direction, points, stride, self._free)
        if self._verified:
            return free
        held = self._held.read(direction, points, stride)
        return Reading(self.predict(direction, self._profile) + free.slope - held.slope, free.error + held.error)


class CutMeter:
    def __init__(self, case: Case, findings: Findings) -> None:
        self._case, self._findings = case, findings
        self._sites = [site for site, silent in case.cut_sites.items() if not silent and site in findings.plan.held]
        self._verified = isinstance(findings.gauge, LossGauge) and not findings.broken
        self._gauge = findings.gauge if isinstance(findings.gauge, LossGauge) else None
        self._profile: Profile | None = None

    def cuts(self) -> list[tuple[Cut, Gap]]:
        """The cuts that matter, measured when they are first met."""
        known = self._case.memory.cuts
        unknown = [site for site in self._sites if site not in known and self._reach([site])]
        if len(self._findings.needed_cuts) != 1 or list(self._findings.needed_cuts) != unknown:
            unknown = bisect_sites(unknown, lambda sites: self._matters(sites, self._reach(sites)))
        for site in unknown:
            known[site] = self._measure(site)
        return sorted((known[site] for site in self._sites if site in known), key=lambda pair: -pair[0].share)

    def starved(self) -> list[str]:
        """Parameters that are optimized and that the loss depends on, but that a cut leaves no gradient at all."""
        case, optimized = self._case, self._case.policy.optimized
        local = [name for name, gradient in case.backprop.gradients.items() if gradient is None]
        missing = set(local).intersection(*case.replay.peers.gather(local)) if self._sites else set()
        names = (
            [n for n in self._reach(self._sites) if n in missing and (optimized is None or n in optimized)]
            if missing
            else []
        )
        if not names or not self._matters(self._sites, names):
            return []
        return [name for name in names if len(names) > MOST_GROUPS or self._matters(self._sites, [name])]

    def _reach(self, sites: Collection[Site]) -> list[str]:
        replay = self._case.replay
        local = {
            name for site in sites if site in replay.recording.cuts for name in replay.recording.cuts[site].parameters()
        }
        names = set(replay.peers.union(local))
        return [name for name in replay.step.parameters if name in names]

    def _reconnected(self, sites: Collection[Site], *, verified: bool) -> tuple[_Reconnected, Profile]:
        case, findings = self._case, self._findings
        self._gauge = self._gauge or LossGauge(case.replay, replace(findings.plan, observer=None))
        self._profile = self._profile or Profile(case.replay, findings.subject or case.backprop.gradients)
        return _Reconnected(self._gauge, sites, self._profile, verified=verified), self._profile

    def _matters(self, sites: Collection[Site], names: list[str]) -> bool:
        gauge, profile = self._reconnected(sites, verified=False)  # so that the screen's own misfit cancels
        names = [name for name in names if name in profile.gradients]
        scaling = profile.scaling(names, gauge.change(profile, names), gauge.cap)
        for _ in range(2 if names else 0):
            direction = profile.direction(scaling)
            reading = gauge.read(direction, 1 if gauge.exact else 4)
            if (
                abs(reading.slope - gauge.predict(direction, profile))
                > NOTICEABLE * scaling.change + 10 * reading.error
            ):
                return True
        return False

    def _measure(self, site: Site) -> tuple[Cut, Gap]:
        names = self._reach([site])
        gauge, profile = self._reconnected([site], verified=self._verified)
        if "grad" in site.operation.replace("no_grad", "") and len(names) <= MOST_GROUPS:
            # A derivative need not depend on every parameter that the differentiated value does.
            names = [name for name in names if name not in profile.gradients or self._matters([site], [name])]
        sampled = [name for name in names if name in profile.gradients]
        small = sum(profile.count.values()) < SMALL_MODEL
        gap = (
            estimate_gap(gauge, profile, sampled, 16 if small else 3, 1 if gauge.exact else 4, (1, 1))
            if sampled
            else Gap(0, 0, 0, 0)
        )
        return Cut(
            site.module, site.operation, site.location, tuple(names), min(1.0, gap.size / gap.true) if gap.true else 0.0
        ), gap
