"""What the ranks have made of their own gradients by the time of an update. All ranks call this together."""

from collections.abc import Collection, Hashable
from dataclasses import replace
from statistics import median_low

import numpy as np

from gradguard.constants import MARGIN
from gradguard.decide.problems.ranks import factor_between, nearest_count_ratio
from gradguard.guard.ranks.replicas import ReplicaWatch
from gradguard.measure.convention import Convention
from gradguard.observation import Delivery, Entries, Factor, Handover, Reduction, Sketch, Sketches
from gradguard.step.peers import Peers


def reduce(
    peers: Peers, seen: Delivery, replicas: ReplicaWatch, convention: Convention | None, *, has_stages: bool
) -> tuple[Reduction, Handover | None]:
    """There is a ``convention`` if the ranks' steps make one objective."""
    keys = replicas.keys()
    copies, held = convention.copies if convention else {}, seen.handover.accumulated if seen.handover else {}
    given = {name: _row(sketch) for name, sketch in seen.given.items()}
    own = {name: seen.own[name] / copies.get(name, 1) if name in seen.own else None for name in given}
    rows: dict[Hashable, Entries] = {("by name", name): row for name, row in given.items() if name not in seen.placed}
    for name in given.keys() & keys.keys():
        rows["given", keys[name]] = given[name]
        rows["held", keys[name]] = _row(held[name]) if name in held else 0 * given[name]
        rows["own", keys[name]] = 0 * seen.given[name].entries if (part := own[name]) is None else part
    sums = peers.add_by_key(rows)

    factors, unequal, means = dict[str, Factor](), list[str](), dict[str, Sketch]()
    for name, sketch in seen.given.items():
        due = sums["own", keys[name]][0] if name in keys else own[name]
        due = due if convention is None or name in copies else None
        if (
            due is not None
            and name not in seen.partial
            and (factor := factor_between(due, sketch.entries, seen.epsilon))
        ):
            factors[name] = factor
        if name in keys:
            total, count = sums["held", keys[name]]
            means[name] = Sketch.of(*np.split(total / count, [len(sketch.entries)]))
            unequal += [name] * (name not in seen.partial and not _is_mean(given[name], *sums["given", keys[name]]))
    by_name = {name: sums["by name", name] for name in given if name not in seen.placed and given[name].any()}
    replicas.learn({n: pair[1] for n, pair in by_name.items() if pair[1] > 1 and _is_mean(given[n], *pair)})
    replicas.unequal = peers.union(unequal)

    is_one_model = convention is not None or has_stages
    unit = None if convention is None else convention.factor / peers.size
    reduction = Reduction(peers.gather(factors) if is_one_model else [], unit, seen.line)
    if seen.handover is None:
        return reduction, None
    expected = _expected(seen.handover, means, {*unequal, *seen.partial, *replicas.in_doubt(keys)}, peers.size)
    return reduction, replace(seen.handover, accumulated=_recounted(expected, seen.handover, peers.size, unit))


def _expected(handover: Handover, means: Sketches, in_doubt: Collection[str], size: int) -> dict[str, Sketch]:
    """What each tensor may rightly be given, but for a factor: its own gradient, or the mean over its replicas."""
    expected = dict(handover.accumulated)
    for name, given in handover.given.items():
        own, mean = expected.get(name), means.get(name)
        if name in in_doubt:  # replicas that are reduced in part show by their drift
            if own is None or np.count_nonzero(own.linear) < MARGIN or not factor_between(own.linear, given.linear):
                expected.pop(name, None)
        elif mean is not None and not (own and _is_mean(own.linear, mean.linear, 1)):
            expected[name] = mean if factor_between(mean.linear, given.linear) else _times(mean, size)
    return expected


def _recounted(expected: dict[str, Sketch], handover: Handover, size: int, unit: float | None) -> dict[str, Sketch]:
    """A factor that counts ranks is a matter of the reduction, where there is one."""
    found = (
        (name, factor_between(expected[name].linear, handover.given[name].linear))
        for name in expected.keys() & handover.given.keys()
    )
    factors = {name: factor.value for name, factor in found if factor is not None and factor.value > 0}
    if unit is not None or any(sketch is not handover.accumulated.get(name) for name, sketch in expected.items()):
        usual = median_low(factors.values() or [1.0])
        for name, factor in factors.items():
            expected[name] = _times(expected[name], nearest_count_ratio(factor / usual, size) or 1.0)
    return expected


def _row(sketch: Sketch) -> Entries:
    return np.concatenate([sketch.entries, sketch.projections])


def _times(sketch: Sketch, factor: float) -> Sketch:
    return Sketch(sketch.entries * factor, sketch.projections * factor, sketch.norm * factor, sketch.tiny)


def _is_mean(row: Entries, total: Entries, count: int) -> bool:
    return bool(np.linalg.norm(row - total / count) <= 1e-4 * np.linalg.norm(row))
