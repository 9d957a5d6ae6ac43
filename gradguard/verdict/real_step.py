"""Join the verdict on the backward rule with how closely the real step followed that rule."""

from dataclasses import replace

from gradguard.errors import WAYS_OUT, Inconclusive, TooFaint
from gradguard.probes.gaps import exact_gaps
from gradguard.probes.profile import Profile
from gradguard.replay.plan import Plan
from gradguard.replay.replay import Outcome
from gradguard.step.capture import Gradients
from gradguard.verdict.agreement import require_coverage
from gradguard.verdict.case import Case, Findings
from gradguard.verdict.comparison import Comparison
from gradguard.verdict.damage import measure_damage
from gradguard.verdict.standards import MOST_UNRESOLVED, MOST_UNRESOLVED_IF_RULE_IS_CHECKED, TARGET, TARGET_16_BIT
from gradguard.verdict.survey import survey, target_of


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


def prefer_real_gradient(case: Case, findings: Findings, comparison: Comparison) -> None:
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


def blame_real_step(case: Case, findings: Findings, comparison: Comparison, native: Outcome, truth: Gradients) -> None:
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
