"""Describe what was excused without a declaration."""

from typing import Any

from gradguard.message import percent, place
from gradguard.methods.bench import Bench
from gradguard.replay.recording import parameters_behind
from gradguard.report import Cut, Site


def surrogates(bench: Bench) -> list[Cut]:
    behind: dict[Site, set[str]] = {}
    calls: list[tuple[Site, Any, str, list[Any]]] = [
        (k.site, k.function, "", []) for k in bench.allowed_kernels if k.site
    ]
    for balance in bench.balances:
        groups = ((group, balance.graph.calls[index]) for group in balance.groups for index in group.calls)
        calls += [(call.site, call.function, call.applied_at, group.nodes) for group, call in groups]
    for site, function, applied_at, nodes in calls:
        if bench.leniency.is_surrogate(site) and not bench.is_declared(site, function, applied_at):
            behind.setdefault(site, set()).update(parameters_behind(nodes))
    order = bench.replay.step.parameters
    return [
        Cut(site.module, site.operation, site.location, tuple(name for name in order if name in names))
        for site, names in behind.items()
    ]


def about_inexact(bench: Bench) -> list[str]:
    lines = {site.location: (site, size) for site, size in bench.inexact.items()}
    return [
        f"{place(site)} is a solver or an estimator, and is about {percent(size)} off the derivative. "
        "Only a gross error there would fail."
        for site, size in lines.values()
    ]
