"""The accounts of a tape's backward pass.

A correct backward satisfies ``⟨grad_out, Δout⟩ = ⟨grad_in, Δin⟩``, where the Δs are the differences that a shift makes.
One pass tests every node at once, and only a faulty one is out of balance. The imbalances add up to the whole misfit
between backprop and finite differences.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from gradguard.report import Site
from gradguard.tape.tape import SEED, Edge, Flow, Kernel, Tape


@dataclass(frozen=True, eq=False)
class Group:
    """Nodes that can only be balanced together, usually just one; or one edge, where hooks run."""

    nodes: tuple[int, ...] = ()
    edge: Edge | None = None
    sites: tuple[Site, ...] = ()
    kernel: Kernel | None = None
    by_design: bool = False
    communicates: bool = False

    @property
    def is_users(self) -> bool:
        """A custom kernel or a hook."""
        return bool((self.kernel and self.kernel.is_users) or (self.edge and self.sites))


class Groups:
    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self.of_node = self._of_nodes()
        edges = {step.edge for step in tape.steps if type(step) is Flow and not isinstance(step.edge, str)}
        self.of_edge: dict[Edge, Group] = {
            e: Group(edge=e, sites=tuple(tape.hooks.get(e, ()))) for e in tape.edges if e in edges
        }
        self.outside = Group(edge="", sites=tuple(tape.hooks.get("", ())))
        """Stands for whatever gives a parameter a gradient that no node sent it. Hooks on leaves are listed here."""
        self.all = [*dict.fromkeys(self.of_node.values()), *self.of_edge.values()]

    def _of_nodes(self) -> dict[int, Group]:
        """Nodes joined by an edge whose value no operator showed go into one group."""
        nodes, joined = self._tape.nodes, {number: [number] for number in self._tape.nodes}
        for number, node in nodes.items():
            for edge in node.edges:
                is_unseen = isinstance(edge, tuple) and edge not in self._tape.edges and edge[0] in joined
                if is_unseen and joined[edge[0]] is not joined[number]:  # type: ignore[index]
                    small, large = sorted((joined[edge[0]], joined[number]), key=len)  # type: ignore[index]
                    large += small
                    joined.update(dict.fromkeys(small, large))
        communicating = {call.node for call in self._tape.calls() if call.traits.collective}
        communicating.update(kernel.node for kernel in self._tape.kernels if kernel.communicates)
        communicating.update(self._tape.placed - {kernel.node for kernel in self._tape.kernels if kernel.is_users})
        groups = {}
        for numbers in {id(numbers): sorted(numbers) for numbers in joined.values()}.values():
            members = [nodes[number] for number in numbers]
            group = Group(
                tuple(numbers),
                sites=tuple(dict.fromkeys(node.site for node in members if node.site)),
                kernel=next((node.kernel for node in members if node.kernel), None),
                by_design=any(node.by_design for node in members),
                communicates=not communicating.isdisjoint(numbers),
            )
            groups.update(dict.fromkeys(numbers, group))
        return groups

    def shares(self, flow: Flow) -> list[tuple[Group, int]]:
        """The groups that ``⟨gradient, Δ⟩`` on this edge goes to, each with a sign."""
        if flow.edge not in self._tape.edges:
            return []
        edge = self.of_edge.get(flow.edge)
        if flow.sender is None:
            return [(self.of_node[flow.edge[0]], 1), *([(edge, -1)] if edge else [])]  # type: ignore[index]
        return [*([] if flow.sender == SEED else [(self.of_node[flow.sender], -1)]), *([(edge, 1)] if edge else [])]

    def behind(self, groups: Iterable[Group]) -> list[str]:
        """The parameters whose gradients pass through them, nearest first."""
        pending: list[Edge | None] = []
        for group in groups:
            if group is self.outside:
                return [name for name, _ in self._tape.weights.values()]
            pending += [group.edge, *((number, 0) for number in group.nodes)]
        return self.behind_edges(pending)

    def after(self, names: Collection[str], groups: Iterable[Group]) -> list[Group]:
        """Those of ``groups`` that pass on a gradient to one of these parameters."""
        reached = set[int]()
        for number, node in sorted(self._tape.nodes.items()):
            if any(edge in names if isinstance(edge, str) else edge[0] in reached for edge in filter(None, node.edges)):
                reached.add(number)
        return [group for group in groups if not reached.isdisjoint(group.nodes)]

    def behind_edges(self, edges: Iterable[Edge | None]) -> list[str]:
        pending, seen, names = list(edges), set[int](), dict[str, None]()
        for edge in pending:
            if isinstance(edge, str):
                names[edge] = None
            elif edge is not None and edge[0] not in seen and edge[0] in self._tape.nodes:
                seen.add(edge[0])
                pending += self._tape.nodes[edge[0]].edges
        return list(names)
