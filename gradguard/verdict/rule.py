"""Is the backward rule right? Compare a backward pass in the reference dtype with differences in the same dtype."""

from dataclasses import replace

from gradguard.errors import WAYS_OUT, Inconclusive, TooFaint
from gradguard.probes.gaps import Gap, estimate_gap, exact_gaps
from gradguard.probes.gauges import Gauge, LossGauge, Points
from gradguard.probes.leaks import Balance, find_leaks
from gradguard.probes.ledger import Ledger
from gradguard.probes.profile import Profile
from gradguard.replay.plan import Plan
from gradguard.replay.replay import ReplayError
from gradguard.step.capture import Gradients
from gradguard.verdict.case import TOLERANCE, Case, Findings, is_coarse
from gradguard.verdict.screen import agreement, require_coverage
from gradguard.verdict.survey import Survey, Sweep, in_groups, survey, target_of


def check_rule(case: Case, plan: Plan, gradients: Gradients, loss: float) -> Findings:
    replay, profile = case.replay, Profile(case.replay, gradients)
    gauge: Gauge
    if not case.memory.has_surrogates:
        # The true derivative comes first: a cut may be there to make the gradient right.
        for held in dict.fromkeys((case.known_cuts, case.all_cuts)):
            gauge = differences = LossGauge(replay, replace(plan, held=held))
            result = survey(gauge, profile, quick=gauge.exact and held != case.all_cuts)
            if differences.exact and held == case.all_cuts and _may_be_rounding(result):
                differences.measure_noise()
                result = survey(gauge, profile, quick=False)
            if result.objection is None:
                return agreement(gauge, profile, result)
        if findings := _with_one_cut_free(case, plan, profile):
            return findings

    try:
        ledger = Ledger(replay, replace(plan, held=case.all_cuts), case.excuses)
    except ReplayError as error:
        if case.memory.has_surrogates or replay.peers.any(error.out_of_memory) or not gauge.exact:
            raise
        raise TooFaint(f"the gradient seems wrong, but following the graph to confirm that raised {error}.") from None
    expected = replay.peers.total(loss * replay.scale)
    if not abs(ledger.loss - expected) <= 1e3 * max(
        ledger.digit, ledger.epsilon * max(profile.reaches(gradients), default=0)
    ):
        raise Inconclusive(f"the loss changes from one replay to the next. {WAYS_OUT}")
    balance = None if case.memory.has_surrogates else find_leaks(ledger, case.names)
    if balance is None or balance.has_excused:
        case.memory.has_surrogates, gauge = True, ledger
        result = survey(gauge, profile, quick=False)
        if result.objection is None:
            return agreement(gauge, profile, result)
    assert result.objection is not None
    return measure_damage(case, gauge, profile, result.objection, balance or find_leaks(ledger, case.names))


def _may_be_rounding(result: Survey) -> bool:
    """A loss that hardly moved may have lost the step in its own rounding."""
    return not result.resolution and (result.objection is None or result.objection.slope < result.objection.misfit / 2)


def _with_one_cut_free(case: Case, plan: Plan, profile: Profile) -> Findings | None:
    """One cut may be a real stop-gradient while another only corrects a built-in."""
    loud = [site for site, silent in case.cut_sites.items() if not silent]
    for site in loud if 1 < len(loud) <= 8 else ():
        gauge = LossGauge(case.replay, replace(plan, held=case.all_cuts - {site}))
        if gauge.wide and (result := survey(gauge, profile, quick=True)).objection is None:
            return agreement(gauge, profile, result)
    return None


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
    if not sites or not gauge.wide or any("built-in" in site.operation for site in sites):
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
