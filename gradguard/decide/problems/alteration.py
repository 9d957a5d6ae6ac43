"""Whether one gradient is another, up to a common factor and to clipping of any kind.

Clipping only shrinks entries. It turns none round, makes none zero, and follows the size of the gradient.
"""

from statistics import median
from typing import NamedTuple

import numpy as np

from gradguard.constants import COARSE_TOLERANCE, MARGIN
from gradguard.observation import Sketch, Sketches

SLACK = COARSE_TOLERANCE
"""Gradients may be kept, summed and averaged in 16 bits."""


class Change(NamedTuple):
    factor: float
    """Of the entry that has shrunk least. Zero if the sample does not tell."""
    is_uniform: bool
    only_shrinks: bool


def changes(before: Sketches, after: Sketches) -> dict[str, Change]:
    return {name: _change(old, after.get(name)) for name, old in before.items() if old.norm and old.is_finite}


def altered(before: Sketches, after: Sketches, divisor: float) -> list[str]:
    found = changes(before, after)
    common = [change.factor for change in found.values() if change.factor and (change.is_uniform or len(found) > 1)]
    ceiling = max(1 / divisor, median(common or [0.0]))
    return [
        name
        for name, change in found.items()
        if not change.only_shrinks
        or change.factor > (1 + SLACK) * ceiling
        or _differs_elsewhere(before[name], after[name], change, ceiling)
    ]


def fixed_factors(now: dict[str, Change], earlier: dict[str, Change]) -> list[str]:
    """The tensors that were multiplied apart from the rest, by the very same number both times."""
    shares = [_shares(found) for found in (now, earlier)]
    return [
        name
        for name, share in shares[0].items()
        if abs(share - 1) > SLACK and abs(share - shares[1].get(name, 0.0)) <= share * SLACK**MARGIN
    ]


def _shares(found: dict[str, Change]) -> dict[str, float]:
    factors = {name: change.factor for name, change in found.items() if change.is_uniform and change.factor > 0}
    usual = sorted(factors.values())[len(factors) // 2] if factors else 1.0
    return {name: factor / usual for name, factor in factors.items()}


def _change(old: Sketch, new: Sketch | None) -> Change:
    if new is None or not new.norm:
        return Change(0.0, False, old.norm * SLACK < (new.tiny if new else 0.0))
    if new.equals(old):
        return Change(1.0, True, True)
    sizes = np.abs(old.entries)
    clear = sizes > SLACK * sizes.max()
    ratios = new.entries[clear] / old.entries[clear]
    legible = np.abs(new.entries[clear]) > new.tiny
    if not (new.is_finite and legible.any()):
        return Change(0.0, False, True)
    factor = float(ratios[legible].max())
    underflows = ~legible & (sizes[clear] * factor * SLACK < new.tiny)
    is_uniform = np.linalg.norm(new.entries - factor * old.entries) <= SLACK * np.linalg.norm(new.entries)
    return Change(factor, bool(is_uniform), bool(((ratios > 0) | underflows).all()))


def _differs_elsewhere(old: Sketch, new: Sketch, change: Change, ceiling: float) -> bool:
    """Whatever only shrinks takes at least the square of its own length from the square of the norm."""
    if new.equals(old) or not new.is_finite:
        return False
    speaks_for_all = change.is_uniform and 2 * np.count_nonzero(old.entries) > len(old.entries)
    factor = change.factor if speaks_for_all else max(ceiling, change.factor)
    gap, lost = np.linalg.norm(old.linear - new.linear / factor), old.norm**2 - (new.norm / factor) ** 2
    return bool(np.isfinite(gap) and gap * gap > MARGIN * max(lost, 0.0) + (SLACK * old.norm) ** 2)
