"""Stage 3: each tensor's own gap, less what is excused, with an error bar. One confirmed tensor is a verdict."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from math import hypot, inf, isfinite

import torch
from torch import Tensor

from gradguard.constants import AGREEMENT, DIRECTIONS, MARGIN, TOLERANCE
from gradguard.measure.bench import Bench
from gradguard.measure.directions import Direction
from gradguard.measure.findings import differs
from gradguard.measure.gaps import exact_gaps
from gradguard.measure.nodes import Inspection
from gradguard.measure.profile import Profile, in_groups
from gradguard.measure.screen import pooled
from gradguard.measure.sweeps import Reference, sweep
from gradguard.measurement import Gap, Link, Measurement, Probe
from gradguard.replay.replay import ReplayError
from gradguard.step.capture import Gradients
from gradguard.tape.evaluate import Evaluation, Pass
from gradguard.tape.memory import Memory
from gradguard.tape.schedule import Tap
from gradguard.tape.tape import Launch, Phase
from gradguard.tensors import rms, widening

Slopes = Callable[[Direction], tuple[float, float, float]]
"""Gives the slope, what backprop predicts of it, and the error of their difference."""


def with_error_bars(
    bench: Bench, inspection: Inspection, profile: Profile, names: Collection[str], norms: dict[str, float]
) -> Measurement:
    """All these tensors together. The inspection's own reading counts, if it was of the same ones."""
    reference, known = inspection.reference, [inspection] * (list(names) == list(inspection.direction.parts))

    def misfit(direction: Direction) -> tuple[float, float]:
        reading = known[0].reading if known else sweep(bench, reference, direction)
        norms.update(reading.norms)
        if known:
            return reading.misfit, known.pop().error
        return reading.misfit, abs(
            sweep(bench, reference, direction, disturbed=True).misfit - reading.misfit
        ) + direction.rounding

    return pooled(Link.RULE, profile, profile.scaling(names), misfit)


def true_gradients(bench: Bench, inspection: Inspection) -> Gradients | None:
    """Autograd differentiates the tape's forward itself, which has none of the user's backward code."""
    tape, reference, found = bench.tape, inspection.reference, dict[str, Tensor | None].fromkeys(bench.names)
    is_launched = any(type(call.op) is Launch for call in bench.dataflow.to_the_loss) or any(
        k.opaque for k in tape.kernels
    )
    if not bench.is_small or bench.peers.size > 1 or reference.excuses or is_launched:
        return None
    wider, sampled = widening(reference.dtype), {slot: w for slot, w in tape.weights.items() if w[0] in found}
    leaves = {
        slot: tape.inputs[slot].to(wider.get(view.dtype, view.dtype), copy=True) for slot, (_, view) in sampled.items()
    }

    def differentiate(evaluation: Evaluation) -> None:
        loss = evaluation.value(tape.loss).sum() * bench.replay.scale  # type: ignore[arg-type]
        gradients = torch.autograd.grad(loss, list(leaves.values()), allow_unused=True) if loss.requires_grad else ()
        for (slot, (name, view)), gradient in zip(sampled.items(), gradients, strict=False):
            if gradient is not None:
                whole = Memory({slot: gradient.to_dense().contiguous()}).read(view)
                found[name] = whole if (earlier := found[name]) is None else earlier + whole

    inputs = {slot: leaf.requires_grad_() for slot, leaf in leaves.items()}
    terms = Pass(
        reference.dtype,
        free_branches=reference.free_branches,
        inputs=inputs,
        held=reference.held,
        is_differentiable=True,
    )
    try:
        bench.run([*tape.calls(Phase.FORWARD), Tap(differentiate, [tape.loss])], terms)  # type: ignore[list-item]
    except ReplayError:  # autograd cannot differentiate every operator
        return None
    return found


def against(truth: Gradients, bench: Bench, inspection: Inspection, profile: Profile) -> Measurement | None:
    """How well the true gradients fit the differences is the error bar. None if they do not fit."""
    direction, reading = inspection.direction, inspection.reading
    misfit = max(abs(reading.slope - direction.dot(truth)), inspection.error) / direction.change
    if not misfit <= AGREEMENT / MARGIN:
        return None
    tested = {name: reading.gradients.get(name) for name in direction.parts}
    gaps = exact_gaps(tested, truth, bench.peers)
    units = {name: profile.yardstick(name) for name in gaps}
    gaps = {
        name: replace(gap, error=MARGIN * misfit * units[name], yardstick=units[name]) for name, gap in gaps.items()
    }
    return Measurement(Link.RULE, gaps, Probe.EXACT, is_confirmed=True)


