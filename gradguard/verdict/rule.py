"""Is the backward rule right? Compare a backward pass in the reference dtype with differences in the same dtype."""

from dataclasses import replace

from gradguard.errors import WAYS_OUT, Inconclusive, TooFaint
from gradguard.probes.gauges import Gauge, LossGauge
from gradguard.probes.leaks import find_leaks
from gradguard.probes.ledger import Ledger
from gradguard.probes.profile import Profile
from gradguard.replay.plan import Plan
from gradguard.replay.replay import ReplayError
from gradguard.step.capture import Gradients
from gradguard.verdict.agreement import agreement
from gradguard.verdict.case import Case, Findings
from gradguard.verdict.damage import measure_damage
from gradguard.verdict.survey import Survey, survey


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
    expected = replay.total_loss(loss)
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
