"""Which nodes may differ from the derivative.

An excuse is a hole in the guard, so it has to be earned: for one operand of one node, in this check, and by evidence of
the thing itself. A name, a loop or a draw is none.
"""

from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import cached_property, partial
from statistics import mean, stdev
from typing import Any

from torch import Tensor

from gradguard.allow import entry_for
from gradguard.constants import (
    AGREEMENT,
    KERNEL_STEP,
    LONGEST_STEP,
    MARGIN,
    MOST_EXCUSED,
    ROUNDING_SAMPLES,
    SEARCH,
    UNDECIDED,
)
from gradguard.measure.bench import Bench
from gradguard.measure.directions import Direction
from gradguard.measure.groups import Group
from gradguard.measure.kernels import slopes, twins, visits
from gradguard.measure.kernels.staircases import flat_operands, lack_of_additivity
from gradguard.measure.kernels.trial import Trial
from gradguard.measure.kernels.visits import Asked, Visit
from gradguard.measure.profile import Profile
from gradguard.measure.solvers import Iteration, draws_probes, iterations_of
from gradguard.measure.sweeps import Excuse, Reference, sweep
from gradguard.measurement import FINE, Excused, Kind
from gradguard.tape.evaluate import Evaluation, Pass
from gradguard.tape.schedule import Tap
from gradguard.tape.tape import Kernel, Phase, View
from gradguard.tensors import EPSILON, is_coarse, rms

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
) -> tuple[Earned | None, list[Excused], list[Group]]:
    """Also what to tell of them, and the groups that were tried. None if kernels are now to be launched instead."""
    groups = [g for g in suspects if (g.kernel and g.kernel.is_users) or (g.edge and g.sites)]
    searches = [g.kernel for g in groups if g.kernel and _may_search(g.kernel)]
    earned, told = _by_launches(bench, groups)
    rest = [group for group in groups if group not in earned or earned[group].operands is not None]
    if bench.leeway.solvers and bench.peers.size == 1:
        reference = replace(reference, excuses={**reference.excuses, **earned})
        for line in _by_line(rest):
            for group, excuse, excused in _inexact(bench, reference, profile, line):
                earned[group], told = excuse, [*told, excused]
    # With its decisions held, a search such as bisection has another derivative. Only long steps show the true one.
    if searches := [kernel for kernel in searches if bench.groups.of_node[kernel.node] not in earned]:  # type: ignore[index]
        for kernel in searches:
            kernel.opaque = True
        return earned or None, told, groups
    return earned, told, groups


def _may_search(kernel: Kernel | None) -> bool:
    """For a root, or for the size of its own steps."""
    return kernel is not None and kernel.branches >= SEARCH and not kernel.opaque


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
        ties = {} if kernel.opaque else slopes.quickly(trial.through(trial.launcher.in_float32()), curved=True)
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


