"""What one question's measurements say about one tensor."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from math import inf, isfinite

from gradguard.constants import AGREEMENT, DIRECTIONS, MARGIN, TOLERANCE
from gradguard.measurement import Gap, Link, Measurement, Probe, Question, Reference, Standard, Weight
from gradguard.tensors import rms


@dataclass(frozen=True)
class Finding:
    question: Question
    probe: Probe
    weight: Weight
    standard: Standard
    gap: Gap
    agrees: bool = False
    differs: bool = False
    """Beyond the tolerance and the error bar. A gap may do neither, and one that is not a number never does."""
    null: bool = False
    """There is only rounding around a true zero."""
    limit: float = inf
    """If it agrees, the smallest gap that would have been seen."""
    promising: bool = False
    """More directions may settle it."""

    @property
    def link(self) -> Link:
        return self.question.link

    @property
    def reference(self) -> Reference:
        return self.question.reference

    @property
    def smallest_fault(self) -> float:
        size = max(self.gap.backprop, self.gap.true)
        return self.limit / size if size else inf

    @property
    def is_sharp(self) -> bool:
        return self.smallest_fault <= self.standard.target

    @property
    def is_sharp_at_zero(self) -> bool:
        """Whether it saw as much as its step could, which is all that can be asked for a gradient of zero."""
        return self.null or self.limit <= self.standard.target * self.gap.unit

    @property
    def is_flat(self) -> bool:
        """Whether the loss ignores the tensor."""
        return self.gap.true <= max(MARGIN * self.gap.error, TOLERANCE * self.gap.backprop)


def findings_in(measurements: Iterable[Measurement]) -> dict[str, list[Finding]]:
    """For each tensor, oldest first."""
    pools: dict[object, list[Measurement]] = defaultdict(list)
    for index, measurement in enumerate(measurements):
        pooled = measurement.probe in (Probe.RANDOM, Probe.ALONG)
        pools[(measurement.question, measurement.probe, measurement.weight) if pooled else index].append(measurement)
    findings: dict[str, list[Finding]] = defaultdict(list)
    for pool in pools.values():
        for name, gap in pool[0].gaps.items():
            if pool[1:]:
                gaps = [measurement.gaps[name] for measurement in pool]
                gap = replace(gap, size=rms(g.size for g in gaps), error=rms(g.error for g in gaps))
            findings[name].append(_read(pool[0], gap, len(pool)))
    return findings


def _read(measurement: Measurement, gap: Gap, count: int) -> Finding:
    link, probe, standard = measurement.question.link, measurement.probe, measurement.standard
    known = (measurement.question, probe, measurement.weight, standard, gap)
    if not isfinite(gap.size + gap.error + gap.unit):
        return Finding(*known)
    if probe is Probe.EXACT and link is not Link.RULE and _is_null(gap, standard):
        return Finding(*known, agrees=True, null=True, limit=MARGIN * MARGIN * gap.error)

    joint = probe in (Probe.RANDOM, Probe.ALONG)
    slack = (AGREEMENT if joint else standard.tolerance) * gap.unit
    margin = MARGIN ** (DIRECTIONS / count) if joint else MARGIN
    too_long = gap.excess > max(slack, MARGIN * gap.length_error)
    agrees = gap.size <= max(slack, MARGIN * gap.error) and not too_long
    differs = gap.size > max(slack, margin * gap.error) or too_long
    if probe is Probe.RANDOM:
        limit, at_best = max(TOLERANCE * gap.unit, margin * gap.size), MARGIN * gap.size * (count / DIRECTIONS) ** 0.5
        promising = not differs and at_best <= standard.target * gap.unit
    elif probe is Probe.ALONG:
        # Faults of opposite signs may cancel along one direction, so several tensors take two.
        enough = count >= min(2, len(measurement.gaps))
        limit = max(TOLERANCE * gap.unit, gap.size + 2 * gap.error) if enough else inf
        promising = not (differs or enough)
    else:
        whole, length = gap.size + MARGIN * gap.error, gap.excess + MARGIN * gap.length_error
        limit, promising = max(slack, min(whole, length)), False
    unclear = joint and not (agrees or differs)
    return Finding(*known, agrees, differs, False, limit if agrees else inf, promising or unclear)


def _is_null(gap: Gap, standard: Standard) -> bool:
    """Around a true zero the measured rounding is only a rough guide, so it gets the margin twice."""
    return gap.true <= standard.tolerance * gap.error and gap.size <= MARGIN * MARGIN * gap.error
