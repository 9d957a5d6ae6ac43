"""How far a node's backward is from the derivative for one of its operands: as recorded, and over fresh draws."""

from dataclasses import replace
from functools import cached_property, partial
from statistics import mean, stdev
from typing import Any

from torch import Tensor

from gradguard.constants import KERNEL_STEP, LONGEST_STEP, MARGIN, MOST_DRAWS, MOST_EXCUSED, ROUNDING_SAMPLES
from gradguard.measure.bench import Bench
from gradguard.measure.directions import Direction
from gradguard.measure.groups import Group
from gradguard.measure.profile import Profile
from gradguard.measure.sweeps import Excuse, Reference, sweep
from gradguard.measurement import Kind
from gradguard.tape.evaluate import Evaluation, Pass
from gradguard.tape.schedule import Tap
from gradguard.tape.tape import Phase, View
from gradguard.tensors import EPSILON, rms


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
        others = {
            g: Excuse(Kind.MEASURED, frozenset(operands_of(bench, g)) - {slot}) for g, slot in slots.items() if g.kernel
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

    def draw_more(self) -> bool:
        """Doubles the draws, which narrows the error bars. False if there are enough of them."""
        count = len(self._redrawn)
        self._redrawn.extend(self._draws(count) if count < MOST_DRAWS else ())
        return count < MOST_DRAWS

    def is_all_noise(self, group: Group) -> bool:
        """The gradient averages out, and so does its gap."""
        bias, error = self._bias(group)
        is_drawn = stdev(draw[0][group][1] for draw in self._redrawn) > 0
        return is_drawn and self.on_average(group) is None and bias <= 2 * MARGIN * error

    @cached_property
    def _redrawn(self) -> list[list[dict[Group, tuple[float, float]]]]:
        return self._draws(ROUNDING_SAMPLES)

    def _draws(self, count: int) -> list[list[dict[Group, tuple[float, float]]]]:
        read = partial(self._read, reference=self._reference, redraws=self._outputs)
        return [[read(direction) for direction in self._directions[:2]] for _ in range(count)]

    def _bias(self, group: Group) -> tuple[float, float]:
        biases = []
        for readings in ([draw[way][group] for draw in self._redrawn] for way in range(2)):
            unit, misfits = rms(prediction for _, prediction in readings) or 1.0, [misfit for misfit, _ in readings]
            biases.append((abs(mean(misfits)) / unit, stdev(misfits) / unit / len(misfits) ** 0.5))
        return max(biases, key=lambda bias: bias[0] - MARGIN * bias[1])


def _share(readings: list[tuple[float, float]]) -> float:
    misfit, predicted = (rms(side) for side in zip(*readings, strict=True))
    return misfit / predicted if predicted else float(misfit > 0)