def _inexact(
    bench: Bench, reference: Reference, profile: Profile, line: list[Group]
) -> Iterator[tuple[Group, Excuse, Excused]]:
    """Solvers and estimators. Each operand's gap is measured against that operand's own gradient."""
    evidence = iterations_of(bench, line)
    hidden = [
        g.kernel for g in line if g.kernel and g.kernel.opaque and g.kernel.epsilon <= EPSILON[bench.widest] < 1e-10
    ]
    for kernel, defect in Visit(bench, hidden, lack_of_additivity).run().items():
        if defect > AGREEMENT / MARGIN:  # it solves outside PyTorch, and shows its tolerance in this way
            evidence.setdefault(bench.groups.of_node[kernel.node], Iteration(MARGIN * defect))  # type: ignore[index]
    estimators = [group for group in line if draws_probes(bench, group)]
    candidates = [group for group in line if group in evidence or group in estimators or group.kernel in hidden]
    kinds: dict[Group, dict[int, tuple[Kind | None, float, float]]] = {group: {} for group in candidates}
    drowned: dict[Group, dict[int, tuple[Kind | None, float, float]]] = {group: {} for group in candidates}
    for turn in range(max((len(_operands(bench, group)) for group in candidates), default=0)):
        slots = {g: own[turn] for g in candidates if turn < len(own := _operands(bench, g))}
        probe = _Probe(bench, reference, profile, slots)
        for group, gap in probe.gaps().items():
            if gap > AGREEMENT:
                iteration = evidence.get(group)
                kinds[group][slots[group]] = _kind_of(gap, iteration, probe if group in estimators else None, group)
                if kinds[group][slots[group]][0] is None and group in estimators and probe.is_all_noise(group):
                    drowned[group][slots[group]] = Kind.UNDECIDED, gap, gap
                if kinds[group][slots[group]][0] is None and group.kernel in hidden:
                    # A solver's own error has a slope too, which a long step leaves behind. A fault stays.
                    kind = Kind.UNDECIDED if MARGIN * probe.gaps_over_long_steps[group] < gap else None
                    kinds[group][slots[group]] = kind, gap, gap
    for group, operands in kinds.items():
        # Noise alone is what a backward that draws afresh gives too. Beside a proven estimate it is undecided.
        operands |= drowned[group] if any(kind is Kind.ESTIMATOR for kind, _, _ in operands.values()) else {}
        if _may_search(group.kernel) and any(kind is None for kind, _, _ in operands.values()):
            continue  # it is launched, and measured again
        if excused := {slot: found for slot, found in operands.items() if found[0] is not None}:
            kind, size, bound = max(excused.values(), key=lambda found: (found[0] is Kind.UNDECIDED, found[1]))
            assert kind is not None
            earlier = reference.excuses[group].operands if group in reference.excuses else None
            is_whole = len(excused) == len(operands) and len(_operands(bench, group)) == len(excused)
            excuse = Excuse(kind, None if is_whole else frozenset(excused).union(earlier or ()))
            site, function = (group.kernel.site, group.kernel.function) if group.kernel else (group.sites[0], None)
            names = tuple(bench.in_order(bench.groups.behind([group])))
            yield group, excuse, Excused(site, kind, names, entry_for(site, function), size, bound)


def _kind_of(
    gap: float, iteration: Iteration | None, probe: "_Probe | None", group: Group
) -> tuple[Kind | None, float, float]:
    explained = iteration.explains if iteration else 0.0
    if gap <= min(explained, MOST_EXCUSED):
        return Kind.SOLVER, gap, min(explained, MOST_EXCUSED)
    if probe is not None and (averaged := probe.on_average(group)) is not None:
        bias, error = averaged
        if not error and group.kernel is not None and group.kernel.opaque:  # a launch repeats its own probes
            return Kind.UNDECIDED, gap, gap
        if bias <= MARGIN * error + min(explained, MOST_EXCUSED):
            return Kind.ESTIMATOR, gap, max(gap, MARGIN * error + min(explained, MOST_EXCUSED))
        if bias <= 2 * MARGIN * error:  # a dozen draws give only a rough error bar
            return Kind.UNDECIDED, bias, bias
        gap = bias
    is_open = gap <= explained or (
        gap <= MOST_EXCUSED and iteration and (iteration.steps_on or gap <= UNDECIDED * explained)
    )
    return Kind.UNDECIDED if is_open else None, gap, gap


def _operands(bench: Bench, group: Group) -> list[int]:
    """The slots that it sends a gradient to."""
    tape = bench.tape
    edges = [group.edge] if group.edge else [edge for number in group.nodes for edge in tape.nodes[number].edges]
    inner = [edge for edge in edges if edge in tape.edges and (group.edge or edge[0] not in group.nodes)]
    return list(dict.fromkeys(tape.edges[edge].slot for edge in inner))


