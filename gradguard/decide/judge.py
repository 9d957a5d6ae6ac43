"""The one place where measurements become a verdict. It reads nothing but its arguments."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto

from gradguard.constants import COARSE_MOST_UNRESOLVED, MARGIN, MOST_UNRESOLVED, TARGET, TOLERANCE
from gradguard.decide import kernels
from gradguard.decide.findings import Finding, findings_in
from gradguard.decide.problems.readings import problems_in
from gradguard.measurement import Link, Measurement, Obstacle, Probe, Reference, Sample, Weight
from gradguard.message import some_of
from gradguard.observation import Observation
from gradguard.report import Problem, Verdict

_CHAIN = (Link.WHOLE, Link.RULE, Link.RUN)


@dataclass(frozen=True)
class Policy:
    cuts_fail: bool = False
    must_check: Collection[str] = ()
    """There is no pass unless each of these is checked."""
    must_resolve_all: bool = False
    needs_a_gradient: bool = False
    """There is no pass if every tensor is unexercised."""
    problems_fail: bool = False
    deliberate: Collection[str] = ()
    """Kinds of problem that the user has declared."""
    concerns: Callable[[str], bool] = lambda name: True
    """A problem counts only if it concerns one such parameter, or none at all."""


class Status(Enum):
    CHECKED = auto()
    BROKEN = auto()
    UNEXERCISED = auto()
    DOUBTED = auto()
    UNRESOLVED = auto()


@dataclass(frozen=True)
class Ruling:
    """On one tensor."""

    status: Status
    grounds: tuple[Finding, ...] = ()
    """The chain that holds, or the proofs that it does not."""
    doubts: tuple[Finding, ...] = ()
    null: bool = False
    findings: Sequence[Finding] = ()

    @property
    def is_open(self) -> bool:
        return self.status is Status.DOUBTED or not self.grounds


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    sample: Sample
    rulings: Mapping[str, Ruling] = field(default_factory=dict)
    obstacle: Obstacle | None = None
    """Why it is inconclusive."""
    calls: kernels.Calls = field(default_factory=dict)
    problems: tuple[Problem, ...] = ()

    def named(self, *statuses: Status) -> tuple[str, ...]:
        return tuple(name for name, ruling in self.rulings.items() if ruling.status in statuses)


def judge(
    sample: Sample, found: Sequence[Measurement | Obstacle], policy: Policy, observed: Iterable[Observation] = ()
) -> Judgement:
    problems = tuple(
        problem
        for problem in problems_in(observed)
        if problem.kind not in policy.deliberate
        and (not problem.parameters or any(map(policy.concerns, problem.parameters)))
    )
    obstacles = [item for item in found if isinstance(item, Obstacle)]
    findings = findings_in(item for item in found if isinstance(item, Measurement))
    asked = {item.question.reference for item in found if item.question and item.question.link is not Link.RUN}
    barred = {obstacle.question.reference for obstacle in obstacles if obstacle.question}
    rivals_heard = all(rival in asked or rival.backward in barred for rival in sample.rivals)
    rulings = {name: _rule_on(name, findings[name], sample, policy, rivals_heard) for name in sample.tensors}
    calls = kernels.by_call(findings)
    rulings |= {name: _behind(kernel, rulings[name]) for name, kernel in kernels.verdicts_of(calls).items()}
    if any(ruling.status is Status.BROKEN for ruling in rulings.values()) or (problems and policy.problems_fail):
        return Judgement("fail", sample, _with_those_touched(rulings), calls=calls, problems=problems)
    obstacle = _in_the_way(sample, rulings, obstacles, policy)
    return Judgement("pass" if obstacle is None else "inconclusive", sample, rulings, obstacle, calls, problems)


def _behind(kernel: Finding, ruling: Ruling) -> Ruling:
    """A gradient is no better known than a kernel that it has passed through."""
    if kernels.is_proof(kernel) and ruling.status is not Status.BROKEN:
        return replace(ruling, status=Status.BROKEN, grounds=(kernel,))
    if ruling.status is not Status.CHECKED:
        return ruling
    if not kernel.is_sharp_at_zero:
        return replace(ruling, status=Status.UNRESOLVED)
    return replace(ruling, grounds=(*ruling.grounds[:1], kernel, *ruling.grounds[1:])) if kernel.is_sharp else ruling


def _rule_on(name: str, findings: list[Finding], sample: Sample, policy: Policy, rivals_heard: bool) -> Ruling:
    null = any(finding.null for finding in findings)
    differing = [f for f in findings if f.differs and f.weight is not Weight.GLANCE]
    doubts = tuple(f for f in differing if f.link in _CHAIN and not any(_answers(other, f) for other in findings))
    proofs = [f for f in doubts if f.weight is Weight.PROOF and _accuses(f, findings, doubts, sample, rivals_heard)]
    proofs += [f for f in differing if f.link in (Link.HOOK, Link.FORM) or _is_forbidden_cut(f, name, sample, policy)]
    if proofs or doubts:
        return Ruling(Status.BROKEN if proofs else Status.DOUBTED, tuple(proofs), doubts, null, findings)

    agreeing = [f for f in findings if f.agrees and f.link in _CHAIN and not f.reference.is_partial]
    sharp = [f for f in agreeing if f.is_sharp]
    if chain := _chain(f for f in sharp if not (sample.redraws and f.reference.compiled)):
        compiled = tuple(f for f in sharp if f.reference.compiled and sample.redraws)
        status = Status.CHECKED if compiled or not sample.redraws else Status.UNRESOLVED
        return Ruling(status, chain + compiled[-1:], (), null, findings)
    chain = _chain(f for f in agreeing if f.is_sharp_at_zero) if null or name in sample.zero else ()
    return Ruling(Status.UNEXERCISED if chain else Status.UNRESOLVED, chain, (), null, findings)


def _chain(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """The latest findings that span both links under one reference."""
    links: dict[Reference, dict[Link, Finding]] = {}
    for finding in reversed(list(findings)):
        if finding.link is Link.WHOLE:
            return (finding,)
        held = links.setdefault(finding.reference.backward, {})
        held.setdefault(finding.link, finding)
        if len(held) == 2:
            return held[Link.RULE], held[Link.RUN]
    return ()


def _answers(other: Finding, doubt: Finding) -> bool:
    """Whether ``other`` agrees, and is sharp enough to have seen the gap that ``doubt`` has."""
    if other.link is Link.ZERO and doubt.link is Link.RUN:
        return other.null and doubt.gap.size <= other.limit  # the gap lies within the real backward's own rounding
    if not other.agrees or other.link not in (doubt.link, Link.WHOLE):
        return False
    same = other.reference == doubt.reference
    if (other.reference.is_partial and not same) or (other.reference.compiled, doubt.reference.compiled) == (
        False,
        True,
    ):
        return False
    if same and doubt.link is Link.RUN and other.question.setting > doubt.question.setting:
        return True  # the same gap, with its rounding better known
    if doubt.probe is Probe.EXACT and (same or doubt.link is Link.WHOLE) and other.probe is not Probe.EXACT:
        return False  # a few directions may have missed what every entry shows
    return other.limit <= max(doubt.gap.size, doubt.standard.target * doubt.gap.unit)


def _accuses(
    proof: Finding, findings: list[Finding], doubts: tuple[Finding, ...], sample: Sample, rivals_heard: bool
) -> bool:
    beside = [f for f in findings if f.reference.backward == proof.reference.backward]
    if proof.link is Link.RUN:  # only a reference that has been shown right is the truth
        return any(f.link is Link.RULE and f.agrees and f.is_sharp_at_zero for f in beside)
    if proof.is_flat and any(f.null for f in findings):
        return False
    if proof.link is Link.WHOLE:
        return True
    followed = any(f.link is Link.RUN for f in beside) and not any(f.link is Link.RUN and f in beside for f in doubts)
    not_rounding = not proof.is_flat or any(f.link is Link.ZERO and f.weight is Weight.PROOF for f in findings)
    kinks = [
        f for f in findings if f.link is Link.RULE and f.reference.free_in_kernels and f.standard == proof.standard
    ]
    on_a_tie = bool(kinks) and all(not f.differs and MARGIN * f.gap.error >= proof.gap.size for f in kinks)
    return not on_a_tie and proof.reference.balanced and rivals_heard and followed and not_rounding


def _is_forbidden_cut(finding: Finding, name: str, sample: Sample, policy: Policy) -> bool:
    if finding.link is not Link.CUT:
        return False
    starves = finding.weight is Weight.PROOF and name in sample.starving
    return starves or (policy.cuts_fail and len(finding.question.sites) == 1)


def _with_those_touched(rulings: dict[str, Ruling]) -> dict[str, Ruling]:
    """Once a wrong rule is proved, it also accounts for the gaps that are certain but within the tolerance."""
    proved = {
        f.reference for r in rulings.values() if r.status is Status.BROKEN for f in r.grounds if f.link is Link.RULE
    }
    for name, ruling in rulings.items():
        own = [f for f in ruling.findings if f.link is Link.RULE and f.weight is Weight.PROOF and f.reference in proved]
        if ruling.status is Status.CHECKED and own and own[-1].agrees:
            gap = own[-1].gap
            if gap.size > max(MARGIN * gap.error, TARGET * TOLERANCE * gap.unit):
                rulings[name] = Ruling(Status.BROKEN, (own[-1],), findings=ruling.findings)
    return rulings


def _in_the_way(
    sample: Sample, rulings: dict[str, Ruling], obstacles: list[Obstacle], policy: Policy
) -> Obstacle | None:
    for obstacle in obstacles:
        if obstacle.question is None or obstacle.question.link in (Link.CUT, Link.HOOK, Link.KERNEL):
            return obstacle
    statuses = [ruling.status for ruling in rulings.values()]
    hidden, exercised = statuses.count(Status.UNRESOLVED), len(statuses) - statuses.count(Status.UNEXERCISED)
    most = COARSE_MOST_UNRESOLVED if sample.coarse or sample.redraws else MOST_UNRESOLVED
    share = 0 if policy.must_resolve_all else most
    # What stopped only a shortcut has been tried again in full.
    causes = [
        o for o in obstacles if o.question and not o.question.reference.is_shortcut and o.question.link is not Link.ZERO
    ]
    if Status.DOUBTED in statuses:
        unconfirmed = "the gradient disagreed in one measurement, and fresh ones did not confirm it."
        return causes[-1] if causes else Obstacle(unconfirmed)
    if hidden > share * exercised:
        blurred = Obstacle(
            f"rounding or a kink in the loss would hide a fault in {hidden} of {exercised} tensors. "
            "Other batches may do better, and so may a few steps at a higher precision."
        )
        return causes[0] if causes else blurred
    if left := [
        name for name in policy.must_check if name not in rulings or rulings[name].status is not Status.CHECKED
    ]:
        return Obstacle(f"{some_of(left)} had a wrong gradient, and this run does not exercise or resolve them.")
    if not statuses or (policy.needs_a_gradient and not exercised):
        return Obstacle("no parameter affects the loss. Does loss_fn run this model's forward itself?")
    return None
