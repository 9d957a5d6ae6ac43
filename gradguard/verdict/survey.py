"""Test the gradients of many tensors at once, along directions in which each of them weighs the same."""

from collections.abc import Collection
from dataclasses import dataclass, field
from math import inf, isfinite
from statistics import median

from gradguard.probes.gaps import rms
from gradguard.probes.gauges import Gauge, Points
from gradguard.probes.profile import Profile, Scaling
from gradguard.verdict.standards import TARGET, TARGET_16_BIT, TOLERANCE, is_coarse

AGREEMENT = 3e-4
"""A misfit below this along two directions needs no error bar."""
AT_FIRST_SIGHT = 5e-5
"""Below this, one direction is enough. A 1% error at right angles to a gradient hides under it 4 times in 1,000."""
NEAR_MISS = 1e-3
"""The rounding of a float32 forward reaches this in a model with large logits, such as GPT-2."""
QUIET_STEP = 0.1
"""A quiet gradient may be all noise, as for a bias before BatchNorm. A shorter step keeps that out of a quick sweep."""
MOST_GROUPS = 48
"""Where tensors must be measured apart, at most this many groups of them are."""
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
        return self.misfit <= AGREEMENT and self.noise <= AGREEMENT

    @property
    def disagrees(self) -> bool:
        return isfinite(self.misfit) and self.misfit > max(AGREEMENT, 5 * self.noise)

    @property
    def resolution(self) -> float:
        return TOLERANCE if self.agrees else max(TOLERANCE, 3 * self.misfit, 3 * self.noise)

    @property
    def overall(self) -> float:
        """The resolution for a typical tensor."""
        return self.resolution / (median([w for w in self.scaling.weights.values() if w] or [1.0]))


@dataclass
class Survey:
    first: Sweep
    resolution: dict[str, float] = field(default_factory=dict)
    objection: Sweep | None = None
    """The sweep that disagreed, if one did."""
    worst: Sweep | None = None
    """Of the sweeps that resolved a tensor."""
    only_aligned: bool = False

    def take(self, sweep: Sweep, target: float) -> None:
        if sweep.disagrees:
            self.objection = sweep
        elif seen := {
            n: sweep.resolution / w for n, w in sweep.scaling.weights.items() if sweep.resolution <= target * w
        }:
            self.resolution.update(seen)
            self.worst = max(self.worst or sweep, sweep, key=lambda other: other.misfit)
            self.only_aligned |= sweep.scaling.aligned


def target_of(gauge: Gauge) -> float:
    return TARGET_16_BIT if is_coarse(max(gauge.epsilon, gauge.island_epsilon)) else TARGET


def in_groups(names: list[str]) -> list[list[str]]:
    size = -(-len(names) // MOST_GROUPS) or 1
    return [names[start : start + size] for start in range(0, len(names), size)]


def survey(
    gauge: Gauge, profile: Profile, *, quick: bool, null: Collection[str] = (), trusted: Collection[str] = ()
) -> Survey:
    """With ``quick``, any misfit is an objection, and no replays are spent on telling it from noise."""
    names, target = list(profile.gradients), target_of(gauge)
    result = Survey(_sweep(gauge, profile, names, first=True, quick=quick, trusted=trusted))
    result.take(result.first, target)

    def pending() -> list[str]:
        rest = [] if result.objection else [name for name in names if name not in result.resolution]
        return [name for name in rest if _worth_another_round(gauge, profile, name, null)]

    if (small := pending()) and gauge.wide and result.first.resolution <= target:
        sweep = _sweep(gauge, profile, small, quick=quick)
        if sweep.slope < 0.01 * sweep.misfit and all(map(profile.is_quiet, small)):
            return result  # the loss ignores them, so their gradients are rounding noise
        result.take(sweep, target)
    if not gauge.exact and not quick:
        # Along the gradient a small step changes the loss much more, most cleanly for a few tensors at a time.
        for split in (lambda loud: [loud] if len(loud) > 1 else []), in_groups:
            for group in split([name for name in pending() if not profile.is_quiet(name)]):
                if not result.objection:
                    result.take(_sweep(gauge, profile, group, aligned=True), target)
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


def _sweep(
    gauge: Gauge,
    profile: Profile,
    names: list[str],
    *,
    first: bool = False,
    quick: bool = False,
    aligned: bool = False,
    trusted: Collection[str] = (),
) -> Sweep:
    change = gauge.change(profile, names, aligned=aligned)
    cap = gauge.cap if first else max(gauge.cap, LATER_CAP)
    quiet, trusted = QUIET_STEP if quick else 1.0, trusted if first else set(names)

    def attempt(setting: tuple[float, float], points: Points, directions: int) -> Sweep:
        scaling = profile.scaling(names, change * setting[0], cap, aligned=aligned, quiet=quiet, trusted=trusted)
        return _read(gauge, profile, scaling, setting, points, directions)

    if gauge.wide and not aligned:
        sweep = attempt((1, 1), 1 if first else 2, 2)
        if sweep.agrees or quick:
            return sweep
    sweeps, directions = list[Sweep](), min(len(names), 3) if aligned else 2 if gauge.exact else 3
    for setting in gauge.ladder:
        sweep = attempt(setting, 4, directions)
        if sweep.disagrees and any(3 * other.resolution < sweep.misfit for other in sweeps):
            continue  # a fault shows at every step, but a staircase looks flat only to the shortest
        if sweep.disagrees or sweep.overall <= target_of(gauge):
            return sweep
        sweeps.append(sweep)
    return min(sweeps, key=lambda sweep: sweep.overall)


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
        if points < 4 and not abs(misfits[-1]) <= NEAR_MISS:
            break  # agreement is already out of reach
        if points < 4 and abs(misfits[0]) <= AT_FIRST_SIGHT:
            break
        if points == 4 and gauge.exact and abs(misfits[0]) > max(TOLERANCE, 1000 * errors[0]):
            break
    if points == 4 and rms(misfits) <= AT_FIRST_SIGHT and gauge.exact:
        errors = [0.0]  # on a kink the error bar is wide, but agreement this close is no accident
    if not all(map(isfinite, misfits + errors)):
        return Sweep(1e30 if points < 4 else inf, 0.0 if points < 4 else inf, inf, scaling, setting)
    return Sweep(rms(misfits), rms(errors), rms(slopes), scaling, setting)
