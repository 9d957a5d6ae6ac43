"""Each tensor's own gap: exactly, from a backward without the suspect code, or estimated from a few slopes."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from math import hypot, inf

from gradguard.constants import AGREEMENT, CLEARANCE, COARSE_TARGET, DIRECTIONS, MARGIN, MOST_GROUPS
from gradguard.measurement import Gap, Link, Measurement, Probe, Question, Standard, Weight
from gradguard.methods.balance import Balance
from gradguard.methods.bench import Bench
from gradguard.methods.comparison import with_recalled_rounding
from gradguard.methods.gaps import exact_gaps
from gradguard.methods.joint import shared_out, standard_of
from gradguard.methods.profile import Profile
from gradguard.methods.readers import Reading, SlopeReader, Stencil
from gradguard.methods.steps import SETTINGS, scaling_for
from gradguard.replay.replay import ReplayError
from gradguard.tensors import rms


def in_groups(names: list[str]) -> list[list[str]]:
    size = -(-len(names) // MOST_GROUPS) or 1
    return [names[start : start + size] for start in range(0, len(names), size)]


def by_repair(bench: Bench, question: Question) -> Iterator[Measurement]:
    """Autograd differentiates the suspects' forward itself. How well that fits the differences is the error bar."""
    replay, reference = bench.replay, question.reference
    suspects, reader = frozenset(bench.imbalances(reference, question.tensors).sites), bench.quickest_reader(reference)
    plan = replace(reader.plan, repaired=suspects)
    with suppress(ReplayError):  # autograd cannot differentiate every forward
        if isinstance(reader, Balance):
            reader = Balance(replay, plan, bench.excuses, spare_kernels=reference.spares_kernels)
        truth = reader.gradients if isinstance(reader, Balance) else replay.run(replace(plan, backward=True)).gradients
        profile, tested = Profile(replay, truth), bench.backward(reference).gradients
        scaling, count = (
            scaling_for(reader, profile, question.tensors, question.null),
            2 if reader.exact else DIRECTIONS,
        )
        misfits: list[float] = []
        while len(misfits) < count and rms(misfits) <= COARSE_TARGET * scaling.change:  # beyond that it is no repair
            misfits.append(reader.misfit(profile.direction(scaling), Stencil.CENTRAL, truth).slope)
        fit = shared_out(Reading(rms(misfits) * MARGIN ** (DIRECTIONS / len(misfits) - 1), 0.0), profile, scaling)
        gaps = exact_gaps(tested, truth, replay.peers)
        bench.compared[Link.RULE, reference] = tested, truth
        gaps = {name: replace(gaps[name], error=fit[name].size, yardstick=fit[name].yardstick) for name in fit}
        yield Measurement(question, gaps, Probe.EXACT, Weight.PROOF, standard_of(reader))


def by_slopes(bench: Bench, question: Question) -> Iterator[Measurement]:
    profile, reader = bench.profile(question.link, question.reference), bench.quickest_reader(question.reference)
    reader.measure_noise()
    standard, groups = standard_of(reader), in_groups(list(question.tensors))
    for group in groups:
        few = reader.wide and len(groups) > MOST_GROUPS / DIRECTIONS
        gaps = estimate_gaps(reader, profile, group, 2 if few else DIRECTIONS, question.null)
        if question.link is Link.WHOLE and not question.reference.compiled:  # the real gradient has its rounding too
            standard = max(bench.standard, Standard.at(reader.kernel_epsilon))
            gaps = with_recalled_rounding(bench, gaps)
        yield Measurement(question, gaps, Probe.APART, Weight.PROOF, standard)


def estimate_gaps(
    reader: SlopeReader,
    profile: Profile,
    names: Collection[str],
    directions: int,
    null: Collection[str] = (),
    *,
    with_error: bool = True,
) -> dict[str, Gap]:
    """The gap of the tensors ``names`` together, each scaled to a gradient of length one.

    One slope along the gradient gives the part of the truth that lies along it. Random slopes give the rest.
    """
    stencil = Stencil.WITH_ERROR if with_error or not reader.wide else Stencil.ONE_SIDED
    along, along_error, setting = _along(reader, profile, [name for name in names if name not in null], stencil)
    scaling = scaling_for(reader, profile, names, null, setting)
    unit = scaling.change * len(names) ** 0.5
    slopes, rest, errors = list[float](), list[float](), list[float]()
    for _ in range(directions):
        direction = profile.direction(scaling)
        clean = with_error and reader.exact and errors and rms(errors) <= AGREEMENT * rms(slopes)
        slope, error = reader.read(direction, Stencil.CENTRAL if clean else stencil)
        slopes.append(slope / unit)
        rest.append((slope - along * reader.replay.peers.total(direction.dot(profile.gradients))) / unit)
        errors += [] if clean else [error / unit]

    length = rms(step * profile.norm[name] / scaling.change for name, step in scaling.steps.items())
    across, across_error = rms(rest), rms(errors)
    if along and across <= MARGIN * across_error:  # lost in noise, so only the slope along the gradient speaks
        across = across_error = 0.0
    size, true = hypot((1 - along) * length, across), hypot(along * length, across)
    error = hypot(along_error * length, across_error)
    crooked = rms(slopes) <= MARGIN * rms(errors) if reader.exact else true <= MARGIN * error
    if crooked and rms(errors) * unit > CLEARANCE**0.5 * reader.digit:
        error = inf  # the loss moved, and not along a line: a chaotic one does that at any step
    spread = across * across / size / (2 * directions) ** 0.5 if size else 0.0
    gaps = {}
    for name, step in scaling.steps.items():
        scale = scaling.change / step
        gap = Gap(scale * size, scale * length, scale * true, float(along), scale * error)
        idle = name in null or not profile.norm[name]
        gaps[name] = replace(gap, spread=scale * (size if len(names) > 1 else spread), yardstick=scale * idle)
    return gaps


def _along(reader: SlopeReader, profile: Profile, names: Collection[str], stencil: Stencil) -> tuple[float, float, int]:
    """The true slope along the gradients as a multiple of backprop's, at whichever step gives the least error."""
    readings = []
    for setting in SETTINGS:
        scaling = scaling_for(reader, profile, names, (), setting, aligned=True)
        if expected := sum(step * profile.norm[name] for name, step in scaling.steps.items()):
            slope, error = reader.read(profile.direction(scaling, signed=False), stencil)
            readings.append((slope / expected, error / expected, setting))
            if MARGIN * error < standard_of(reader).tolerance * expected:
                break
    return min(readings, key=lambda reading: reading[1], default=(0.0, 0.0, SETTINGS[0]))
