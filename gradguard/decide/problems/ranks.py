"""Problems with what the ranks make of their gradients together."""

from collections.abc import Iterator
from fractions import Fraction
from math import log

import numpy as np

from gradguard.constants import MARGIN, TARGET
from gradguard.decide.problems.alteration import SLACK
from gradguard.message import short, some_of
from gradguard.observation import Entries, Factor, Reduction, Replicas
from gradguard.report import Problem

LEAST_ERROR = 1e-4
"""Of a factor. Ranks may sum a norm in different orders."""


def in_replicas(seen: Replicas) -> Iterator[Problem]:
    if names := drifting(seen):
        cause = (
            "They get the same gradient, so give all ranks the same weights, learning rate and optimizer state."
            if all(seen.tensors[name].shares_gradient for name in names)
            else "Their gradients are not reduced over all the ranks that hold them. Add the missing all_reduce, call "
            "the DDP wrapper and not the module inside it, and leave no_sync() before the last backward()."
        )
        yield Problem("diverged", tuple(names), f"The ranks hold different values of {some_of(names)}. {cause}")


def drifting(seen: Replicas) -> list[str]:
    """The worst first."""
    return [name for name, drift in reversed(list(seen.tensors.items())) if drift.share > TARGET]


def in_reduction(seen: Reduction) -> Iterator[Problem]:
    update = f"The update at {short(seen.line)}" if seen.line else "The update"
    if ratios := miscounts(seen):
        sizes = " or ".join(dict.fromkeys(str(Fraction(ratio).limit_denominator(1 << 20)) for ratio in ratios.values()))
        yield Problem(
            "altered",
            tuple(ratios),
            f"{update} is given a gradient of {some_of(list(ratios))} that is {sizes} times what the other tensors' "
            "make of the ranks' joint loss. Look for a sum where a mean is due, an average over the wrong group, "
            "and a reduction that is made twice.",
        )
    elif names := _scaled_apart(seen):
        yield Problem(
            "altered",
            tuple(names),
            f"{update} scales the gradient of {some_of(names)} by another factor on each rank. If each clips by the "
            "norm of its own part, add up the squared norms over the ranks first.",
        )


def miscounts(seen: Reduction) -> dict[str, float]:
    """The tensors whose factor is another than the rest's, where all differ only by counts of ranks."""
    factors = [item for rank in seen.factors for item in rank.items()]
    if seen.unit is None or not factors:
        return {}
    ordered = sorted((factor for _, factor in factors), key=lambda factor: factor.value)
    usual = next((f for f in ordered if _agree(f, Factor(seen.unit, 0.0))), ordered[(len(ordered) - 1) // 2])
    ratios = {}
    for name, factor in factors if usual.value > 0 else ():
        ratio = nearest_count_ratio(factor.value / usual.value, len(seen.factors), factor.error + usual.error)
        if ratio is None:  # tensors or ranks are clipped apart
            return {}
        ratios.update({name: ratio} if ratio != 1 else {})
    return ratios


def _scaled_apart(seen: Reduction) -> list[str]:
    """Stages have tensors of their own, and show it only where each scales all of them alike."""
    by_name: dict[str, list[Factor]] = {}
    for name, factor in (item for rank in seen.factors for item in rank.items()):
        by_name.setdefault(name, []).append(factor)
    if all(_are_one(list(rank.values())) for rank in seen.factors):
        return [] if _are_one([factor for factors in by_name.values() for factor in factors]) else list(by_name)
    return [name for name, factors in by_name.items() if seen.unit is not None and not _are_one(factors)]


def factor_between(before: Entries, after: Entries, epsilon: float = SLACK) -> Factor | None:
    """None unless ``after`` is a multiple of ``before``. Fewer than four entries would always be one, or nearly."""
    if len(before) != len(after) or not before @ before > 0 or not after @ after > 0:
        return None
    value = float(before @ after / (before @ before))
    rest = float(np.linalg.norm(after - value * before) / np.linalg.norm(after))
    if rest > SLACK or (np.count_nonzero(before) < MARGIN and epsilon != SLACK):
        return None
    return Factor(value, LEAST_ERROR + epsilon + 2 * rest)


def nearest_count_ratio(ratio: float, size: int, error: float = SLACK) -> float | None:
    """The ratio of the sizes of two groups of ranks, if this is one."""
    counts = [count for count in range(1, size + 1) if size % count == 0]
    nearest = min((a / b for a in counts for b in counts), key=lambda each: abs(log(abs(ratio) / each)))
    return nearest if abs(ratio / nearest - 1) <= error else None


def _are_one(factors: list[Factor]) -> bool:
    surest = min(factors, key=lambda factor: factor.error, default=None)
    return surest is None or all(_agree(factor, surest) for factor in factors)


def _agree(first: Factor, second: Factor) -> bool:
    return abs(first.value - second.value) <= (first.error + second.error) * abs(second.value)
