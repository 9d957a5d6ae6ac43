"""The one place where measurements become a verdict. It reads nothing but its arguments."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from gradguard.constants import MARGIN, MOST_UNRESOLVED, TARGET, TOLERANCE
from gradguard.decide.problems.readings import problems_in
from gradguard.measure.findings import Finding, findings_of
from gradguard.measurement import Excused, Found, Kind, Link, Measurement, Obstacle, Sample
from gradguard.message import percent, place, some_of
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
    SUSPECT = auto()
    """It was measured to be off, and that was neither explained nor confirmed. No pass has such a tensor."""
    UNRESOLVED = auto()


@dataclass(frozen=True)
class Ruling:
    """On one tensor."""

    status: Status
    grounds: tuple[Finding, ...] = ()
    """The chain that holds, or the findings that it does not."""


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    sample: Sample
    rulings: Mapping[str, Ruling] = field(default_factory=dict)
    obstacle: Obstacle | None = None
    """Why it is inconclusive."""
    excused: tuple[Excused, ...] = ()
    problems: tuple[Problem, ...] = ()

    def named(self, *statuses: Status) -> tuple[str, ...]:
        return tuple(name for name, ruling in self.rulings.items() if ruling.status in statuses)


def judge(sample: Sample, found: Sequence[Found], policy: Policy, observed: Iterable[Observation] = ()) -> Judgement:
    problems = tuple(
        problem
        for problem in problems_in(observed)
        if problem.kind not in policy.deliberate
        and (not problem.parameters or any(map(policy.concerns, problem.parameters)))
    )
    excused = tuple(item for item in found if isinstance(item, Excused))
    undecided = {name for each in excused if each.kind is Kind.UNDECIDED for name in each.tensors}
    findings = _latest(item for item in found if isinstance(item, Measurement))
    rulings = {name: _rule_on(name, findings[name], sample, is_undecided=name in undecided) for name in sample.tensors}
    if any(ruling.status is Status.BROKEN for ruling in rulings.values()) or (problems and policy.problems_fail):
        return Judgement("fail", sample, _with_those_touched(rulings, findings), None, excused, problems)
    obstacle = next((item for item in found if isinstance(item, Obstacle)), None)
    obstacle = obstacle or _in_the_way(sample, rulings, excused, policy)
    return Judgement("pass" if obstacle is None else "inconclusive", sample, rulings, obstacle, excused, problems)


def _latest(measurements: Iterable[Measurement]) -> dict[str, list[Finding]]:
    """For each tensor, one finding on each link of the chain, and all others. A fault is never replaced by less."""
    found: defaultdict[str, dict[object, Finding]] = defaultdict(dict)
    for index, measurement in enumerate(measurements):
        key = measurement.link if measurement.link in _CHAIN else index
        for name, finding in findings_of(measurement).items():
            if finding.is_fault or not (key in found[name] and found[name][key].is_fault):
                found[name][key] = finding
    return defaultdict(list, {name: list(each.values()) for name, each in found.items()})


def _rule_on(name: str, findings: list[Finding], sample: Sample, *, is_undecided: bool) -> Ruling:
    if faults := tuple(finding for finding in findings if finding.is_fault):
        return Ruling(Status.BROKEN, faults)
    if suspicions := tuple(finding for finding in findings if finding.is_suspect):
        return Ruling(Status.SUSPECT, suspicions)
    links = {finding.link: finding for finding in findings}
    is_idle = name in sample.zero or any(finding.only_rounding for finding in findings)
    if sample.redraws and Link.RUN not in links:
        wanted = (Link.RULE,) if is_idle else (Link.RULE, Link.WHOLE)
    else:
        wanted = (Link.WHOLE,) if Link.WHOLE in links else (Link.RULE, Link.RUN)
    if is_undecided or not all(link in links for link in wanted):
        return Ruling(Status.UNRESOLVED)
    chain, kernels = tuple(links[link] for link in wanted), [f for f in findings if f.link is Link.KERNEL]
    if is_idle:
        return Ruling(Status.UNEXERCISED, chain) if all(f.is_settled for f in chain) else Ruling(Status.UNRESOLVED)
    if not (all(finding.is_sharp for finding in chain) and all(finding.is_settled for finding in kernels)):
        return Ruling(Status.UNRESOLVED)
    # A gradient is no better known than a kernel that it has passed through.
    bluntest = sorted((finding for finding in kernels if finding.is_sharp), key=lambda f: f.smallest_fault)[-1:]
    return Ruling(Status.CHECKED, (chain[0], *bluntest, *chain[1:]))


def _with_those_touched(rulings: dict[str, Ruling], findings: Mapping[str, list[Finding]]) -> dict[str, Ruling]:
    """Once a wrong rule is confirmed, it also accounts for the gaps that are certain but within the tolerance."""
    if any(finding.link is Link.RULE for r in rulings.values() if r.status is Status.BROKEN for finding in r.grounds):
        for name in rulings:
            for own in (f for f in findings[name] if f.link is Link.RULE and f.is_confirmed and f.is_sharp):
                if own.gap.size > max(MARGIN * own.gap.error, TARGET * TOLERANCE * own.gap.unit):
                    rulings[name] = Ruling(Status.BROKEN, (own,))
    return rulings


def _in_the_way(
    sample: Sample, rulings: dict[str, Ruling], excused: Sequence[Excused], policy: Policy
) -> Obstacle | None:
    statuses = [ruling.status for ruling in rulings.values()]
    hidden, exercised = statuses.count(Status.UNRESOLVED), len(statuses) - statuses.count(Status.UNEXERCISED)
    if Status.SUSPECT in statuses:
        return Obstacle("the gradient disagreed in one measurement, and fresh ones did not confirm it.")
    if hidden > (0 if policy.must_resolve_all else MOST_UNRESOLVED) * exercised:
        return Obstacle(_why_hidden(sample, excused, hidden, exercised))
    if left := [
        name for name in policy.must_check if name not in rulings or rulings[name].status is not Status.CHECKED
    ]:
        return Obstacle(f"{some_of(left)} had a wrong gradient, and this run does not exercise or resolve them.")
    if not statuses or (policy.needs_a_gradient and not exercised):
        return Obstacle("no parameter affects the loss. Does loss_fn run this model's forward itself?")
    return None


def _why_hidden(sample: Sample, excused: Sequence[Excused], hidden: int, exercised: int) -> str:
    if 2 * len(sample.outside) >= hidden:
        return (
            f"a part of the forward pass ran outside the step, and reaches {some_of(sorted(sample.outside))}. "
            "Move that part into the step."
        )
    for each in (each for each in excused if each.kind is Kind.UNDECIDED):
        return f"{place(each.site)} is {percent(each.size)} off, which may be the error of a solver or a fault."
    if sample.redraws:
        return (
            f"compiled code draws its own random numbers, and its rounding would hide a fault in {hidden} of "
            f"{exercised} tensors. To check them, run a few steps with torch._inductor.config.fallback_random = True."
        )
    return (
        f"rounding or a kink in the loss would hide a fault in {hidden} of {exercised} tensors. "
        "Other batches may do better, and so may a few steps at a higher precision."
    )
