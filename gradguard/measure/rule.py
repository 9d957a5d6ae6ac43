"""Stages 1 to 3 for the tape's own backward. Only the search for an error bar tries another dtype."""

from collections.abc import Iterator
from dataclasses import replace
from math import isclose

import torch

from gradguard.constants import MARGIN, STEP_RATIO
from gradguard.errors import Abort
from gradguard.measure.bench import Bench
from gradguard.measure.confirm import against, each_apart, true_gradients, with_error_bars
from gradguard.measure.directions import Direction
from gradguard.measure.findings import differs, findings_of, is_settled
from gradguard.measure.kernels.opaque import Alone
from gradguard.measure.nodes import Inspection, inspect
from gradguard.measure.profile import Profile, Scaling
from gradguard.measure.record import Record
from gradguard.measure.screen import screen
from gradguard.measurement import Gap, Link, Measurement


def check_the_rule(state: Record, profile: Profile, names: list[str], norms: dict[str, float], alone: Alone) -> None:
    assert state.reference is not None
    state.reference, found, state.missed = screen(state.bench, state.reference, profile, names, norms)
    state.found += found
    if not all(map(is_settled, found)):
        inspect_and_confirm(state, profile, names, norms, alone)


def inspect_and_confirm(
    state: Record, profile: Profile, names: list[str], norms: dict[str, float], alone: Alone
) -> None:
    for band in profile.bands(names):
        inspection, joint = _best_attempt(state, profile, band, norms)
        state.inspections.append(inspection)
        state.reference = (
            replace(inspection.reference, stride=1.0, is_careful=False)
            if not differs(joint) or not state.has_fault
            else state.reference
        )
        state.found += [*inspection.excused, joint]
        if not is_settled(joint):
            state.found += [m for m in alone.suspicions if not differs(joint) and not set(band).isdisjoint(m.gaps)]
        if any(finding.is_suspect for finding in findings_of(joint).values()):
            _confirm(state, inspection, profile, joint, norms)
        if state.has_fault and not state.bench.is_small:
            state.is_partial = True
            return


def _best_attempt(
    state: Record, profile: Profile, band: list[str], norms: dict[str, float]
) -> tuple[Inspection, Measurement]:
    bench, reference, attempts = state.bench, state.reference, list[tuple[Inspection, Measurement]]()
    assert reference is not None
    excused = []
    for variant in _variants(bench, attempts):
        careful = replace(reference, is_careful=True, **variant)  # type: ignore[arg-type]
        inspection = inspect(bench, careful, profile, _direction_for(state, profile.scaling(band), profile))
        excused += inspection.excused
        inspection = replace(inspection, excused=list(excused))
        reference = replace(inspection.reference, stride=1.0, free_branches=False)
        joint = with_error_bars(bench, inspection, profile, band, norms)
        # A fault is the same at any step. A gap that has grown with it is curvature.
        if careful.stride > 1 and _gap(joint).size > min(_width(each, MARGIN) for _, each in attempts):
            continue
        attempts.append((inspection, joint))
        # In float32, a built-in's imbalance may be its rounding.
        is_users = bench.peers.any(inspection.has_users_code) and not bench.peers.any(inspection.has_built_ins)
        is_certain = inspection.reference.dtype == bench.widest or is_users
        if is_settled(joint) or (differs(joint) and is_certain):
            return attempts[-1]
    return min(attempts, key=lambda attempt: _width(attempt[1]))


def _variants(bench: Bench, attempts: list[tuple[Inspection, Measurement]]) -> Iterator[dict[str, object]]:
    """Each follows from the attempts so far. A kernel's step goes the way in which its error bar narrows."""
    if not (bench.is_small or bench.wide == bench.widest):
        yield {"dtype": bench.wide}
    yield {"dtype": bench.widest}
    if bench.has_opaque_kernels or bench.widest != torch.float64:
        yield {"dtype": bench.widest, "stride": 1 / STEP_RATIO}
        usual, shorter = (_width(joint) for _, joint in attempts[-2:])
        yield {"dtype": bench.widest, "stride": STEP_RATIO ** (-2 if shorter < usual / 2 else 2)}
    # A held clamp may pass on a value that the next operator cannot take.
    yield {"dtype": bench.widest, "free_branches": True}


def _direction_for(state: Record, scaling: Scaling, profile: Profile) -> Direction:
    """The one that has missed. A fresh one might happen to lie across the fault, and clear it."""
    missed, steps = state.missed, scaling.steps
    if missed is None or list(missed.parts) != list(steps):
        return profile.direction(scaling)
    is_alike = all(isclose(abs(part.step), steps[name], rel_tol=0.1) for name, part in missed.parts.items())
    return missed if is_alike else profile.direction(scaling)


def _gap(joint: Measurement) -> Gap:
    return next(iter(joint.gaps.values()))


def _width(joint: Measurement, error_bars: float = 1) -> float:
    return width if (width := _gap(joint).size + error_bars * _gap(joint).error) == width else float("inf")


def _confirm(
    state: Record, inspection: Inspection, profile: Profile, joint: Measurement, norms: dict[str, float]
) -> None:
    bench = state.bench
    is_builtin = not bench.peers.any(inspection.has_users_code)
    if is_builtin and not bench.is_coarse and not bench.repeats(inspection.reading.loss, bench.tape.loss_value):
        raise Abort("the loss has a different value in float64, as when a sigmoid saturates before a logarithm.")
    truth = true_gradients(bench, inspection)
    if truth is not None and (exact := against(truth, bench, inspection, profile)) is not None:
        state.found.append(exact)
        earlier = state.sides.get(Link.RULE, ({}, {}))
        tested = {name: inspection.reading.gradients.get(name) for name in exact.gaps}
        state.sides[Link.RULE] = {**earlier[0], **tested}, {**earlier[1], **truth}
    else:
        for measurement in each_apart(bench, inspection, profile, joint, norms):
            state.found.append(measurement)
