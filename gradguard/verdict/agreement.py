"""Turn a survey without an objection into a pass, if it saw enough."""

from collections.abc import Collection

from gradguard.errors import Inconclusive, TooFaint, Unresolved
from gradguard.probes.gauges import Gauge
from gradguard.probes.profile import Profile
from gradguard.verdict.case import Findings
from gradguard.verdict.standards import MOST_UNRESOLVED
from gradguard.verdict.survey import Survey


def agreement(gauge: Gauge, profile: Profile, result: Survey, most_unresolved: float = MOST_UNRESOLVED) -> Findings:
    """The misfit sums the relative errors of all tensors, so half of it estimates the worst distance from above."""
    worst = result.worst or result.first
    misfit, noise = worst.misfit, worst.noise
    unexercised = [
        name for name in profile.gradients if name not in result.resolution and _is_null(gauge, profile, name)
    ]
    findings = Findings(gauge.plan, result.resolution, misfit / 2, max(misfit / 4, noise / 2), unexercised, gauge)
    findings.subject = profile.gradients
    require_coverage(findings, profile.gradients, TooFaint if result.first.agrees else Unresolved, most_unresolved)
    if not result.resolution and not result.first.agrees:
        raise Inconclusive("no sampled tensor has a gradient, and the loss is too noisy to confirm that none is due.")
    if result.only_aligned:
        findings.notes.append(
            "Rounding limited this check to errors in each gradient's size; "
            "errors in direction must be larger to be seen."
        )
    return findings


def _is_null(gauge: Gauge, profile: Profile, name: str) -> bool:
    """Whether a gradient is as good as zero: beside the others, or beside the last digits of a float64 loss."""
    return profile.is_quiet(name) or (gauge.wide and profile.norm[name] * profile.size[name] < 1e3 * gauge.digit)


def require_coverage(
    findings: Findings, names: Collection[str], error: type[Unresolved] = Unresolved, most: float = MOST_UNRESOLVED
) -> None:
    exercised = len(names) - len(findings.unexercised)
    if len(findings.resolution) < (1 - most) * exercised:
        hidden = exercised - len(findings.resolution)
        raise error(
            f"rounding or a kink in the loss would hide a fault in {hidden} of {exercised} tensors. "
            "Other batches may do better, and so may a few steps at a higher precision."
        )
