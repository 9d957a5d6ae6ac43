"""Where no node is wrong by itself, the fault lies in how the ranks communicate."""

from collections.abc import Collection
from dataclasses import replace

from gradguard.measure.bench import Bench
from gradguard.replay.shards import GatherShards
from gradguard.report import Report

_NOTE = (
    "No operation is wrong on its own rank. The gradient goes wrong where the ranks communicate, here or just before: "
    "look for a reduction in backward that is missing, made twice, or made over the wrong group."
)


def with_crossings(report: Report, bench: Bench) -> Report:
    groups = (g for g in bench.groups.all if g.communicates and not (g.kernel and g.kernel.function is GatherShards))
    found = tuple(
        (group.kernel.site if group.kernel else group.sites[-1], frozenset(bench.groups.behind([group])))
        for group in groups
        if group.kernel or group.sites
    )
    return replace(report, _workings=replace(report._workings, crossings=found))


def with_nearest_crossing(report: Report, unequal: Collection[str]) -> Report:
    """It is the first that all broken tensors lie behind, and the replicas whose gradients are ``unequal``."""
    if not (crossings := report._workings.crossings):
        return report
    known = frozenset[str]().union(*(behind for _, behind in crossings))
    spoilt = known.intersection([*report.broken, *unequal])
    nearest = min(crossings, key=lambda crossing: (len(spoilt - crossing[1]), len(crossing[1])))[0]
    report = replace(report, _workings=replace(report._workings, crossings=()))
    return replace(report, culprits=(nearest,))._with_note(_NOTE) if spoilt else report
