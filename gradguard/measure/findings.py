"""What one measurement says about one tensor."""

from math import inf, isfinite
from typing import NamedTuple

from gradguard.constants import AGREEMENT, DIRECTIONS, MARGIN, TOLERANCE
from gradguard.measurement import Gap, Link, Measurement, Probe, Standard
from gradguard.report import Site


class Finding(NamedTuple):
    link: Link
    probe: Probe
    is_confirmed: bool
    standard: Standard
    sites: tuple[Site, ...]
    gap: Gap
    agrees: bool = False
    differs: bool = False
    """Beyond the tolerance and the error bar. A gap may do neither, and one that is not a number never does."""
    only_rounding: bool = False
    """The true gradient is zero, and the real one is within its own rounding of that."""
    limit: float = inf
    """If it agrees, the smallest gap that would have been seen."""

    @property
    def is_fault(self) -> bool:
        return self.differs and self.is_confirmed

    @property
    def is_suspect(self) -> bool:
        return not self.agrees and isfinite(self.gap.size + self.gap.error)

    @property
    def smallest_fault(self) -> float:
        size = max(self.gap.backprop, self.gap.true)
        return self.limit / size if size else inf

    @property
    def is_sharp(self) -> bool:
        return self.smallest_fault <= self.standard.target

    @property
    def is_settled(self) -> bool:
        """It is sharp or, for a gradient of zero, has seen as much as its step could."""
        gap, target = self.gap, self.standard.target
        is_idle = gap.yardstick > 2 * max(gap.backprop, gap.true)
        seen = gap.size + MARGIN * gap.error if is_idle else self.limit
        return self.only_rounding or (self.agrees and seen <= target * gap.unit)


def findings_of(measurement: Measurement) -> dict[str, Finding]:
    return {name: finding_of(measurement, gap) for name, gap in measurement.gaps.items()}


def finding_of(measurement: Measurement, gap: Gap) -> Finding:
    link, probe, standard = measurement.link, measurement.probe, measurement.standard
    known = (link, probe, measurement.is_confirmed, standard, measurement.sites, gap)
    if not isfinite(gap.size + gap.error + gap.unit):
        return Finding(*known)
    if probe is Probe.EXACT and link is not Link.RULE and is_only_rounding(gap, standard):
        return Finding(*known, agrees=True, only_rounding=True, limit=MARGIN * MARGIN * gap.error)

    is_joint = probe in (Probe.RANDOM, Probe.ALONG)
    slack = (agreement(link, measurement.directions) if is_joint else standard.tolerance) * gap.unit
    margin = MARGIN ** (DIRECTIONS / measurement.directions) if is_joint else MARGIN
    too_long = gap.excess > max(slack, MARGIN * gap.length_error)
    agrees = gap.size <= max(slack, MARGIN * gap.error) and not too_long
    differs = gap.size > max(slack, margin * gap.error) or too_long
    if probe is Probe.RANDOM:
        limit = max(TOLERANCE * gap.unit, margin * gap.size, MARGIN * gap.error)
    elif probe is Probe.ALONG:
        # Faults of opposite signs may cancel along one direction, so several tensors take two.
        is_enough = measurement.directions >= min(2, len(measurement.gaps))
        limit = max(TOLERANCE * gap.unit, gap.size + 2 * gap.error) if is_enough else inf
    else:
        limit = max(slack, min(gap.size + MARGIN * gap.error, gap.excess + MARGIN * gap.length_error))
    return Finding(*known, agrees, differs, False, limit if agrees else inf)


def agreement(link: Link, directions: int) -> float:
    """The real gradient has rounding of its own. With more directions a wider slack hides a fault no more often."""
    return AGREEMENT * (max(1, directions - 1) if link is Link.WHOLE else 1)


def is_only_rounding(gap: Gap, standard: Standard) -> bool:
    """Around a true zero the measured rounding is only a rough guide, so it gets the margin twice."""
    return gap.true <= standard.tolerance * gap.error and gap.size <= MARGIN * MARGIN * gap.error


def is_settled(measurement: Measurement) -> bool:
    return all(finding.is_settled for finding in findings_of(measurement).values())


def differs(measurement: Measurement) -> bool:
    return any(finding.differs for finding in findings_of(measurement).values())
