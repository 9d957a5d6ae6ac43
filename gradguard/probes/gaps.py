"""How far one tensor's gradient lies from the true one: exactly, or estimated from a few slopes."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from math import hypot

import torch

from gradguard.probes.gauges import Gauge, Points
from gradguard.probes.profile import Profile
from gradguard.report import Distance
from gradguard.step.capture import Gradients
from gradguard.step.peers import Peers
from gradguard.tensors import real_entries, to_floats, widest_dtype


def rms(values: Iterable[float]) -> float:
    listed = list(values)
    return float(hypot(*listed) / len(listed) ** 0.5) if listed else 0.0


@dataclass(frozen=True)
class Gap:
    """Backprop ``g`` against the truth ``n``."""

    size: float
    """``‖g − n‖``"""
    backprop: float
    true: float
    along: float
    """The multiple of ``g`` that comes closest to ``n``."""
    error: float = 0.0
    """The uncertainty of ``size`` from the measurement."""
    spread: float = 0.0
    """Its uncertainty from looking along only a few directions."""

    @property
    def distance(self) -> Distance:
        total = self.backprop + self.true
        return Distance(self.size / total, hypot(self.error, self.spread) / total) if total else Distance(0.0, 0.0)

    @property
    def excess(self) -> float:
        """How much longer or shorter ``g`` is than ``n``, along ``n``."""
        return abs(self.along * self.backprop**2 / self.true - self.true) if self.true else self.size

    @property
    def across(self) -> float:
        """The share of ``n`` that is at right angles to ``g``."""
        return float(max(0.0, 1 - (self.along * self.backprop / self.true) ** 2) ** 0.5) if self.true else 0.0


def exact_gaps(backprop: Gradients, truth: Gradients, peers: Peers) -> dict[str, Gap]:
    sums = []
    for name, gradient in backprop.items():
        pair = [None if t is None else real_entries(t).to(widest_dtype(t.device)) for t in (gradient, truth[name])]
        present = next((entries for entries in pair if entries is not None), torch.zeros(1))
        g, n = (torch.zeros_like(present) if entries is None else entries for entries in pair)
        difference = g - n
        sums += [difference.dot(difference), g.dot(g), n.dot(n), g.dot(n)]
    totals = iter(peers.sum(to_floats(sums)))
    return {
        name: Gap(apart**0.5, gg**0.5, nn**0.5, gn / gg if gg else 0.0)
        for name, apart, gg, nn, gn in zip(backprop, totals, totals, totals, totals, strict=True)
    }


def _along(
    gauge: Gauge, profile: Profile, names: Collection[str], points: Points, settings: list[tuple[float, float]]
) -> tuple[float, float]:
    """The true slope along the gradients as a multiple of backprop's, at whichever step gives the least error."""
    readings = []
    for factor, stride in settings:
        change = factor * gauge.change(profile, names, aligned=True)
        scaling = profile.scaling(names, change, gauge.cap, aligned=True)
        if expected := sum(scaling.weights.values()) * change:
            slope, error = gauge.read(profile.direction(scaling, signed=False), points, stride)
            readings.append((slope / expected, error / expected))
            if readings[-1][1] < 2e-4:
                break
    return min(readings, key=lambda reading: reading[1], default=(0.0, 0.0))


def estimate_gap(
    gauge: Gauge,
    profile: Profile,
    names: Collection[str],
    directions: int,
    points: Points,
    setting: tuple[float, float],
) -> Gap:
    """The gap of the tensors ``names`` together, each scaled to a gradient of length one.

    One slope along the gradient gives the part of the truth that lies along it. Random slopes give the rest.
    """
    factor, stride = setting
    along, along_error = _along(gauge, profile, names, points, [setting] if gauge.exact else gauge.ladder)

    scaling = profile.scaling(names, factor * gauge.change(profile, names), gauge.cap)
    unit = scaling.change * len(names) ** 0.5
    rest, errors = [], []
    for _ in range(directions):
        direction = profile.direction(scaling)
        reading = gauge.read(direction, points, stride)
        rest.append((reading.slope - along * gauge.predict(direction, profile)) / unit)
        errors.append(reading.error / unit)

    length, across, across_error = rms(scaling.weights.values()), rms(rest), rms(errors)
    if across <= 3 * across_error:  # lost in noise, so only the slope along the gradient speaks
        across = across_error = 0.0
    size = hypot((1 - along) * length, across)
    spread = across**2 / size / (2 * directions) ** 0.5 if size else 0.0
    gap = (size, length, hypot(along * length, across), hypot(along_error * length, across_error), spread)
    to_absolute = rms(scaling.change / step for step in scaling.steps.values())
    size, length, true, error, spread = (float(value * to_absolute) for value in gap)
    return Gap(size, length, true, float(along), error, spread)