class _Probe:
    """Reads each group's imbalance for one of its operands, while the others are held."""

    def __init__(self, bench: Bench, reference: Reference, profile: Profile, slots: dict[Group, int]) -> None:
        self._bench, self._slots = bench, slots
        others = {
            g: Excuse(Kind.MEASURED, frozenset(_operands(bench, g)) - {slot}) for g, slot in slots.items() if g.kernel
        }
        self._reference = replace(reference, excuses={**reference.excuses, **others})
        edges = (edge for edge, view in bench.tape.edges.items() if view.slot in slots.values())
        names = bench.in_order(bench.groups.behind_edges(edges))
        scalings = [profile.scaling(names, aligned=aligned) for aligned in (True, False, False, False)]
        self._directions = [profile.direction(scaling, signed=False) for scaling in scalings]

    def _read(self, direction: Direction, reference: Reference, **how: Any) -> dict[Group, tuple[float, float]]:
        """For each group its imbalance, and what its backward predicts."""
        reading = sweep(self._bench, reference, direction, self._slots, **how)
        is_total = reference.held is not self._reference.held
        return {
            group: (reading.misfit, reading.predicted)
            if is_total
            else (reading.imbalances[group], reading.sent.get((group, slot), 0.0))
            for group, slot in self._slots.items()
        }

    def gaps(self) -> dict[Group, float]:
        gaps, bench = self._gaps(self._reference), self._bench
        # The hook of an implicit layer makes up for a no_grad, and the nodes in between are out of balance too.
        if any(group.edge and gap > MOST_EXCUSED for group, gap in gaps.items()) and bench.reported_cuts:
            freed = self._gaps(replace(self._reference, held=bench.exempt_cuts))
            gaps = {group: min(gap, freed[group]) if group.edge else gap for group, gap in gaps.items()}
        return gaps

    @cached_property
    def gaps_over_long_steps(self) -> dict[Group, float]:
        """For kernels that are launched in float64."""
        stride = LONGEST_STEP / KERNEL_STEP / EPSILON[self._bench.widest] ** 0.25
        return self._gaps(replace(self._reference, stride=stride))

    def _gaps(self, reference: Reference) -> dict[Group, float]:
        along, *across = (self._read(direction, reference) for direction in self._directions)
        return {g: max(_share([along[g]]), _share([reading[g] for reading in across])) for g in self._slots}

    @cached_property
    def _outputs(self) -> dict[int, tuple[View, Tensor]]:
        """As they were. If they followed the draws, so would the arriving gradient, which looks like a bias."""
        found: dict[int, tuple[View, Tensor]] = {}

        def take(view: View, evaluation: Evaluation) -> None:
            found[view.slot] = view, evaluation.value(view).clone()

        views = [view for group in self._slots if group.kernel for view in group.kernel.outputs if view and view.layout]
        taps = [Tap(partial(take, view), [view]) for view in views]
        self._bench.run([*self._bench.tape.calls(Phase.FORWARD), *taps], Pass(self._reference.dtype))
        return found

    def on_average(self, group: Group) -> tuple[float, float] | None:
        """The bias over fresh draws, and its standard error. None if the gradient itself averages out."""
        predicted = [draw[0][group][1] for draw in self._redrawn]
        is_clear = abs(mean(predicted)) > MARGIN * stdev(predicted) / len(predicted) ** 0.5
        return self._bias(group) if is_clear else None

    def is_all_noise(self, group: Group) -> bool:
        """The gradient averages out, and so does its gap."""
        bias, error = self._bias(group)
        is_drawn = stdev(draw[0][group][1] for draw in self._redrawn) > 0
        return is_drawn and self.on_average(group) is None and bias <= 2 * MARGIN * error

    @cached_property
    def _redrawn(self) -> list[list[dict[Group, tuple[float, float]]]]:
        read = partial(self._read, reference=self._reference, redraws=self._outputs)
        return [[read(direction) for direction in self._directions[:2]] for _ in range(ROUNDING_SAMPLES)]

    def _bias(self, group: Group) -> tuple[float, float]:
        biases = []
        for readings in ([draw[way][group] for draw in self._redrawn] for way in range(2)):
            unit, misfits = rms(prediction for _, prediction in readings) or 1.0, [misfit for misfit, _ in readings]
            biases.append((abs(mean(misfits)) / unit, stdev(misfits) / unit / len(misfits) ** 0.5))
        return max(biases, key=lambda bias: bias[0] - MARGIN * bias[1])


def _share(readings: list[tuple[float, float]]) -> float:
    misfit, predicted = (rms(side) for side in zip(*readings, strict=True))
    return misfit / predicted if predicted else float(misfit > 0)
