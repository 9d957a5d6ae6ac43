"""Confirm a disagreement along fresh directions, and measure it in each tensor."""

from dataclasses import replace

from gradguard.errors import Inconclusive
from gradguard.probes.gaps import Gap, estimate_gap, exact_gaps
from gradguard.probes.gauges import Gauge, Points
from gradguard.probes.leaks import Balance
from gradguard.probes.ledger import Ledger
from gradguard.probes.profile import Profile
from gradguard.replay.replay import ReplayError
from gradguard.replay.sites import is_built_in
from gradguard.step.capture import Gradients
from gradguard.verdict.agreement import require_coverage
from gradguard.verdict.case import Case, Findings
from gradguard.verdict.standards import TOLERANCE, is_coarse
from gradguard.verdict.survey import Sweep, in_groups, survey, target_of


def measure_damage(case: Case, gauge: Gauge, profile: Profile, objection: Sweep, balance: Balance | None) -> Findings:
    """The survey objected. Measure each tensor along fresh directions, to confirm that and to say which are wrong."""
    truth = _repaired(case, gauge, balance) if balance else None
    if truth is None:
        gaps, cleared = _estimated(case, gauge, profile, objection, balance)
    else:
        found = exact_gaps(profile.gradients, truth, case.replay.peers)
        gaps, cleared = {name: replace(gap, error=objection.noise * gap.backprop) for name, gap in found.items()}, {}

    coarsest = max(gauge.epsilon, gauge.island_epsilon)
    floor = 1e-8 if gauge.exact else 3e-2 if is_coarse(coarsest) else 1e-4
    tolerance = target_of(gauge) / 3 if is_coarse(coarsest) else TOLERANCE
    differing = {
        name: gap
        for name, gap in gaps.items()
        if gap.size > max(3 * gap.error, floor * profile.typical(name), tolerance / 100 * gap.true)
    }
    beyond = any(gap.size > max(5 * gap.error, tolerance * max(gap.backprop, gap.true)) for gap in differing.values())
    broken = differing if beyond else {}

    resolution = dict(cleared)
    for name, gap in gaps.items():
        smallest = (
            max(tolerance, 5 * gap.error / gap.backprop, floor * profile.typical(name) / gap.backprop)
            if gap.backprop
            else 1.0
        )
        if name in broken or smallest <= target_of(gauge):
            resolution[name] = min(smallest, 1.0)
    distances = {name: gap.distance for name, gap in gaps.items() if name in resolution}
    worst = max(distances.values(), default=(0.0, 0.0))
    unexercised = [name for name in profile.gradients if name not in resolution and profile.is_quiet(name)]
    findings = Findings(gauge.plan, resolution, worst[0], worst[1], unexercised, gauge, broken=broken, balance=balance)
    findings.distances = {name: distance.distance for name, distance in distances.items()}
    findings.subject, findings.truth = profile.gradients, truth
    if not broken:
        require_coverage(findings, profile.gradients)
        if objection.misfit > target_of(gauge) * len(gaps) ** 0.5:
            raise Inconclusive("the gradient disagreed along some directions, and fresh ones did not confirm it.")
    return findings


def _repaired(case: Case, gauge: Gauge, balance: Balance) -> Gradients | None:
    """The true gradient of every tensor for the price of one, if autograd can do without the leaking code."""
    replay, ledger = case.replay, balance.ledger
    local = [site for leak in balance.leaks for site in ledger.sites(leak.account)]
    sites = frozenset(replay.peers.union(local))
    if not sites or not gauge.wide or any(map(is_built_in, sites)):
        return None
    plan = replace(ledger.plan, repaired=sites)
    try:
        if isinstance(gauge, Ledger):
            gauge = Ledger(replay, plan, case.excuses)
            gradients = gauge.gradients
        else:
            gradients = replay.run(replace(plan, backward=True)).gradients
        truth = {name: gradients[name] for name in case.names}
        return truth if survey(gauge, Profile(replay, truth), quick=gauge.exact).objection is None else None
    except ReplayError:
        return None


def _estimated(
    case: Case, gauge: Gauge, profile: Profile, objection: Sweep, balance: Balance | None
) -> tuple[dict[str, Gap], dict[str, float]]:
    """Gaps for the tensors under suspicion, and the resolution at which the others were cleared together."""
    suspects, cleared = list(profile.gradients), {}
    if balance is not None:
        local = {name for leak in balance.leaks for name in leak.parameters()}
        behind = set(case.replay.peers.union(local))
        rest = {name: gradient for name, gradient in profile.gradients.items() if name not in behind}
        if behind and rest and (result := survey(gauge, Profile(case.replay, rest), quick=False)).objection is None:
            suspects, cleared = [name for name in suspects if name in behind], result.resolution

    groups = in_groups(suspects)
    sharp = gauge.exact and objection.noise < TOLERANCE / 100
    points: Points = 2 if sharp else 4
    directions = max(2 if sharp else 4, min(12, 64 // max(len(groups), 1)))
    gaps = {}
    for group in groups:
        gap = estimate_gap(gauge, profile, group, directions, points, objection.setting)
        assumed = {name: profile.typical(name) if profile.is_quiet(name) else profile.norm[name] for name in group}
        error = max(gap.error, (objection.noise + 1e-6) * max(assumed.values()) if sharp else 0.0)
        for name in group:
            gaps[name] = replace(gap, error=error, spread=gap.spread if len(group) == 1 else gap.size)
    return gaps, cleared
