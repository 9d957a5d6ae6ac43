"""Stage 1: many tensors at once, along a direction in which each of them weighs the same. This can only agree."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import NamedTuple

import torch
from torch import Tensor

from gradguard.constants import DIRECTIONS, FLOAT32_NOISE, MARGIN
from gradguard.measure.bench import Bench
from gradguard.measure.directions import Direction
from gradguard.measure.findings import agreement, differs, is_settled
from gradguard.measure.profile import Profile, Scaling
from gradguard.measure.sweeps import Reference, sweep
from gradguard.measurement import FINE, Link, Measurement, Probe, Standard
from gradguard.report import Site
from gradguard.tensors import rms

Misfit = Callable[[Direction], tuple[float, float]]
"""Gives how far the slope lies from the prediction, and the error of that."""


def pooled(link: Link, profile: Profile, scaling: Scaling, misfit: Misfit, standard: Standard = FINE) -> Measurement:
    """Fresh directions are taken for as long as they may settle the matter."""
    misfits, errors = list[float](), list[float]()
    while True:
        size, error = misfit(profile.direction(scaling))
        misfits.append(size)
        errors.append(error)
        gaps = profile.shared_out(rms(misfits), rms(errors), scaling)
        found = Measurement(link, gaps, Probe.ALONG if scaling.aligned else Probe.RANDOM, False, standard, len(misfits))
        size, error = rms(misfits), rms(errors)
        is_blurred = not MARGIN * error <= standard.target * scaling.change and not size > MARGIN * error
        at_best = size * (len(misfits) / DIRECTIONS) ** 0.5
        may_agree = link is Link.WHOLE and at_best <= agreement(link, DIRECTIONS) * scaling.change
        is_off = differs(found) and not may_agree
        if is_settled(found) or is_off or is_blurred or len(misfits) == DIRECTIONS or size != size:
            return found


def cut_choices(bench: Bench) -> list[frozenset[Site]]:
    """Which cuts to hold, likeliest first. If all agree with few held, the others change nothing."""
    known = bench.exempt_cuts.union(site for site in bench.reported_cuts if bench.hints.cuts.get(site))
    return list(dict.fromkeys((known, bench.exempt_cuts.union(bench.reported_cuts), bench.exempt_cuts)))


class Screened(NamedTuple):
    reference: Reference
    found: list[Measurement]
    """Unless all agree, only the measurement that does not."""
    missed: Direction | None = None
    """The direction along which that was furthest off."""


def screen(
    bench: Bench, reference: Reference, profile: Profile, names: Collection[str], norms: dict[str, float]
) -> Screened:
    """In the step's own dtypes the real gradient is tested, and else the tape's, whose norms go into ``norms``."""
    bands: list[tuple[Measurement, Direction]] = []
    for held in cut_choices(bench):
        bands = list(_bands(bench, choice := replace(reference, held=held), profile, names, norms))
        if all(is_settled(found) for found, _ in bands):
            return Screened(choice, [found for found, _ in bands])
    found, direction = bands[-1]
    return Screened(replace(reference, held=bench.exempt_cuts.union(bench.reported_cuts)), [found], direction)


def _bands(
    bench: Bench, reference: Reference, profile: Profile, names: Collection[str], norms: dict[str, float]
) -> Iterator[tuple[Measurement, Direction]]:
    def of_the_real_gradient(direction: Direction) -> tuple[float, float]:
        reading = sweep(bench, reference, direction, backward=False)
        misfit = reading.slope - bench.peers.total(direction.dot(profile.gradients))
        return misfit if bench.repeats(reading.loss, bench.tape.loss_value) else float("nan"), 0.0

    def of_the_rule(direction: Direction) -> tuple[float, float]:
        error = FLOAT32_NOISE * direction.change * (reference.dtype == torch.float32)
        is_known = bench.peers.size == 1 and bool(kept) and all(name in norms for name in direction.parts)
        if is_known or (bench.peers.size == 1 and _has_no_gradient(profile, reference, direction.parts)):
            slope = sweep(bench, reference, direction, backward=False).slope
            if is_known or not slope:
                return slope - direction.dot(kept) * is_known, error
        keeps = bench.has_few_trained_entries and not reference.excuses
        norms.update((reading := sweep(bench, reference, direction, keeps_gradients=keeps)).norms)
        kept.update(reading.gradients)
        return reading.misfit, error

    kept: dict[str, Tensor] = {}
    link, misfit = (Link.WHOLE, of_the_real_gradient) if reference.dtype is None else (Link.RULE, of_the_rule)
    for band in profile.bands(names):
        is_idle = _has_no_gradient(profile, reference, band)
        is_unused = is_idle and not bench.in_order(bench.dataflow.behind(filter(None, [bench.tape.loss])), band)
        tried: list[tuple[float, Direction]] = []
        noted = partial(_noted, (lambda _: (0.0, 0.0)) if is_unused else misfit, tried)
        found = pooled(link, profile, profile.scaling(band), noted)
        yield found, max(tried, key=itemgetter(0))[1]
        if not is_settled(found):
            return


def _noted(misfit: Misfit, tried: list[tuple[float, Direction]], direction: Direction) -> tuple[float, float]:
    size, error = misfit(direction)
    tried.append((abs(size), direction))
    return size, error


def _has_no_gradient(profile: Profile, reference: Reference, names: Collection[str]) -> bool:
    return not (reference.excuses or any(profile.norm[name] for name in names))
