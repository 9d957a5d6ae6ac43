"""The thorough path, in two questions: is the backward rule right, and did the real step follow it?"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import cast

import torch

from gradguard.errors import Inconclusive, TooFaint, Unresolved
from gradguard.probes.gauges import Gauge, LossGauge
from gradguard.probes.ledger import Ledger
from gradguard.probes.profile import Profile
from gradguard.replay.plan import Plan
from gradguard.replay.replay import Outcome, ReplayError
from gradguard.replay.sites import is_built_in
from gradguard.tensors import widest_dtype
from gradguard.verdict.case import Case, Findings
from gradguard.verdict.comparison import compare
from gradguard.verdict.real_step import blame_real_step, combine, prefer_real_gradient
from gradguard.verdict.rule import check_rule
from gradguard.verdict.standards import TARGET
from gradguard.verdict.survey import survey, target_of

SEARCH = 8
"""A forward that takes at least this many branches may be a search."""


def audit(case: Case) -> Findings:
    native = case.replay.record_backward()
    obstacle: Exception | None = None
    for plan in _references(case):
        if plan.free_branches and not isinstance(obstacle, _OutOfDomain):
            continue
        try:
            findings = _second_opinion(case, _audit(case, plan, native), native)
        except (ReplayError, Inconclusive) as error:
            if isinstance(error, TooFaint) or case.replay.peers.any(getattr(error, "out_of_memory", False)):
                raise
            obstacle = obstacle or error
            continue
        if obstacle is None or _stands(case, findings, obstacle):
            return findings
    assert obstacle is not None
    raise obstacle


class _OutOfDomain(Inconclusive):
    """A held clamp may let through a value that the next operator cannot take."""


def _references(case: Case) -> Iterator[Plan]:
    """From the most accurate to the most like the real step."""
    replay = case.replay
    widest = widest_dtype(replay.step.device)
    yield Plan(widest)
    yield Plan(widest, free_branches=True)
    if replay.peers.any(replay.recording.has_kernels):
        yield Plan(widest, all_islands=True)
    if widest != torch.float32:
        yield Plan(torch.float32)


def _stands(case: Case, findings: Findings, obstacle: Exception) -> bool:
    """Whether to believe a coarser reference where a finer one had no verdict."""
    assert findings.gauge is not None
    if not findings.broken:  # 30% is the standard only for kernels that need 16 bits
        return not isinstance(obstacle, Unresolved) or target_of(findings.gauge) <= TARGET
    if findings.gauge.wide or findings.balance is None:
        return True
    # In float32 a built-in also leaks where its forward merely saturates.
    ledger = findings.balance.ledger
    sites = [site for leak in findings.balance.leaks for site in ledger.sites(leak.account)]
    return case.replay.peers.any(not all(map(is_built_in, sites)))


def _second_opinion(case: Case, findings: Findings, native: Outcome) -> Findings:
    """Holding the branches inside a custom ``Function`` can itself make a right backward look wrong.

    On a tie the backward may choose another subgradient than the forward's operators would. And a search such as
    bisection has another derivative once its decisions are fixed, which only large steps in its own dtype reveal.
    """
    balance, replay = findings.balance, case.replay
    if not findings.broken or balance is None or findings.plan.all_islands:
        return findings
    calls = [balance.ledger.graph.calls[index] for leak in balance.leaks for index in leak.account.calls]
    branches = replay.peers.max(max((call.branches for call in calls), default=0))
    if branches and not _clearly_wrong(case, free := replace(findings.plan, free_in_kernels=True)):
        second = _audit(case, free, native)
        if not second.broken:
            return second
    if branches >= SEARCH and not _clearly_wrong(case, islands := replace(findings.plan, all_islands=True)):
        with suppress(Inconclusive):
            second = _audit(case, islands, native)
            return second if set(findings.broken) <= set(second.resolution) else findings
    return findings


def _clearly_wrong(case: Case, plan: Plan) -> bool:
    try:
        if case.memory.has_surrogates:
            ledger = Ledger(case.replay, plan, case.excuses)
            gauge, gradients = cast(Gauge, ledger), ledger.gradients
        else:
            gauge, gradients = LossGauge(case.replay, plan), case.replay.run(replace(plan, backward=True)).gradients
        profile = Profile(case.replay, {name: gradients[name] for name in case.names})
        return survey(gauge, profile, quick=False).objection is not None
    except ReplayError:
        return True


def _audit(case: Case, plan: Plan, native: Outcome) -> Findings:
    replay = case.replay
    plan = replace(plan, held=frozenset())
    reference = replay.run(replace(plan, backward=True))
    gradients = {name: reference.gradients[name] for name in case.names}
    profile = Profile(replay, gradients)
    if not all(norm < float("inf") for norm in profile.norm.values()):
        raise _OutOfDomain("the gradient is not finite when the step is repeated in a wider dtype.")
    comparison = compare(case, plan, reference.loss, profile)
    findings = check_rule(case, plan, gradients, reference.loss)
    differing = comparison.differing()
    if differing and findings.broken:
        prefer_real_gradient(case, findings, comparison)
    elif differing:
        blame_real_step(case, findings, comparison, native, gradients)
    else:
        combine(case, findings, comparison, profile)
    return findings
