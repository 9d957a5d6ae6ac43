"""Stage 2: after a miss, find the nodes that are out of balance. They are where to look, and prove nothing yet."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from itertools import chain, combinations

import torch

from gradguard.constants import AGREEMENT, FLOAT32_NOISE, MARGIN
from gradguard.measure.bench import Bench
from gradguard.measure.directions import Direction
from gradguard.measure.excuses import earn_excuses
from gradguard.measure.groups import Group
from gradguard.measure.made_up import excuse_by_exits
from gradguard.measure.profile import Profile
from gradguard.measure.sweeps import Reading, Reference, sweep
from gradguard.measure.ties import on_ties
from gradguard.measurement import Excused

MOST_LINES, MOST_PARTNERS = 8, 4
"""Of code, among which backwards are looked for that make up for one another."""
CLEARLY_LESS = 0.3
"""The share of the misfit that may be left, for a cut to count as one that a backward makes up for."""


@dataclass(frozen=True)
class Inspection:
    reference: Reference
    """With the cuts settled, and the excuses that were earned."""
    direction: Direction
    reading: Reading
    error: float
    """Of the reading's misfit."""
    suspects: list[Group]
    """Largest first."""
    excused: list[Excused]

    @property
    def has_users_code(self) -> bool:
        return any(group.kernel or (group.edge is not None and group.sites) for group in self.suspects)

    @property
    def has_built_ins(self) -> bool:
        return any(group.nodes and not group.kernel for group in self.suspects)


def inspect(bench: Bench, reference: Reference, profile: Profile, direction: Direction) -> Inspection:
    names, excused = list(direction.parts), list[Excused]()
    reading = _balance(bench, reference, direction)
    reference, reading = _settle_cuts(bench, reference, direction, reading)
    tried: set[Group] = set()
    # Behind a flat forward nothing moves, so each excuse may bring further nodes into view.
    while bench.peers.any(bool(fresh := [g for g in _to_try(bench, reference, reading, direction) if g not in tried])):
        earned, told, launched = earn_excuses(bench, reference, profile, fresh)
        earned |= on_ties(bench, reference, direction, reading, fresh)
        tried.update(set(fresh).difference(launched))
        if not bench.peers.any(bool(earned or launched)):
            break
        reference, excused = replace(reference, excuses={**reference.excuses, **earned}), [*excused, *told]
        reference, reading = _settle_cuts(bench, reference, direction, _balance(bench, reference, direction))
    with_exits, told = excuse_by_exits(bench, reference, _beyond(reading.imbalances, direction))
    if with_exits is not reference:
        reference, reading, excused = with_exits, _balance(bench, with_exits, direction), [*excused, *told]
    sizes = _with_outside(bench, reading)
    again = sweep(
        bench, reference, direction, [g for g in _beyond(sizes, direction) if g in reading.imbalances], disturbed=True
    )
    error = abs(again.misfit - reading.misfit) + direction.rounding
    errors = {
        group: abs(size - reading.imbalances[group]) + direction.rounding for group, size in again.imbalances.items()
    }
    # Twice the usual margin, since there are many groups.
    suspects = [g for g in _beyond(sizes, direction) if abs(sizes[g]) > 2 * MARGIN * errors.get(g, error)]
    if bench.is_small and bench.peers.size == 1 and suspects:
        suspects = _with_a_second_direction(bench, reference, profile, names, suspects, sizes, direction, error)
    suspects = _without_partners(suspects, sizes, direction)
    return Inspection(reference, direction, reading, error, suspects, list(chain(*bench.peers.gather(excused))))


def _balance(bench: Bench, reference: Reference, direction: Direction) -> Reading:
    """A large step keeps a difference for each node that is tested, so the user's own go first."""
    own = [group for group in bench.groups.all if group.is_users]
    if own and not bench.is_small and bench.peers.size == 1:
        reading = sweep(bench, reference, direction, own)
        noise = MARGIN * FLOAT32_NOISE if reference.dtype == torch.float32 else AGREEMENT
        if abs(reading.misfit - sum(reading.imbalances.values())) <= noise * direction.change:
            return reading
    return sweep(bench, reference, direction, bench.groups.all, keeps_gradients=bench.is_small)


