"""The thorough path, in two questions: is the backward rule right, and did the real step follow it?"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import cast

import torch

from gradguard.errors import WAYS_OUT, Inconclusive, TooFaint, Unresolved
from gradguard.probes.gaps import exact_gaps
from gradguard.probes.gauges import Gauge, LossGauge
from gradguard.probes.ledger import Ledger
from gradguard.probes.profile import Profile
from gradguard.replay.plan import Plan
from gradguard.replay.replay import Outcome, ReplayError
from gradguard.step.capture import Gradients
from gradguard.tensors import widest_dtype
from gradguard.verdict.case import TARGET, TARGET_16_BIT, Case, Findings
from gradguard.verdict.comparison import Comparison, compare
from gradguard.verdict.rule import check_rule, measure_damage
from gradguard.verdict.screen import MOST_UNRESOLVED, MOST_UNRESOLVED_IF_RULE_IS_CHECKED, require_coverage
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
    return case.replay.peers.any(any("built-in" not in site.operation for site in sites))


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
        return _audit(case, free, native)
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
        _prefer_real_gradient(case, findings, comparison)
    elif differing:
        _blame_real_step(case, findings, comparison, native, gradients)
    else:
        combine(case, findings, comparison, profile)
    return findings


def combine(case: Case, findings: Findings, comparison: Comparison, profile: Profile) -> None:
    """The real gradient is the reference's up to rounding, so the verdict on the rule is the verdict on it."""
    if findings.broken:
        return
    coarse = case.is_coarse
    for name in list(findings.resolution):
        smallest = comparison.smallest_fault(name)
        if smallest <= (TARGET_16_BIT if coarse else TARGET):
            findings.resolution[name] = max(findings.resolution[name], smallest)
        else:
            del findings.resolution[name]
            findings.unexercised += [name] if profile.is_quiet(name) else []
    require_coverage(findings, case.names, TooFaint, MOST_UNRESOLVED_IF_RULE_IS_CHECKED if coarse else MOST_UNRESOLVED)
    findings.distances = {name: comparison.gaps[name].distance.distance for name in findings.resolution}
    worst = max(findings.distances.values(), default=0.0)
    findings.error_bar += findings.distance if worst > findings.distance else 0.0
    findings.distance = max(findings.distance, worst)
    if coarse and findings.gauge and target_of(findings.gauge) <= TARGET:
        findings.notes.append(
            "The backward rule was also checked in a wider dtype, "
            "where a fault that is not tied to 16 bits shows at 1%."
        )


def _prefer_real_gradient(case: Case, findings: Findings, comparison: Comparison) -> None:
    """The rule is wrong, and the real step did not even follow it. Make sure that the real gradient is wrong too."""
    if findings.truth is None:
        assert findings.gauge is not None
        profile = Profile(case.replay, {name: case.backprop.gradients[name] for name in comparison.differing()})
        objection = survey(findings.gauge, profile, quick=False).objection
        gaps = measure_damage(case, findings.gauge, profile, objection, None).broken if objection else {}
    else:
        gaps = exact_gaps(case.backprop.gradients, findings.truth, case.replay.peers)
    real = {name: gap for name, gap in gaps.items() if gap.size > comparison.allowance[name] + 5 * gap.error}
    followed = {name: gap for name, gap in findings.broken.items() if name not in comparison.differing()}
    if not real:
        raise Inconclusive("the backward pass is wrong only when it is repeated in a wider dtype.")
    findings.broken = {**followed, **real}
    findings.subject = {**findings.subject, **{name: case.backprop.gradients[name] for name in real}}


def _blame_real_step(case: Case, findings: Findings, comparison: Comparison, native: Outcome, truth: Gradients) -> None:
    """The rule is right, so the reference gradient is the truth, and the real one is not that."""
    replay = case.replay
    repeated = {name: native.gradients[name] for name in case.names}
    in_replay_too = comparison.differing(exact_gaps(repeated, truth, replay.peers))
    if not in_replay_too and not case.bit_exact and not replay.peers.any(replay.recording.runs_differently):
        raise Inconclusive(f"running the step again does not give the same loss and gradient. {WAYS_OUT}")
    if not case.is_coarse:
        _rule_out_kink(case, findings.plan, comparison, in_replay_too)
    differing = [name for name in comparison.differing() if name in findings.resolution or name in findings.unexercised]
    if not differing:
        raise Inconclusive("the gradient differs only in tensors that finite differences could not resolve.")
    findings.fault = "precision" if in_replay_too else "run"
    findings.subject, findings.truth = case.backprop.gradients, truth
    findings.broken = {
        name: replace(comparison.gaps[name], error=comparison.length_allowance[name] / 3) for name in differing
    }
    findings.distances = {name: comparison.gaps[name].distance.distance for name in [*findings.resolution, *differing]}
    for name in findings.distances:
        smallest = min(1.0, comparison.length_allowance[name] / (comparison.gaps[name].true or 1.0))
        findings.resolution[name] = max(findings.resolution.get(name, 0.0), smallest)


def _rule_out_kink(case: Case, plan: Plan, comparison: Comparison, in_replay_too: list[str]) -> None:
    """A float32 value may fall on the other side of a kink that is not held. That does not survive a nudge."""
    if not in_replay_too or any(comparison.gaps[name].distance.distance > 0.1 for name in in_replay_too):
        return
    with case.replay.nudged():
        native = case.replay.record(Plan(backward=True))
        reference = case.replay.run(replace(plan, backward=True, held=frozenset(), grad=True, resident=True))
    repeated = {name: native.gradients[name] for name in in_replay_too}
    if not comparison.differing(exact_gaps(repeated, reference.gradients, case.replay.peers)):
        raise Inconclusive("this batch lies within rounding of a kink in the loss. The next one should not.")
