"""The cheapest path, for tensors that have passed before: no forward or backward pass in float64.

It can only pass. It does not see what a C++ extension does to a tensor in place, so a tensor's first check never
takes it.
"""

import torch

from gradguard.errors import Inconclusive
from gradguard.probes.gauges import CarriedGauge
from gradguard.probes.profile import Profile
from gradguard.replay.plan import Plan
from gradguard.replay.replay import ReplayError
from gradguard.tensors import EPSILON, widest_dtype
from gradguard.verdict.audit import combine
from gradguard.verdict.case import Case, Findings
from gradguard.verdict.comparison import compare
from gradguard.verdict.screen import agreement
from gradguard.verdict.survey import survey


def check_carried(case: Case) -> Findings | None:
    """A pass, or None if the question needs float64."""
    replay, record = case.replay, case.memory.carrying
    narrower = widest_dtype(replay.step.device) == torch.float64 and replay.recording.epsilon > EPSILON[torch.float64]
    if not narrower or replay.peers.size > 1 or case.memory.has_surrogates or not record.vouched:
        return None
    profile = Profile(replay, case.backprop.gradients)
    if not all(name in record.vouched or profile.is_quiet(name) for name in case.names) or record.takes_a_pause():
        return None
    try:
        findings = _through_float32(case) if case.is_coarse else _survey(case, profile)
    except (ReplayError, Inconclusive):
        findings = None
    record.note(passed=findings is not None)
    return findings


def _survey(case: Case, profile: Profile) -> Findings | None:
    gauge = CarriedGauge(case.replay, Plan(torch.float64, grad=False, resident=False, held=case.known_cuts))
    result = survey(gauge, profile, quick=True, null=case.memory.null)
    return None if result.objection else agreement(gauge, profile, result)


def _through_float32(case: Case) -> Findings | None:
    """An audit of a 16-bit step, with float32 as its reference."""
    replay, plan = case.replay, Plan(torch.float32)
    replay.record_backward()
    reference = replay.run(Plan(torch.float32, backward=True))
    profile = Profile(replay, {name: reference.gradients[name] for name in case.names})
    findings = None if reference.island_epsilon else _survey(case, profile)
    if findings is None or (comparison := compare(case, plan, reference.loss, profile)).differing():
        return None
    combine(case, findings, comparison, profile)
    return findings
