"""Find the accounts of a ledger that leak beyond doubt."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gradguard.probes.gauges import Points
from gradguard.probes.ledger import Account, Ledger
from gradguard.probes.profile import Profile
from gradguard.replay.recording import parameters_behind

SMALLEST_LEAK = 3e-4
"""In units of one tensor's gradient."""


@dataclass(frozen=True)
class Leak:
    account: Account
    size: float

    def parameters(self) -> set[str]:
        edge = self.account.edge
        return parameters_behind([edge[0]] if edge else self.account.nodes)


@dataclass(frozen=True)
class Balance:
    ledger: Ledger
    leaks: list[Leak]
    """Largest first, without the excused ones."""
    has_excused: bool
    sizes: list[float]
    """The imbalance of every account, significant or not."""


def find_leaks(ledger: Ledger, names: list[str]) -> Balance:
    profile = Profile(ledger.replay, {name: ledger.gradients[name] for name in names})
    sizes, certain = np.zeros(len(ledger.accounts)), np.zeros(len(ledger.accounts), dtype=bool)
    countable = np.array([not (account.excused or account.communicates) for account in ledger.accounts], dtype=bool)
    for size, error in _imbalances(ledger, profile):
        found = size > np.maximum(SMALLEST_LEAK, (20 if ledger.exact else 8) * error)
        sizes = np.where(certain | (~found & (sizes > 0)), sizes, size)
        certain |= found
        if ledger.replay.peers.any(bool((certain & countable).any())):
            break
    return _balance(ledger, sizes.tolist(), certain.tolist())


def _imbalances(ledger: Ledger, profile: Profile) -> Iterator[tuple[NDArray[np.float64], NDArray[np.float64]]]:
    """Each account's leak and its error bar, at one setting after another."""
    names = list(profile.gradients)
    stencils: tuple[Points, ...] = (4, 2) if ledger.exact else (4, 4, 4, 4)
    # Along the gradient a coarse dtype's rounding averages out, so those directions come second.
    attempts = [(aligned, setting) for aligned in (False, True) for setting in ledger.ladder]
    for aligned, (factor, stride) in attempts[: 1 if ledger.exact else None]:
        scaling = profile.scaling(
            names, factor * ledger.change(profile, names, aligned=aligned), ledger.cap, aligned=aligned
        )
        if scaling.steps:
            readings = [ledger.leaks(profile.direction(scaling), points, stride) for points in stencils]
            slopes, errors = (np.square(part).sum(axis=0) for part in zip(*readings, strict=True))
            yield np.sqrt(slopes / len(stencils)) / scaling.change, np.sqrt(errors / stencils.count(4)) / scaling.change


def _balance(ledger: Ledger, sizes: list[float], certain: list[bool]) -> Balance:
    found = [Leak(account, size) for account, size, sure in zip(ledger.accounts, sizes, certain, strict=True) if sure]
    leaks = [leak for leak in found if not (leak.account.excused or leak.account.communicates)]
    has_excused = ledger.replay.peers.any(any(leak.account.excused for leak in found))
    return Balance(ledger, sorted(leaks, key=lambda leak: -leak.size), has_excused, sizes)
