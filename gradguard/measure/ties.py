"""PyTorch's own operators that have no rule, where they sit on a tie or a kink. Any subgradient is right there."""

from collections.abc import Iterable
from dataclasses import replace

from gradguard.constants import AGREEMENT, MARGIN
from gradguard.measure.bench import Bench
from gradguard.measure.directions import Direction
from gradguard.measure.groups import Group
from gradguard.measure.sweeps import Excuse, Reading, Reference, sweep
from gradguard.measurement import Kind
from gradguard.tape.tape import Phase


def on_ties(
    bench: Bench, reference: Reference, direction: Direction, reading: Reading, suspects: Iterable[Group]
) -> dict[Group, Excuse]:
    built_in, before = [g for g in suspects if g.nodes and g.kernel is None], reading.imbalances

    def tied(groups: list[Group]) -> list[Group]:
        """Their backward keeps the ties of the real values, which the wider forward has broken."""
        if not bench.peers.any(bool(groups)):
            return []
        after = sweep(bench, replace(reference, free_branches=True), direction, groups).imbalances
        return [g for g in groups if abs(after[g]) <= min(AGREEMENT * direction.change, abs(before[g]) / MARGIN**4)]

    def kinked(groups: list[Group]) -> list[Group]:
        """A difference takes the mean of both sides, and their backward one."""
        if not groups or bench.peers.size > 1:
            return []
        nodes = frozenset(number for group in groups for number in group.nodes)
        after = sweep(bench, replace(reference, one_sided=nodes), direction, groups).imbalances
        return [group for group in groups if abs(before[group]) <= MARGIN**2 * abs(after[group] - before[group])]

    comparing = _comparing_in_backward(bench) if built_in else set()
    found = tied([group for group in built_in if group in comparing])
    # One operator's kink changes what a later one gets, so each is asked about again on its own.
    candidates = kinked([group for group in built_in if group not in found])
    for sites in dict.fromkeys(_operators(group) for group in candidates):
        found += kinked([group for group in candidates if _operators(group) == sites])
    return dict.fromkeys(found, Excuse(Kind.MEASURED))


def _operators(group: Group) -> tuple[tuple[str, str], ...]:
    return tuple((site.operation, site.location) for site in group.sites)


def _comparing_in_backward(bench: Bench) -> set[Group]:
    held = (call for call in bench.tape.calls(Phase.BACKWARD) if call.rule and call.rule.is_constant)
    return {bench.groups.of_node[call.node] for call in held if call.node in bench.groups.of_node}