def each_apart(
    bench: Bench, inspection: Inspection, profile: Profile, joint: Measurement, norms: dict[str, float]
) -> Iterator[Measurement]:
    """From a few slopes each, nearest to the suspects first. In a large step the first fault ends it."""
    names, first = list(joint.gaps), next(iter(joint.gaps.values()))
    noise = first.error / first.yardstick
    nearest = [name for name in bench.peers.union(bench.groups.behind(inspection.suspects)) if name in joint.gaps]
    others = [name for name in names if name not in set(nearest)]
    yield from _by_slopes(bench, inspection.reference, profile, nearest or others, noise)
    if nearest and others and bench.is_small:
        yield (bystanders := with_error_bars(bench, inspection, profile, others, norms))
        yield from _by_slopes(bench, inspection.reference, profile, others if differs(bystanders) else [], noise)


def _by_slopes(
    bench: Bench, reference: Reference, profile: Profile, names: list[str], noise: float
) -> Iterator[Measurement]:
    def slopes(direction: Direction) -> tuple[float, float, float]:
        found = read(reference, direction)
        # Along some directions a held clamp passes on a value that the next operator cannot take.
        return found if isfinite(sum(found)) else read(replace(reference, free_branches=True), direction)

    def read(reference: Reference, direction: Direction) -> tuple[float, float, float]:
        reading, error = sweep(bench, reference, direction), noise * direction.change
        if _is_aligned(direction) and MARGIN * noise > TOLERANCE:  # its error is mostly far smaller, and not always
            error = abs(sweep(bench, reference, direction, disturbed=True).misfit - reading.misfit)
        return reading.slope, reading.predicted, error + direction.rounding

    groups = (
        in_groups(names) if bench.is_small else [[name] for name in names[:DIRECTIONS]] + in_groups(names[DIRECTIONS:])
    )
    for group in groups:
        is_cheap = bench.is_small and len(groups) <= 12 and bench.peers.size == 1
        gaps = estimate_gaps(slopes, profile, group, DIRECTIONS if is_cheap else 2 * bench.is_small or 1)
        yield (found := Measurement(Link.RULE, gaps, Probe.APART, is_confirmed=True))
        if differs(found) and not bench.is_small:
            return


def _is_aligned(direction: Direction) -> bool:
    return any(hasattr(part, "gradient") for part in direction.parts.values())


def estimate_gaps(slopes: Slopes, profile: Profile, names: Collection[str], directions: int) -> dict[str, Gap]:
    """The gap of the tensors ``names`` together, each scaled to a gradient of length one.

    One slope along the gradient gives the part of the truth that lies along it. Random slopes give the rest.
    """
    along = along_error = 0.0
    if (aligned := profile.scaling(names, aligned=True)).steps:
        slope, predicted, error = slopes(profile.direction(aligned, signed=False))
        along, along_error = (slope / predicted, error / abs(predicted)) if predicted else (0.0, 0.0)
    scaling = profile.scaling(names)
    readings = [slopes(profile.direction(scaling)) for _ in range(directions)]
    if not aligned.steps and any(predicted for _, predicted, _ in readings):
        along = sum(slope * predicted for slope, predicted, _ in readings) / sum(p * p for _, p, _ in readings)
    unit = scaling.change * len(names) ** 0.5
    across = rms(slope - along * predicted for slope, predicted, _ in readings) / unit
    across_error = rms(error for _, _, error in readings) / unit
    length = rms(profile.norm[name] / profile.yardstick(name) for name in names)
    if along_error and along and across <= MARGIN * across_error:  # only the slope along the gradient speaks
        across = across_error = 0.0
    size, true = hypot((1 - along) * length, across), hypot(along * length, across)
    error = hypot(along_error * length, across_error) if size == size else inf
    spread = across * across / size / (2 * directions) ** 0.5 if size else 0.0
    gaps = {}
    for name in names:
        scale, is_idle = profile.yardstick(name), name in profile.idle or not profile.norm[name]
        gap = Gap(scale * size, scale * length, scale * true, float(along), scale * error)
        gaps[name] = replace(gap, spread=scale * (size if len(names) > 1 else spread), yardstick=scale * is_idle)
    return gaps
