"""Find the solvers and estimators whose imbalance is only their own tolerance or noise.

Such a node shows a sign: it iterates, its backward is not quite additive, or its imbalance changes with fresh draws or
shrinks over long steps. A gross imbalance is a fault whatever the signs.
"""

from collections import defaultdict
from collections.abc import Collection
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import inf
from statistics import median
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from gradguard.constants import AGREEMENT, COARSE_TARGET, DIRECTIONS, LONGEST_STEP, MARGIN, ROUNDING_SAMPLES
from gradguard.methods.balance import Balance, Excuse
from gradguard.methods.directions import Direction
from gradguard.methods.profile import Profile, Scaling
from gradguard.methods.readers import Stencil
from gradguard.methods.steps import scaling_for
from gradguard.replay.recording import Recording, parameters_behind
from gradguard.replay.replay import ReplayError
from gradguard.report import Site
from gradguard.tensors import EPSILON, rms


@dataclass
class _Line:
    """The kernels or hooks of one line of code, which get one answer."""

    sites: set[Site] = field(default_factory=set)
    solves: bool = False
    draws: bool = False
    draws_again: bool = False
    """A mask that the backward draws anew is unbiased too, and a fault. An opaque kernel may do that unseen."""
    hides_its_work: bool = False
    """It computes in float64 outside PyTorch, as the solvers of other libraries do."""
    reduces: bool = False
    is_hook: bool = False


def _lines_in(recording: Recording, solvers: Collection[Site]) -> list[_Line]:
    lines: defaultdict[str, _Line] = defaultdict(_Line)
    kernels = [(kernel.site, kernel.habits, kernel.opaque) for kernel in recording.kernels if kernel.site]
    for site, habits, opaque in [*kernels, *((site, habits, False) for site, habits in recording.hooks.items())]:
        line = lines[site.location]
        line.sites.add(site)
        line.solves |= habits.iterates or site in solvers
        line.draws |= habits.draws
        line.draws_again |= habits.draws_backward or opaque
        line.is_hook |= site in recording.hooks
        line.reduces |= habits.reduces
    for kernel in (k for k in recording.kernels if k.opaque and k.epsilon <= EPSILON[torch.float64]):
        lines[kernel.site.location if kernel.site else ""].hides_its_work = True
    return list(lines.values())


def find_inexact(
    balance: Balance, profile: Profile, excuse: Excuse, loud_cuts: Collection[Site], solvers: Collection[Site]
) -> dict[Site, float]:
    """The size of each one's imbalance, as a share of the gradients behind it."""
    lines = _lines_in(balance.replay.recording, solvers)
    lines = [line for line in lines if line.solves or line.draws or line.hides_its_work]
    found: dict[Site, float] = {}
    scaling = scaling_for(balance, profile, list(profile.gradients))
    glances = [balance.imbalances(profile.direction(scaling), _stencil(balance)).slope for _ in range(2 * bool(lines))]
    for line in lines:
        node = _Node(balance, profile, line.sites)
        is_off = any(abs(glance[node.among(balance)].sum()) > AGREEMENT * scaling.change for glance in glances)
        if is_off and node.names and (size := _excused_size(node, line, excuse, loud_cuts)) is not None:
            found |= dict.fromkeys(line.sites, size)
    return found


def _excused_size(node: "_Node", line: _Line, excuse: Excuse, loud_cuts: Collection[Site]) -> float | None:
    if (size := (near := node.size())) <= AGREEMENT:
        return None
    if (line.solves and size > COARSE_TARGET) or (line.hides_its_work and not line.solves):
        # The error of a solver's result is small, and its slope need not be.
        size = min(size, node.size(far=True))
    if line.solves and line.is_hook and size > COARSE_TARGET and loud_cuts:
        size = min(size, node.size(far=True, freed=loud_cuts))  # an implicit gradient makes up for a no_grad
    if size <= COARSE_TARGET and (line.solves or 2 * size < near):
        return size
    may_be_noise = line.draws and (size <= COARSE_TARGET or not line.draws_again)
    return size if may_be_noise and node.is_estimator(excuse, line) else None


