"""Whether a solver or an estimator accounts for a node's gap. Each operand's is measured against its own gradient."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from gradguard.allow import entry_for
from gradguard.constants import AGREEMENT, MARGIN, MOST_BIAS, MOST_EXCUSED, UNDECIDED
from gradguard.measure.bench import Bench
from gradguard.measure.groups import Group
from gradguard.measure.kernels.staircases import lack_of_additivity
from gradguard.measure.kernels.visits import Visit
from gradguard.measure.operand_gaps import OperandGaps, operands_of
from gradguard.measure.profile import Profile
from gradguard.measure.solvers import Iteration, draws_probes, iterations_of, may_search
from gradguard.measure.sweeps import Excuse, Reference
from gradguard.measurement import Excused, Kind
from gradguard.tensors import EPSILON


@dataclass(frozen=True)
class Evidence:
    iteration: Iteration | None
    draws_probes: bool
    may_solve_outside: bool
    """It is opaque, and works in float64."""


class Account(NamedTuple):
    """Of one operand's gap."""

    kind: Kind | None
    """None if nothing accounts for it."""
    size: float
    bound: float
    """The largest gap that would have had the same account."""
    needs_an_estimate: bool = False
    """It holds only if another operand's gradient is a proven estimate."""


def inexact_excuses(
    bench: Bench, reference: Reference, profile: Profile, line: list[Group]
) -> Iterator[tuple[Group, Excuse, Excused]]:
    """For the nodes that one line of code has made."""
    evidence = dict(_evidence_for(bench, line))
    operands = {group: operands_of(bench, group) for group in evidence}
    accounts: dict[Group, dict[int, Account]] = {group: {} for group in evidence}
    for turn in range(max(map(len, operands.values()), default=0)):
        slots = {group: own[turn] for group, own in operands.items() if turn < len(own)}
        measured = OperandGaps(bench, reference, profile, slots)
        for group, gap in measured.gaps().items():
            if gap > AGREEMENT:
                accounts[group][slots[group]] = _account_for(
                    gap, evidence[group], measured, group, has_estimate=_has_estimate(accounts[group])
                )
    for group, each in accounts.items():
        has_estimate = _has_estimate(each)
        excused = {slot: a for slot, a in each.items() if a.kind and (has_estimate or not a.needs_an_estimate)}
        # A search with a gap left over is launched instead, and measured again.
        if excused and (len(excused) == len(each) or not may_search(group.kernel)):
            kind, size, bound, _ = max(excused.values(), key=lambda a: (a.kind is Kind.UNDECIDED, a.size))
            assert kind is not None
            earlier = reference.excuses[group].operands if group in reference.excuses else None
            is_whole = len(excused) == len(operands[group])
            excuse = Excuse(kind, None if is_whole else frozenset(excused).union(earlier or ()))
            site, function = (group.kernel.site, group.kernel.function) if group.kernel else (group.sites[0], None)
            names = tuple(bench.in_order(bench.groups.behind([group])))
            yield group, excuse, Excused(site, kind, names, entry_for(site, function), size, bound)


def _has_estimate(accounts: dict[int, Account]) -> bool:
    return any(account.kind is Kind.ESTIMATOR for account in accounts.values())


def _evidence_for(bench: Bench, line: list[Group]) -> Iterator[tuple[Group, Evidence]]:
    iterations, kernels = iterations_of(bench, line), filter(None, (group.kernel for group in line))
    outside = [kernel for kernel in kernels if kernel.opaque and kernel.epsilon <= EPSILON[bench.widest] < 1e-10]
    defects = Visit(bench, outside, lack_of_additivity).run()
    for group in line:
        # A solver outside PyTorch shows its tolerance in a backward that is not quite linear.
        defect = defects.get(group.kernel, 0.0) if group.kernel else 0.0
        iteration = iterations.get(group) or (Iteration(MARGIN * defect) if defect > AGREEMENT / MARGIN else None)
        evidence = Evidence(iteration, draws_probes(bench, group), group.kernel in outside)
        if evidence.iteration or evidence.draws_probes or evidence.may_solve_outside:
            yield group, evidence


def _account_for(gap: float, evidence: Evidence, measured: OperandGaps, group: Group, *, has_estimate: bool) -> Account:
    iteration = evidence.iteration
    explained = iteration.explains if iteration else 0.0
    allowed, left = min(explained, MOST_EXCUSED), gap
    if gap <= allowed:
        return Account(Kind.SOLVER, gap, allowed)
    if evidence.draws_probes:
        for average in measured.averages(group):
            if not (average.is_noise or average.is_beyond(MARGIN, allowed)) and average.bound <= MOST_BIAS:
                return Account(Kind.ESTIMATOR, gap, max(gap, average.bound))
            if average.is_beyond(MARGIN**2, allowed) or (average.is_noise and has_estimate):
                break
        if average.is_slight or not average.is_beyond(1.5 * MARGIN, allowed):  # skewed draws give a rough error bar
            # Noise alone is also what a wrong backward that draws afresh gives.
            return Account(Kind.UNDECIDED, gap, gap, needs_an_estimate=average.is_noise)
        left = max(average.along.size, average.across.size)
    may_be_its_error = iteration is not None and (iteration.steps_on or left <= UNDECIDED * explained)
    if left <= explained or (left <= MOST_EXCUSED and may_be_its_error):
        return Account(Kind.UNDECIDED, left, left)
    # A solver's own error has a slope too, which a long step leaves behind. A fault stays.
    if evidence.may_solve_outside and MARGIN * measured.gaps_over_long_steps[group] < gap:
        return Account(Kind.UNDECIDED, gap, gap)
    return Account(None, left, left)
