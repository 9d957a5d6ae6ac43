"""Find the operations that are out of balance. They are where to look, and prove nothing by themselves."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from itertools import chain, combinations

import numpy as np
from numpy.typing import NDArray

from gradguard.constants import AGREEMENT, COARSE_TARGET, DIRECTIONS, MARGIN, NEIGHBOURS
from gradguard.methods.balance import Balance, Group
from gradguard.methods.profile import Profile
from gradguard.methods.readers import Stencil
from gradguard.methods.steps import SETTINGS, scaling_for
from gradguard.replay.recording import parameters_behind
from gradguard.report import Site


@dataclass(frozen=True)
class Imbalances:
    balance: Balance
    groups: list[Group]
    """Those beyond doubt and not excused, largest first."""
    sizes: list[float]
    """Of every group, in units of one tensor's gradient."""
    sites: list[Site]
    behind: set[str]
    """The parameters whose gradients pass through them. Like ``sites``, it is for all ranks."""


def find_imbalances(balance: Balance, profile: Profile, names: Collection[str]) -> Imbalances:
    peers, count = balance.replay.peers, len(balance.groups)
    sizes, certain = np.zeros(count), np.zeros(count, dtype=bool)
    for size, found, slopes in _at_each_setting(balance, profile, names):
        sizes = np.where(certain | (~found & (sizes > 0)), sizes, size)
        certain |= found & ~_cancelling(balance, found, slopes)
        if peers.any(bool((certain & balance.is_local).any())):
            break
    groups = [balance.groups[i] for i in np.argsort(-sizes, kind="stable") if certain[i] and balance.is_local[i]]
    sites = peers.union(site for group in groups for site in balance.sites(group))
    behind = peers.union(parameters_behind(node for group in groups for node in group.origins))
    return Imbalances(balance, groups, sizes.tolist(), sites, set(behind))


def _at_each_setting(
    balance: Balance, profile: Profile, names: Collection[str]
) -> Iterator[tuple[NDArray[np.float64], NDArray[np.bool_], NDArray[np.float64]]]:
    stencils = [Stencil.WITH_ERROR, Stencil.CENTRAL] if balance.exact else [Stencil.WITH_ERROR] * DIRECTIONS
    # Along the gradient a coarse dtype's rounding averages out, so those directions come second.
    for aligned in (False,) if balance.exact else (False, True):
        for setting in SETTINGS:
            scaling = scaling_for(balance, profile, names, (), setting, aligned=aligned)
            if scaling.steps:
                readings = [known] if (known := balance.recall(scaling.steps)) else []
                readings += [balance.imbalances(profile.direction(scaling), each) for each in stencils[len(readings) :]]
                slopes, errors = (np.square(part).sum(axis=0) for part in zip(*readings, strict=True))
                size = np.sqrt(slopes / len(stencils)) / scaling.change
                error = np.sqrt(errors / stencils.count(Stencil.WITH_ERROR)) / scaling.change
                # Twice the usual margin, since there are many groups.
                yield (
                    size,
                    size > np.maximum(AGREEMENT, 2 * MARGIN ** (DIRECTIONS / len(stencils)) * error),
                    np.array([reading.slope for reading in readings]) / scaling.change,
                )


def _cancelling(balance: Balance, found: NDArray[np.bool_], slopes: NDArray[np.float64]) -> NDArray[np.bool_]:
    """Backwards may hand one another something other than a gradient, as those of a reversible net or a Lie group do.

    Each is then out of balance, and together they are not.
    """
    lines: dict[str, list[int]] = {}
    for index in np.flatnonzero(found & balance.is_local) if balance.exact else ():
        sites = balance.sites(balance.groups[index])
        lines.setdefault(sites[-1].location if sites else "", []).append(int(index))
    cancelling = np.zeros_like(found)
    for count in range(1, DIRECTIONS + 1) if len(lines) <= NEIGHBOURS else ():
        for some in combinations(lines.values(), count):
            indices = list(chain(*some))
            if not cancelling[indices].any() and np.abs(slopes[:, indices].sum(1)).max() <= AGREEMENT / MARGIN:
                cancelling[indices] = True
    return cancelling


def settle_cuts(balance: Balance, profile: Profile, cuts: list[Site]) -> None:
    """A hand-written backward may make up for a cut. Free each line's cuts where that leaves less out of balance."""
    if not cuts:
        return
    scaling = scaling_for(balance, profile, list(profile.gradients))
    direction, peers = profile.direction(scaling), balance.replay.peers

    def disorder() -> tuple[bool, float, float]:
        slopes, errors = balance.imbalances(direction, Stencil.CENTRAL if balance.exact else Stencil.WITH_ERROR)
        total, variance = peers.sum([slopes[balance.is_counted].sum(), np.square(errors[balance.is_local]).sum()])
        out = np.abs(slopes) > np.maximum(AGREEMENT * scaling.change, MARGIN * MARGIN * errors)
        is_off = abs(total) > max(AGREEMENT * scaling.change, MARGIN * variance**0.5)
        return is_off, peers.total(int(out[balance.is_local].sum())), abs(total)

    least = disorder()
    for location in dict.fromkeys(site.location for site in cuts if site in balance.plan.held):
        if least[0]:
            held = balance.plan
            balance.plan = replace(held, held=held.held - {site for site in cuts if site.location == location})
            if (now := disorder()) < (*least[:2], COARSE_TARGET * least[2]):
                least = now
            else:
                balance.plan = held
