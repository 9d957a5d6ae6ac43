"""Compiled code that draws its own random numbers: no eager replay can repeat its loss."""

from dataclasses import replace

from gradguard.errors import WAYS_OUT, Inconclusive
from gradguard.probes.gauges import CompiledGauge
from gradguard.probes.ledger import Ledger
from gradguard.probes.profile import Profile
from gradguard.replay.recording import parameters_behind
from gradguard.step.capture import Backprop, Gradients
from gradguard.verdict.agreement import agreement
from gradguard.verdict.audit import audit
from gradguard.verdict.case import Case, Findings
from gradguard.verdict.damage import measure_damage
from gradguard.verdict.screen import screen
from gradguard.verdict.standards import MOST_UNRESOLVED_IF_RULE_IS_CHECKED
from gradguard.verdict.survey import survey


def check_compiled(case: Case) -> Findings:
    """Check the rule on an eager step with draws of its own, then the real gradient through the compiled code."""
    replay = case.replay
    outcome = replay.record_backward()
    gradients = {name: outcome.gradients[name] for name in case.names}
    eager_case = replace(case, backprop=Backprop(outcome.loss, gradients, replay.scale), bit_exact=True)
    eager = screen(eager_case) or audit(eager_case)
    if eager.broken:
        eager.notes.append(
            "These figures come from an eager repeat of the step, since compiled code draws its own random numbers."
        )
        return eager

    gauge = CompiledGauge(replay)
    drift = abs(gauge.local_loss - case.backprop.loss)
    if replay.peers.any(not drift <= 4 * gauge.epsilon * abs(case.backprop.loss)):
        raise Inconclusive(f"the compiled step gives another loss when it runs again. {WAYS_OUT}")
    profile = Profile(replay, _comparable(case, eager))
    result = survey(gauge, profile, quick=False)
    if result.objection is None:
        findings = agreement(gauge, profile, result, MOST_UNRESOLVED_IF_RULE_IS_CHECKED)
    else:
        findings = measure_damage(case, gauge, profile, result.objection, None)
        findings.fault = "run"
    findings.unexercised += eager.unexercised
    if not findings.broken:
        findings.plan, findings.gauge, findings.subject = eager.plan, eager.gauge, eager.subject
    return findings


def _comparable(case: Case, eager: Findings) -> Gradients:
    """Cuts and surrogates cannot be held inside compiled code, so the tensors behind them are left out."""
    cuts = case.replay.recording.cuts
    local = {name for site in eager.plan.held if site in cuts for name in cuts[site].parameters()}
    if isinstance(eager.gauge, Ledger):
        local |= parameters_behind(
            n
            for account in eager.gauge.accounts
            if account.excused
            for n in account.nodes or [account.edge and account.edge[0]]
        )
    local |= case.replay.recording.altered_by_design
    behind = set(case.replay.peers.union(local))
    comparable = {n: g for n, g in case.backprop.gradients.items() if n not in behind and n not in eager.unexercised}
    if not comparable:
        raise Inconclusive(
            "the compiled code draws its own random numbers, "
            "and every sampled tensor lies behind a cut or a surrogate. "
            "Set torch._inductor.config.fallback_random = True to check it."
        )
    return comparable
