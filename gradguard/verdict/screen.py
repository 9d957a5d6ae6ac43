"""The fast path: compare the real gradient directly with float64 differences along a direction or two."""

from collections.abc import Collection
from dataclasses import replace

import torch

from gradguard.errors import Inconclusive, TooFaint, Unresolved
from gradguard.probes.gauges import Gauge, LossGauge
from gradguard.probes.profile import Profile
from gradguard.replay.plan import Plan
from gradguard.replay.replay import ReplayError
from gradguard.report import Site
from gradguard.tensors import widest_dtype
from gradguard.verdict.case import TARGET, Case, Findings
from gradguard.verdict.survey import NEAR_MISS, Survey, survey

MOST_UNRESOLVED = 0.2
"""If rounding hides more than this share of the exercised tensors, the check has no verdict."""
MOST_UNRESOLVED_IF_RULE_IS_CHECKED = 0.5
"""The same for a 16-bit or compiled gradient, whose backward rule has been checked on its own."""


def screen(case: Case) -> Findings | None:
    """A pass, or None if the question needs an audit."""
    replay = case.replay
    wide = widest_dtype(replay.step.device) == torch.float64
    if not wide or case.memory.has_surrogates or case.is_coarse:
        return None
    profile = case.profile
    needed, draws = frozenset[Site](), replay.seeds.getstate()
    try:
        for held in dict.fromkeys((case.known_cuts, case.all_cuts)):
            replay.seeds.setstate(draws)  # along the same directions, only the cuts can make the difference
            gauge = LossGauge(replay, Plan(torch.float64, grad=False, resident=False, held=held))
            result = survey(gauge, profile, quick=True, null=case.memory.still_null(profile))
            if result.objection is None:
                return replace(agreement(gauge, profile, result), needed_cuts=needed)
            if case.near_miss is None and result.objection is result.first and result.first.misfit <= NEAR_MISS:
                case.near_miss = held
            if gauge.exact and result.objection is result.first and TARGET < result.first.misfit < 1e30:
                needed = case.all_cuts - held
    except ReplayError as error:
        if replay.peers.any(error.out_of_memory):
            raise
    except Inconclusive:
        pass
    return None


def agreement(gauge: Gauge, profile: Profile, result: Survey, most_unresolved: float = MOST_UNRESOLVED) -> Findings:
    """The misfit sums the relative errors of all tensors, so half of it estimates the worst distance from above."""
    worst = result.worst or result.first
    misfit, noise = worst.misfit, worst.noise
    unexercised = [
        name for name in profile.gradients if name not in result.resolution and is_null(gauge, profile, name)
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


def is_null(gauge: Gauge, profile: Profile, name: str) -> bool:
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
