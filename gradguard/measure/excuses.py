"""Which nodes may differ from the derivative.

An excuse is a hole in the guard, so it has to be earned: for one operand of one node, in this check, and by evidence of
the thing itself. A name, a loop or a draw is none.
"""

from collections.abc import Collection
from dataclasses import replace

from gradguard.allow import entry_for
from gradguard.measure.bench import Bench
from gradguard.measure.groups import Group
from gradguard.measure.inexact import inexact_excuses
from gradguard.measure.kernels import slopes, twins, visits
from gradguard.measure.kernels.staircases import flat_operands
from gradguard.measure.kernels.trial import Trial
from gradguard.measure.kernels.visits import Asked, Visit
from gradguard.measure.profile import Profile
from gradguard.measure.solvers import may_search
from gradguard.measure.sweeps import Excuse, Reference
from gradguard.measurement import FINE, Excused, Kind
from gradguard.tape.tape import Kernel
from gradguard.tensors import is_coarse

Earned = dict[Group, Excuse]


def standing_excuses(bench: Bench) -> Earned:
    """Those that need no evidence."""
    has_any = bench.leeway.allow.names_code
    declared = {g: Excuse(Kind.DECLARED) for g in bench.groups.all if has_any and g.sites and bench.is_declared(g)}
    return declared | {group: Excuse(Kind.BY_DESIGN) for group in bench.groups.all if group.by_design}


def surrogate_for(bench: Bench, kernel: Kernel, places: Collection[int]) -> Excused:
    behind = set(visits.behind_operands(bench, kernel, places))
    names = tuple(name for name in bench.replay.step.parameters if name in behind)
    return Excused(kernel.site, Kind.SURROGATE, names, entry_for(kernel.site, kernel.function))


def earn_excuses(
    bench: Bench, reference: Reference, profile: Profile, suspects: list[Group]
) -> tuple[Earned, list[Excused], list[Group]]:
    """Also what to tell of them, and the groups whose kernels are launched from now on."""
    groups = [group for group in suspects if group.is_users]
    earned, told = _by_launches(bench, groups)
    rest = [group for group in groups if group not in earned or earned[group].operands is not None]
    if bench.admits_solvers:
        reference = replace(reference, excuses={**reference.excuses, **earned})
        for line in _by_line(rest):
            for group, excuse, excused in inexact_excuses(bench, reference, profile, line):
                earned[group], told = excuse, [*told, excused]
    # With its decisions held, a search such as bisection has another derivative. Only long steps show the true one.
    launched = [group for group in groups if may_search(group.kernel) and group not in earned]
    for kernel in filter(None, (group.kernel for group in launched)):
        kernel.opaque = True
    return earned, told, launched


def _by_line(groups: list[Group]) -> list[list[Group]]:
    lines: dict[str, list[Group]] = {}
    for group in groups:
        lines.setdefault((group.kernel.site if group.kernel else group.sites[0]).location, []).append(group)
    return list(lines.values())


def _by_launches(bench: Bench, groups: list[Group]) -> tuple[Earned, list[Excused]]:
    """Staircases, and ties. One call of each line is tried first, so that a plain fault in many layers costs little."""
    lines = _by_line([group for group in groups if group.kernel])
    earned, told = _try_launches(bench, [line[0] for line in lines])
    alike = [group for line in lines if line[0] in earned for group in line[1:]]
    unlike = [group for line in lines if line[0] not in earned for group in line[1:] if _may_be_flat(group)]
    more = _try_launches(bench, [*alike, *unlike])
    return earned | more[0], told + more[1]


def _may_be_flat(group: Group) -> bool:
    return group.kernel is not None and (group.kernel.opaque or group.kernel.branches > 0 or group.kernel.draws)


def _try_launches(bench: Bench, groups: list[Group]) -> tuple[Earned, list[Excused]]:
    def attempt(trial: Trial) -> tuple[list[int], list[Asked]]:
        places, kernel = trial.launcher.places, trial.launcher.kernel
        if flat := flat_operands(trial) if bench.leeway.surrogates else []:
            return [places[i] for i in flat], []
        # On a tie the backward may take another subgradient than the forward's operators would. No trial crosses one.
        may_tie = kernel.branches and not kernel.opaque
        ties = slopes.quickly(trial.through(trial.launcher.in_float32()), curved=True) if may_tie else {}
        own = twins.quickly(trial) if ties and is_coarse(kernel.epsilon) else {}  # which float32 says nothing of
        asked = [Asked(places[i], False, visits.IN_16_BITS, answer) for i, answer in own.items()]
        return [], [*asked, *(Asked(places[i], True, FINE, answer) for i, answer in ties.items())]

    of_kernel = {group.kernel: group for group in groups if group.kernel and _may_be_flat(group)}
    results, earned, told = Visit(bench, of_kernel, attempt).run(), Earned(), []
    ties = visits.read({kernel: asked for kernel, (_, asked) in results.items()}, is_confirmed=False)
    for kernel, (flat, _) in results.items():
        if flat:  # a wrapper subclass cannot be moved in a trial, so it shares the excuse
            places = [*flat, *(i for i, given in enumerate(kernel.originals) if given is not None and kernel.wanted[i])]
            earned[of_kernel[kernel]] = Excuse(Kind.SURROGATE, frozenset(kernel.operands[i].slot for i in places))
            told.append(surrogate_for(bench, kernel, places))
        elif len(ties[kernel]) >= sum(kernel.wanted) * (1 + is_coarse(kernel.epsilon)) and all(
            finding.is_sharp for _, finding in ties[kernel]
        ):
            earned[of_kernel[kernel]] = Excuse(Kind.MEASURED)
    return earned, told