def _with_outside(bench: Bench, reading: Reading) -> dict[Group, float]:
    rest = reading.misfit - bench.peers.total(sum(reading.imbalances.values()))
    if len(reading.imbalances) < len(bench.groups.all):  # these account for the misfit
        return dict(reading.imbalances)
    return {**reading.imbalances, bench.groups.outside: rest * bench.profile.convention.is_plain_sum}


def _beyond(sizes: Mapping[Group, float], direction: Direction) -> list[Group]:
    off = [
        group for group, size in sizes.items() if abs(size) > AGREEMENT * direction.change and not group.communicates
    ]
    return sorted(off, key=lambda group: -abs(sizes[group]))


def _to_try(bench: Bench, reference: Reference, reading: Reading, direction: Direction) -> list[Group]:
    """For an excuse. Along this direction a solver's gap may be small by chance, and be confirmed along another."""
    if (off := _beyond(reading.imbalances, direction)) or reference.dtype != torch.float64 or bench.peers.size > 1:
        return off
    kernels = {group: size for group, size in reading.imbalances.items() if group.kernel and not group.kernel.opaque}
    return _beyond(kernels, replace(direction, change=direction.change / MARGIN**3))


def _with_a_second_direction(
    bench: Bench,
    reference: Reference,
    profile: Profile,
    names: Collection[str],
    suspects: list[Group],
    sizes: Mapping[Group, float],
    first: Direction,
    error: float,
) -> list[Group]:
    """Along one direction a second fault may happen to be small. Only the user's own nodes are looked at again."""
    others = [g for g in bench.groups.all if (g.kernel or (g.edge and g.sites)) and g not in suspects]
    others = [g for g in others if abs(sizes[g]) > 2 * MARGIN * error and g not in reference.excuses]
    if not others:
        return suspects
    direction = profile.direction(profile.scaling(names))
    return [
        *suspects,
        *(g for g in _beyond(sweep(bench, reference, direction, others).imbalances, direction) if g in others),
    ]


def _settle_cuts(
    bench: Bench, reference: Reference, direction: Direction, reading: Reading
) -> tuple[Reference, Reading]:
    """A hand-written backward may make up for a cut. Free each line's cuts where that leaves less out of balance."""

    def disorder(found: Reading, share: float = 1.0) -> tuple[bool, float, float]:
        is_off = not abs(found.misfit) <= AGREEMENT * direction.change
        return (
            is_off,
            bench.peers.total(len(_beyond(_with_outside(bench, found), direction))),
            share * abs(found.misfit),
        )

    for location in dict.fromkeys(site.location for site in bench.reported_cuts if site in reference.held):
        if disorder(reading)[0]:
            held = reference.held - {site for site in bench.reported_cuts if site.location == location}
            freed = _balance(bench, replace(reference, held=held), direction)
            if disorder(freed) < disorder(reading, CLEARLY_LESS):
                reference, reading = replace(reference, held=held), freed
    return reference, reading


def _without_partners(suspects: list[Group], sizes: Mapping[Group, float], direction: Direction) -> list[Group]:
    """Backwards may hand one another something other than a gradient, as those of a reversible net or a Lie group do.

    Each is then out of balance, and together they are not.
    """
    lines: dict[str, list[Group]] = {}
    for group in suspects:
        lines.setdefault(group.sites[-1].location if group.sites else "", []).append(group)
    partners: set[Group] = set()
    for count in range(1, MOST_PARTNERS + 1) if len(lines) <= MOST_LINES else ():
        for some in combinations(lines.values(), count):
            groups = list(chain(*some))
            total, largest = abs(sum(sizes[group] for group in groups)), max(abs(sizes[group]) for group in groups)
            if partners.isdisjoint(groups) and total <= min(AGREEMENT * direction.change / MARGIN, largest / 1000):
                partners.update(groups)
    return [group for group in suspects if group not in partners]
