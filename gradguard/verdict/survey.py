"""Test the gradients of many tensors at once, along directions in which each of them weighs the same."""

from collections.abc import Collection
from dataclasses import dataclass, field
from math import inf, isfinite

from gradguard.probes.gaps import rms
from gradguard.probes.gauges import Gauge, Points
from gradguard.probes.profile import Profile, Scaling
from gradguard.verdict.case import TARGET, TARGET_16_BIT, TOLERANCE, is_coarse

AGREEMENT = 3e-4
"""A misfit below this needs no error bar. Two directions hide a 1% fault under it about once in a thousand checks."""
LATER_CAP = 1e-2
"""Tensors with small gradients get further rounds of their own, in which they may move this share of their size."""


@dataclass(frozen=True)
class Sweep:
    """In units of one tensor's gradient."""

    misfit: float
    noise: float
    slope: float
    scaling: Scaling
    setting: tuple[float, float] = (1.0, 1.0)

    @property
    def agrees(self) -> bool:
        return self.misfit <= AGREEMENT

    @property
    def disagrees(self) -> bool:
        return isfinite(self.misfit) and self.misfit > max(AGREEMENT, 5 * self.noise)

    @property
    def resolution(self) -> float:
        return TOLERANCE if self.agrees else max(TOLERANCE, 3 * self.misfit, 3 * self.noise)


@dataclass
class Survey:
    first: Sweep
    resolution: dict[str, float] = field(default_factory=dict)
    objection: Sweep | None = None
    """The sweep that disagreed, if one did."""
    null: list[str] = field(default_factory=list)
    only_aligned: bool = False


def target_of(gauge: Gauge) -> float:
    return TARGET_16_BIT if is_coarse(max(gauge.epsilon, gauge.island_epsilon)) else TARGET


def survey(gauge: Gauge, profile: Profile, *, quick: bool, null: Collection[str] = ()) -> Survey:
    """With ``quick``, any misfit is an objection, and no replays are spent on telling it from noise."""
    names, target = list(profile.gradients), target_of(gauge)
    result: Survey | None = None
    pending, aligned = names, False
    for _ in range(6):
        first = result is None
        sweep = _sweep(gauge, profile, pending, first=first, quick=quick, aligned=aligned)
        result = result or Survey(sweep)
        if not first and sweep.slope < 0.01 * sweep.misfit and all(map(profile.is_quiet, pending)):
            result.null = pending  # the loss ignores them, so their gradients are rounding noise
            break
        if sweep.disagrees:
            result.objection = sweep
            break
        seen = {n: sweep.resolution / w for n, w in sweep.scaling.weights.items() if sweep.resolution <= target * w}
        result.resolution.update(seen)
        result.only_aligned |= aligned and bool(seen)
        pending = [n for n in pending if n not in seen and _worth_another_round(gauge, profile, n, null)]
        if not pending or (not seen and (aligned or gauge.exact) and not first):
            break
        aligned = aligned or (not gauge.exact and not sweep.agrees and (not seen or not first))
    assert result is not None
    return result


def _worth_another_round(gauge: Gauge, profile: Profile, name: str, null: Collection[str]) -> bool:
    if not profile.is_quiet(name):
        return True
    reach = profile.norm[name] * profile.size[name] * LATER_CAP
    return (
        gauge.wide
        and name not in null
        and reach > 1e4 * gauge.epsilon * abs(gauge.loss)
        and reach > 1e-12 * profile.typical(name)
    )


def _sweep(gauge: Gauge, profile: Profile, names: list[str], *, first: bool, quick: bool, aligned: bool) -> Sweep:
    change = gauge.change(profile, names, aligned=aligned)
    cap = gauge.cap if first else max(gauge.cap, LATER_CAP)

    def attempt(setting: tuple[float, float], points: Points, directions: int) -> Sweep:
        scaling = profile.scaling(names, change * setting[0], cap, aligned=aligned, floor=first)
        return _read(gauge, profile, scaling, setting, points, directions)

    if gauge.wide and not aligned:
        sweep = attempt((1, 1), 1 if first else 2, 2)
        if sweep.agrees or quick:
            return sweep
    sweeps = []
    for setting in gauge.ladder:
        sweeps.append(attempt(setting, 4, 2 if gauge.exact else 4))
        if sweeps[-1].disagrees or sweeps[-1].resolution <= target_of(gauge) / 2:
            return sweeps[-1]
    return min(sweeps, key=lambda sweep: sweep.resolution / (rms(sweep.scaling.weights.values()) or 1))


def _read(
    gauge: Gauge, profile: Profile, scaling: Scaling, setting: tuple[float, float], points: Points, directions: int
) -> Sweep:
    misfits, errors, slopes = [], [], []
    for _ in range(directions):
        direction = profile.direction(scaling)
        reading = gauge.read(direction, points, setting[1])
        misfits.append((reading.slope - gauge.predict(direction, profile)) / scaling.change)
        errors.append(reading.error / scaling.change)
        slopes.append(reading.slope / scaling.change)
        if points < 4 and not abs(misfits[-1]) <= AGREEMENT * directions**0.5:
            break  # agreement is already out of reach
    if not all(map(isfinite, misfits + errors)):
        return Sweep(1e30 if points < 4 else inf, 0.0 if points < 4 else inf, inf, scaling, setting)
    return Sweep(rms(misfits), rms(errors), rms(slopes), scaling, setting)