class _Node:
    def __init__(self, balance: Balance, profile: Profile, sites: set[Site]) -> None:
        self._balance, self._profile, self._sites = balance, profile, sites
        groups = [group for group, is_ours in zip(balance.groups, self.among(balance), strict=True) if is_ours]
        behind = parameters_behind(node for group in groups for node in group.origins)
        self.names = [name for name, size in profile.norm.items() if name in behind and size]

    def among(self, balance: Balance) -> NDArray[np.bool_]:
        ours = [not self._sites.isdisjoint(balance.sites(group)) for group in balance.groups]
        return np.array(ours & balance.is_counted, dtype=bool)

    @cached_property
    def _probes(self) -> tuple[Scaling, list[Direction]]:
        scaling = scaling_for(self._balance, self._profile, self.names)
        return scaling, [self._profile.direction(scaling) for _ in range(DIRECTIONS)]

    def size(self, *, far: bool = False, freed: Collection[Site] = ()) -> float:
        """With cuts ``freed``, the operations that take their values are out of balance too, and count."""
        balance, plan, (scaling, directions) = self._balance, self._balance.plan, self._probes
        counted = balance.is_counted if freed else self.among(balance)
        gain = LONGEST_STEP * median(self._profile.extent(n) / step for n, step in scaling.steps.items()) if far else 1
        stencil = Stencil.CENTRAL if far else _stencil(balance)
        balance.plan = replace(plan, held=plan.held.difference(freed), free_in_kernels=plan.free_in_kernels or far)
        try:
            longer = (Direction({n: _times(part, gain) for n, part in each.parts.items()}) for each in directions)
            sums = [balance.imbalances(direction, stencil).slope[counted].sum() for direction in longer]
        except ReplayError:  # a long step may leave the solver's domain
            return inf
        finally:
            balance.plan = plan
        return float(rms(sums) / gain / scaling.change / len(self.names) ** 0.5)

    def is_estimator(self, excuse: Excuse, line: _Line) -> bool:
        """A wrong rule is off alike whatever is drawn, along the gradient or across it."""
        profile, shares = self._profile, list[list[float]]()
        scalings = [scaling_for(self._balance, profile, self.names, aligned=aligned) for aligned in (True, False)]
        directions = [profile.direction(scaling, signed=False) for scaling in scalings]
        units = [directions[0].dot(profile.gradients), scalings[1].change * len(self.names) ** 0.5]
        for count in range(1, ROUNDING_SAMPLES + 1):
            shares.append([gap / unit for gap, unit in zip(self._redrawn(directions, excuse), units, strict=True)])
            if count >= (2 if line.solves else DIRECTIONS):
                bias, scatter = np.abs(np.mean(shares, 0)), np.std(shares, 0, ddof=1)
                # A few draws may miss the tail of a sum's estimate. A rule for each entry has no such excuse.
                varies = line.solves or bool((bias < (MARGIN if line.reduces else 1) * scatter + AGREEMENT).all())
                if varies and bias.max() < COARSE_TARGET:
                    return True
        return varies and bool((bias < np.maximum(COARSE_TARGET, MARGIN * scatter / count**0.5)).all())

    def _redrawn(self, directions: list[Direction], excuse: Excuse) -> list[float]:
        with self._balance.replay.redrawn():
            other = Balance(self._balance.replay, self._balance.plan, excuse)
            return [float(other.imbalances(d, _stencil(other)).slope[self.among(other)].sum()) for d in directions]


def _times(part: Any, gain: float) -> Any:
    longer = copy(part)
    longer.step *= gain
    return longer


def _stencil(balance: Balance) -> Stencil:
    return Stencil.ONE_SIDED if balance.exact else Stencil.CENTRAL
