"""How far a node's backward is from the derivative for one of its operands: as recorded, and over fresh draws."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from math import inf
from statistics import mean, stdev
from typing import Any, NamedTuple

from torch import Tensor

from gradguard.constants import KERNEL_STEP, LONGEST_STEP, MARGIN, MOST_DRAWS, MOST_EXCUSED, ROUNDING_SAMPLES
from gradguard.measure.bench import Bench
from gradguard.measure.comparison import backward_steps
from gradguard.measure.directions import Direction
from gradguard.measure.groups import Group
from gradguard.measure.profile import Profile
from gradguard.measure.sweeps import Excuse, Reference, sweep
from gradguard.measurement import Kind
from gradguard.tape.evaluate import Evaluation, Pass
from gradguard.tape.schedule import Tap
from gradguard.tape.tape import Flow, Phase, Step, View
from gradguard.tensors import EPSILON, rms

Readings = dict[Group, tuple[float, float]]
"""For each group its imbalance, and what its backward predicts."""


class Bias(NamedTuple):
    size: float
    error: float
    spread: float
    """Of a single draw."""


class Average(NamedTuple):
    along: Bias
    across: Bias
    is_noise: bool
    """The gradient itself averages out."""

    def is_beyond(self, error_bars: float, allowed: float) -> bool:
        return not all(bias.size <= error_bars * bias.error + allowed for bias in (self.along, self.across))

    @property
    def is_slight(self) -> bool:
        """Small beside its noise. Draws that no pass can refresh, such as the length of a series, leave such a bias."""
        most = inf if self.is_noise else MOST_EXCUSED
        return all(bias.size <= min(MARGIN * bias.spread, most) for bias in (self.along, self.across))

    @property
    def bound(self) -> float:
        """The largest bias in size that the draws leave possible."""
        return self.along.size + MARGIN * self.along.error


def operands_of(bench: Bench, group: Group) -> list[int]:
    """The slots that it sends a gradient to."""
    tape = bench.tape
    edges = [group.edge] if group.edge else [edge for number in group.nodes for edge in tape.nodes[number].edges]
    inner = [edge for edge in edges if edge in tape.edges and (group.edge or edge[0] not in group.nodes)]
    return list(dict.fromkeys(tape.edges[edge].slot for edge in inner))


class OperandGaps:
    """Reads each group's imbalance for one of its operands, while the others are held."""

    def __init__(self, bench: Bench, reference: Reference, profile: Profile, slots: dict[Group, int]) -> None:
        self._bench, self._slots = bench, slots
        self._redrawn: list[tuple[Readings, Readings]] = []
        others = {
            g: Excuse(Kind.MEASURED, frozenset(operands_of(bench, g)) - {slot}) for g, slot in slots.items() if g.kernel
        }
        self._reference = replace(reference, excuses={**reference.excuses, **others})
        edges = (edge for edge, view in bench.tape.edges.items() if view.slot in slots.values())
        names = bench.in_order(bench.groups.behind_edges(edges))
        scalings = [profile.scaling(names, aligned=aligned) for aligned in (True, False, False, False)]
        self._directions = [profile.direction(scaling, signed=False) for scaling in scalings]

    def _read(self, direction: Direction, reference: Reference, **how: Any) -> Readings:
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

    @cached_property
    def _pushes(self) -> dict[int, Callable[[], tuple[View, Tensor]]]:
        """Each operand moves along its own gradient too. On the way to the weights, all but the noise may cancel."""
        bench, aligned, found = self._bench, self._directions[0], dict[int, tuple[View, Tensor]]()

        def take(flow: Flow, view: View, evaluation: Evaluation) -> None:
            gradient = evaluation.value(flow.gradient)
            length = (aligned.change * len(aligned.parts) / gradient.norm().square()).nan_to_num(0, 0, 0)
            found[view.slot] = view, gradient * length

        def tap(step: Step) -> Tap | None:
            if type(step) is not Flow or step.sender not in bench.groups.of_node or step.edge not in bench.tape.edges:
                return None
            view, given = bench.tape.edges[step.edge], step.gradient.layout
            is_operand = self._slots.get(bench.groups.of_node[step.sender]) == view.slot
            fits = view.layout is not None and given is not None and view.layout.shape == given.shape
            return Tap(partial(take, step, view), [step.gradient]) if is_operand and fits else None

        bench.run(backward_steps(bench, tap), Pass(self._reference.dtype), is_frugal=True)
        return {slot: partial(_copied, *push) for slot, push in found.items()}

    def averages(self, group: Group) -> Iterator[Average]:
        """Over more and more fresh draws."""
        count = ROUNDING_SAMPLES
        while count <= MOST_DRAWS:
            read = partial(self._read, reference=self._reference, redraws=self._outputs)
            for _ in range(len(self._redrawn), count):
                self._redrawn.append((read(self._directions[0], pushes=self._pushes), read(self._directions[1])))
            yield _average(*([draw[way][group] for draw in self._redrawn[:count]] for way in range(2)))
            count *= 2


def _copied(view: View, difference: Tensor) -> tuple[View, Tensor]:
    return view, difference.clone()


def _average(along: list[tuple[float, float]], across: list[tuple[float, float]]) -> Average:
    def bias(readings: list[tuple[float, float]], unit: float) -> Bias:
        misfits = [misfit / (unit or 1.0) for misfit, _ in readings]
        return Bias(abs(mean(misfits)), stdev(misfits) / len(misfits) ** 0.5, stdev(misfits))

    predictions = [predicted for _, predicted in along]
    predicted, true, spread = abs(mean(predictions)), abs(mean(map(sum, along))), stdev(predictions)
    return Average(
        bias(along, min(predicted, true) or predicted),  # as a share of a large prediction, any bias is below one
        bias(across, rms(predicted for _, predicted in across)),
        is_noise=predicted <= MARGIN * spread / len(along) ** 0.5,
    )


def _share(readings: list[tuple[float, float]]) -> float:
    misfit, predicted = (rms(side) for side in zip(*readings, strict=True))
    return misfit / predicted if predicted else float(misfit > 0)
