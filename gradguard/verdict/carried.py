"""The cheapest path, for a step that has passed before: no forward or backward pass in float64.

It can only pass. It does not see what happens outside PyTorch's operators, such as in a C++ extension, so a step goes
through a whole float64 forward first, whenever it runs new code, and at intervals.
"""

from collections.abc import Hashable

import torch

from gradguard.errors import Inconclusive
from gradguard.probes.gauges import CarriedGauge
from gradguard.probes.profile import Profile
from gradguard.replay.plan import Plan
from gradguard.replay.recording import Recording
from gradguard.replay.replay import ReplayError
from gradguard.report import Site
from gradguard.tensors import EPSILON, widest_dtype
from gradguard.verdict.agreement import agreement
from gradguard.verdict.case import Case, Findings
from gradguard.verdict.comparison import compare
from gradguard.verdict.real_step import combine
from gradguard.verdict.survey import survey

DISPATCH = 1_000_000
"""Carrying one more operator takes the interpreter about as long as this many multiplications take in float64."""
NEGLIGIBLE = 200 * DISPATCH


class _Lost(Inconclusive):
    """The step does something that no difference can be carried through."""


def can_carry(case: Case) -> bool:
    replay = case.replay
    narrower = widest_dtype(replay.step.device) == torch.float64 and replay.recording.epsilon > EPSILON[torch.float64]
    return narrower and replay.peers.size == 1 and not case.memory.has_surrogates


def should_carry(case: Case) -> bool:
    record = case.memory.carrying
    if record.pause or not (record.vouched and can_carry(case) and (case.is_coarse or _pays(case.replay.recording))):
        return False
    return outline_of(case) <= record.vouched


def outline_of(case: Case) -> set[Hashable]:
    """The code that ran, its cuts, and whether each sampled tensor has a gradient."""
    tensors = ((name, norm > 0) for name, norm in case.profile.norm.items())
    return {*case.replay.recording.outline, *case.cut_sites, *tensors}


def check_carried(case: Case, held: frozenset[Site]) -> Findings | None:
    """A pass, or None if the question needs float64."""
    record = case.memory.carrying
    try:
        findings = _through_float32(case, held) if case.is_coarse else _survey(case, case.profile, held)
    except (ReplayError, Inconclusive) as error:
        record.missed(for_long=isinstance(error, _Lost))
        return None
    if findings is None:
        record.missed()
    else:
        record.passed()
    return findings


def _pays(recording: Recording) -> bool:
    """A step of many tiny operators waits for the interpreter on any device, and gets float64 for nothing."""
    return recording.operators * DISPATCH <= recording.multiplications + NEGLIGIBLE


def _survey(case: Case, profile: Profile, held: frozenset[Site]) -> Findings | None:
    gauge = CarriedGauge(case.replay, Plan(torch.float64, grad=False, resident=False, held=held))
    memory = case.memory
    trusted = {n for n in profile.gradients if (n, True) in memory.carrying.vouched and n not in memory.null}
    result = survey(gauge, profile, quick=True, null=memory.still_null(profile), trusted=trusted)
    if gauge.lost:
        raise _Lost
    return None if result.objection else agreement(gauge, profile, result)


def _through_float32(case: Case, held: frozenset[Site]) -> Findings | None:
    """An audit of a 16-bit step, with float32 as its reference."""
    replay, plan = case.replay, Plan(torch.float32)
    replay.record_backward()
    reference = replay.run(Plan(torch.float32, backward=True))
    profile = Profile(replay, {name: reference.gradients[name] for name in case.names})
    if reference.island_epsilon:
        raise _Lost
    findings = _survey(case, profile, held)
    if findings is None or (comparison := compare(case, plan, reference.loss, profile)).differing():
        return None
    combine(case, findings, comparison, profile)
    return findings
