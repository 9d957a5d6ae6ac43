"""Stage 2 for the kernels that no pass can see into. Each is measured alone, and then taken at its word."""

from dataclasses import dataclass, field
from itertools import chain
from math import nan

from gradguard.measure.bench import Bench
from gradguard.measure.excuses import surrogate_for
from gradguard.measure.findings import Finding
from gradguard.measure.groups import Group
from gradguard.measure.kernels import visits
from gradguard.measure.kernels.staircases import flat_operands
from gradguard.measure.kernels.visits import Asked, Results, Visit
from gradguard.measure.solvers import draws_probes
from gradguard.measure.sweeps import Excuse
from gradguard.measurement import FINE, Excused, Gap, Kind, Link, Measurement, Probe
from gradguard.tape.tape import Kernel
from gradguard.tensors import is_coarse

AT_A_TIME = 4
"""Kernels that are measured carefully in one pass. The first fault ends the search."""


@dataclass
class Alone:
    found: list[Measurement | Excused] = field(default_factory=list)
    excuses: dict[Group, Excuse] = field(default_factory=dict)
    suspicions: list[Measurement] = field(default_factory=list)
    """Faults of float32 kernels. They count unless the loss as a whole shows that another layer makes up for them."""


def first_visit(bench: Bench) -> Visit[list[Asked]]:
    """It rides on the comparison's pass."""
    return Visit(bench, set(_to_measure(bench)), visits.QUICKLY)


def _to_measure(bench: Bench) -> list[Kernel]:
    groups = (bench.groups.of_node.get(kernel.node) for kernel in bench.tape.kernels if kernel.opaque)  # type: ignore[arg-type]
    return [g.kernel for g in groups if g and g.kernel and not (g.communicates or bench.is_declared(g))]


def measure_alone(bench: Bench, first: Visit[list[Asked]]) -> Alone:
    results, alone = visits.read(first.results, is_confirmed=False), Alone()
    results |= visits.read(Visit(bench, _unsettled(bench, results), visits.WITH_CURVATURE).run(), is_confirmed=False)
    flat: dict[Kernel, list[int]] = {}
    if bench.leeway.surrogates:
        flat = Visit(
            bench, _unsettled(bench, results), lambda t: [t.launcher.places[i] for i in flat_operands(t)]
        ).run()
    results = _without(results, flat)
    pending = [kernel for kernel in _unsettled(bench, results) if not _is_fine_estimator(bench, kernel)]
    while bench.peers.any(bool(pending)):
        careful = visits.read(Visit(bench, pending[:AT_A_TIME], visits.CAREFULLY).run(), is_confirmed=True)
        results, pending = results | _without(careful, flat), pending[AT_A_TIME:]
        if bench.peers.any(any(f.is_fault and one.standard != FINE for each in careful.values() for one, f in each)):
            break
    for kernel in _to_measure(bench):
        _conclude(bench, kernel, results.get(kernel), first.results.get(kernel, []), flat.get(kernel, []), alone)
    alone.found = list(chain(*bench.peers.gather(alone.found)))
    alone.suspicions = list(chain(*bench.peers.gather(alone.suspicions)))
    return alone


def _is_fine_estimator(bench: Bench, kernel: Kernel) -> bool:
    """Hundreds of launches would only confirm a gap that it is meant to have. The later stages judge it."""
    assert kernel.node is not None
    is_fine = bench.admits_solvers and not is_coarse(kernel.epsilon)
    return is_fine and draws_probes(bench, bench.groups.of_node[kernel.node])


def _without(results: Results, flat: dict[Kernel, list[int]]) -> Results:
    return {k: [pair for pair in each if pair[0].place not in flat.get(k, ())] for k, each in results.items()}


def _unsettled(bench: Bench, results: Results) -> list[Kernel]:
    findings = ((kernel, visits.spoken_for(bench, kernel, each).values()) for kernel, each in results.items())
    return [kernel for kernel, each in findings if not all(finding.is_settled for finding in each)]


def _conclude(
    bench: Bench,
    kernel: Kernel,
    results: list[tuple[Asked, Finding]] | None,
    asked: list[Asked],
    flat: list[int],
    alone: Alone,
) -> None:
    assert kernel.node is not None
    group = bench.groups.of_node[kernel.node]
    if results is None:
        if bench.tape.nodes[kernel.node].arriving:  # it has refused the trial
            unknown = dict.fromkeys(bench.groups.behind([group]), Gap(nan, nan, nan))
            alone.found.append(Measurement(Link.KERNEL, unknown, Probe.APART, False, sites=(kernel.site,)))
            alone.excuses[group] = Excuse(Kind.MEASURED)
        return
    fine = [pair for pair in results if pair[0].standard == FINE]
    alone.found += visits.measurements_of(bench, kernel, [pair for pair in results if pair[0].standard != FINE])
    alone.suspicions += visits.measurements_of(bench, kernel, [pair for pair in fine if pair[1].is_fault])
    if any(one.is_rule for one in asked) and not _unsettled(bench, {kernel: fine}):
        alone.excuses[group] = Excuse(Kind.MEASURED)
        alone.found += [surrogate_for(bench, kernel, flat)] * bool(flat)
