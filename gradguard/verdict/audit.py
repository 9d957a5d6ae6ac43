"""The thorough path, in two questions: is the backward rule right, and did the real step follow it?"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from gradguard.errors import WAYS_OUT, Inconclusive
from gradguard.probes.gaps import Gap, exact_gaps
from gradguard.probes.profile import Profile
from gradguard.probes.rounding import measure_rounding
from gradguard.replay.plan import Plan
from gradguard.replay.replay import Outcome, ReplayError
from gradguard.step.capture import Gradients
from gradguard.tensors import widest_dtype
from gradguard.verdict.case import TARGET, TARGET_16_BIT, TOLERANCE, Case, Findings, is_coarse
from gradguard.verdict.rule import check_rule, measure_damage
from gradguard.verdict.screen import require_coverage
from gradguard.verdict.survey import survey

CLOSE_IN_16_BITS = 0.04
"""A 16-bit gradient this close to the reference needs no measurement of its rounding."""


@dataclass(frozen=True)
class Comparison:
    """The real gradient against the reference backward."""

    gaps: dict[str, Gap]
    allowance: dict[str, float]

    def differing(self, gaps: dict[str, Gap] | None = None) -> list[str]:
        return [name for name, gap in (gaps or self.gaps).items() if not gap.size <= self.allowance[name]]


def audit(case: Case) -> Findings:
    native = case.replay.record(Plan(backward=True))
    obstacle: Exception | None = None
    for plan in _references(case):
        try:
            return _second_opinion(case, _audit(case, plan, native), native)
        except (ReplayError, Inconclusive) as error:
            if case.replay.peers.any(getattr(error, "out_of_memory", False)):
                raise
            obstacle = obstacle or error
    assert obstacle is not None
    raise obstacle


def _references(case: Case) -> Iterator[Plan]:
    """From the most accurate to the most like the real step."""
    replay = case.replay
    widest = widest_dtype(replay.step.device)
    yield Plan(widest)
    if replay.peers.any(replay.recording.has_kernels):
        yield Plan(widest, all_islands=True)
    if widest != torch.float32:
        yield Plan(torch.float32)


def _second_opinion(case: Case, findings: Findings, native: Outcome) -> Findings:
    """Holding the branches of a search, such as bisection, changes its derivative. So let a suspect search freely."""
    balance = findings.balance
    if not findings.broken or balance is None or findings.plan.all_islands:
        return findings
    calls = [balance.ledger.graph.calls[index] for leak in balance.leaks for index in leak.account.calls]
    if not case.replay.peers.any(any(call.branches for call in calls)):
        return findings
    try:
        free = _audit(case, replace(findings.plan, all_islands=True), native)
    except (ReplayError, Inconclusive):
        return findings
    seen = all(
        free.resolution.get(name, 1.0) < gap.distance.distance
        for name, gap in findings.broken.items()
        if gap.distance.distance > TARGET
    )
    return free if seen and not free.broken else findings


def _audit(case: Case, plan: Plan, native: Outcome) -> Findings:
    replay = case.replay
    reference = replay.run(replace(plan, backward=True))
    gradients = {name: reference.gradients[name] for name in case.names}
    profile = Profile(replay, gradients)
    if not all(norm < float("inf") for norm in profile.norm.values()):
        raise Inconclusive("the gradient is not finite when the step is repeated in a wider dtype.")
    comparison = _compare(case, plan, reference, profile)
    findings = check_rule(case, plan, gradients)
    differing = comparison.differing()
    if differing and findings.broken:
        _prefer_real_gradient(case, findings, comparison)
    elif differing:
        _blame_real_step(case, findings, comparison, native, gradients)
    else:
        _combine(case, findings, comparison, profile)
    return findings


def _compare(case: Case, plan: Plan, reference: Outcome, profile: Profile) -> Comparison:
    replay = case.replay
    coarse = replay.peers.any(is_coarse(replay.recording.epsilon))
    gaps = exact_gaps(case.backprop.gradients, profile.gradients, replay.peers)
    close = CLOSE_IN_16_BITS if coarse else TOLERANCE
    plain = Comparison(gaps, {name: close * gap.true for name, gap in gaps.items()})
    null = {name for name in case.memory.null if name in gaps and gaps[name].size < close * profile.typical(name)}
    if all(name in null and profile.is_quiet(name) for name in plain.differing()):
        return Comparison(gaps, {name: max(plain.allowance[name], gap.size) for name, gap in gaps.items()})

    rounding = measure_rounding(replay, plan, reference, profile.gradients, samples=3, free_branches=not case.bit_exact)
    allowance = {}
    for name, gap in gaps.items():
        noise = rounding.gradients[name]
        margin = (3 + 12 / profile.count[name] ** 0.5) if coarse else 30  # few entries give a rough estimate
        allowance[name] = max(plain.allowance[name], margin * noise)
        if gap.true <= 3 * noise:  # a true zero, where rounding errors cannot be told from their imitation
            allowance[name] = max(10 * allowance[name], close * profile.typical(name))
    comparison = Comparison(gaps, allowance)
    drift = abs(reference.loss - replay.recording.loss)
    unfaithful = not drift <= 10 * rounding.loss + 4 * replay.recording.epsilon * abs(reference.loss)
    if comparison.differing() and replay.peers.any(unfaithful):
        raise Inconclusive(f"the loss changes by {drift:.1e} in a wider dtype, which is more than rounding explains.")
    return comparison


def _combine(case: Case, findings: Findings, comparison: Comparison, profile: Profile) -> None:
    """The real gradient is the reference's up to rounding, so the verdict on the rule is the verdict on it."""
    if findings.broken:
        return
    coarse = case.replay.peers.any(is_coarse(case.replay.recording.epsilon))
    for name in list(findings.resolution):
        gap = comparison.gaps[name]
        smallest = (comparison.allowance[name] + gap.size) / gap.true if gap.true else 1.0
        if smallest <= (TARGET_16_BIT if coarse else TARGET):
            findings.resolution[name] = max(findings.resolution[name], smallest)
        else:
            del findings.resolution[name]
            findings.unexercised += [name] if profile.is_quiet(name) else []
    case.memory.null.update(name for name in findings.unexercised if comparison.gaps[name].backprop > 0)
    require_coverage(findings, case.names)
    findings.distances = {name: comparison.gaps[name].distance.distance for name in findings.resolution}
    worst = max(findings.distances.values(), default=0.0)
    findings.error_bar += findings.distance if worst > findings.distance else 0.0
    findings.distance = max(findings.distance, worst)
    if coarse:
        findings.notes.append(
            "The backward rule was also checked in a wider dtype, where a fault that is not tied to 16 bits shows at 1%."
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
    if not replay.peers.any(is_coarse(replay.recording.epsilon)):
        _rule_out_kink(case, findings.plan, comparison, in_replay_too)
    differing = [name for name in comparison.differing() if name in findings.resolution or name in findings.unexercised]
    if not differing:
        raise Inconclusive("the gradient differs only in tensors that finite differences could not resolve.")
    findings.fault = "precision" if in_replay_too else "run"
    findings.subject, findings.truth = case.backprop.gradients, truth
    findings.broken = {name: replace(comparison.gaps[name], error=comparison.allowance[name] / 3) for name in differing}
    findings.distances = {name: comparison.gaps[name].distance.distance for name in [*findings.resolution, *differing]}
    for name in findings.distances:
        true = comparison.gaps[name].true
        findings.resolution[name] = max(
            findings.resolution.get(name, 0.0), min(1.0, comparison.allowance[name] / true) if true else 0.0
        )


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
