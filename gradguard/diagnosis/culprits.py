"""From imbalances to places in the user's code. A wrong name is worse than none."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import inf, isfinite

from gradguard.allow import entry_for
from gradguard.constants import AGREEMENT, TINY, TOLERANCE
from gradguard.diagnosis.recomputation import wrong_recomputations
from gradguard.measure.bench import Bench
from gradguard.measure.groups import Group
from gradguard.measure.nodes import Inspection
from gradguard.report import Site
from gradguard.tape.tape import Call, Flow, Kernel, Launch, Phase

_SECOND_PASS = (
    "The gradient comes from a backward pass inside that hook. If the hook runs the forward again, "
    "it must use the same weights, inputs and random numbers, such as dropout's, as the first time."
)
RECOMPUTATION = (
    "Without the checkpoint the gradient is right. Look at use_reentrant, "
    "preserve_rng_state and state that the block changes."
)


@dataclass
class Blame:
    culprits: dict[Site, Kernel | None] = field(default_factory=dict)
    candidates: list[Site] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    allow: list[str] = field(default_factory=list)
    imbalances: dict[str, float] = field(default_factory=dict)
    symptom: str = ""
    """Where the figures alone would mislead."""

    def add(self, sites: list[Site], kernel: Kernel | None = None, *, could_be_meant: bool = False) -> None:
        sites = list(dict.fromkeys(sites))
        if len(sites) != 1:
            self.candidates += [site for site in sites if site not in self.candidates]
        elif sites[0] not in self.culprits:
            self.culprits[sites[0]] = kernel
            if could_be_meant and (entry := entry_for(sites[0], kernel and kernel.function)) not in self.allow:
                self.allow.append(entry)

    def note(self, text: str) -> None:
        self.notes += [text] * (text not in self.notes)


def blame_suspects(bench: Bench, inspection: Inspection, broken: Collection[str], blame: Blame) -> None:
    suspects_or_one = inspection.suspects or _only_one_off(bench, inspection, broken)
    # Beside a gross fault, an imbalance that would fail nothing on its own is no second one.
    sizes = {group: abs(inspection.reading.imbalances.get(group, inf)) for group in suspects_or_one}
    slight = min(TOLERANCE / 2 * inspection.direction.change, TINY * max(filter(isfinite, sizes.values()), default=0.0))
    groups = [group for group, size in sizes.items() if not size < slight]
    suspects = _Suspects(bench, groups)
    recomputed = wrong_recomputations(bench, suspects.calls)
    for site in dict.fromkeys(recomputed.values()):
        blame.add([site])
        blame.note(RECOMPUTATION)
    for group in groups:
        if group not in recomputed and not (recomputed and group.nodes and group.kernel is None):
            suspects.blame(group, blame)
    for group, size in inspection.reading.imbalances.items():
        for site in () if group.communicates or group in inspection.reference.excuses else group.sites[-1:]:
            share = abs(size) / inspection.direction.change
            blame.imbalances[site.module] = max(share, blame.imbalances.get(site.module, 0.0))


def _only_one_off(bench: Bench, inspection: Inspection, broken: Collection[str]) -> list[Group]:
    """Its imbalance is within its wide error bar. But the fault is confirmed, lies behind it, and is no other's."""
    least = AGREEMENT * inspection.direction.change
    off = [group for group, size in inspection.reading.imbalances.items() if not abs(size) <= least]
    is_alone = len(off) == 1 and off[0].is_users and bench.peers.size == 1
    return off if is_alone and set(bench.groups.behind(off)).issuperset(broken) else []


class _Suspects:
    def __init__(self, bench: Bench, groups: list[Group]) -> None:
        self._bench, self._tape, self.calls = bench, bench.tape, {group: list[Call]() for group in groups}
        self._positions = {call: i for i, call in enumerate(self._on_the_way())}
        for call in self._positions:
            for number in {call.node, call.kernel.node if call.kernel and call.node is None else None} - {None}:
                self.calls.get(bench.groups.of_node.get(number), []).append(call)  # type: ignore[arg-type]

    def _on_the_way(self) -> Iterator[Call]:
        return (call for call in self._tape.calls() if type(call.op) is not Launch or call.op.kernel.opaque)

    @cached_property
    def _makers(self) -> dict[int, Call]:
        return {slot: call for call in self._positions for slot in call.made}

    def blame(self, group: Group, blame: Blame) -> None:
        forward = [call for call in self.calls[group] if call.phase is Phase.FORWARD]
        if group.edge is not None:
            self._blame_edge(group, blame)
        elif writers := self._writers(group, forward):
            blame.add(writers)
        elif group.kernel is not None:
            blame.add([group.kernel.site], group.kernel, could_be_meant=True)
        elif kernel := next((call.kernel for call in forward if call.kernel and call.kernel.is_users), None):
            blame.add([kernel.site])
            blame.note(
                f"The step differentiates {kernel.site.operation} itself, and that second derivative is wrong. "
                "Compute the backward from saved inputs and outputs, with operations that autograd can follow."
            )
        elif not group.sites:
            blame.candidates.append(self._unseen(group))
        elif any(call.has_stray_input for call in forward):
            self._blame_stray(group, forward, blame)
        else:  # several calls on one line are one place
            is_one_line = len({(site.module, site.location) for site in group.sites}) == 1
            blame.add(list(group.sites[-1:] if is_one_line else group.sites), could_be_meant=True)

    def _blame_edge(self, group: Group, blame: Blame) -> None:
        flows = (step for step in self._tape.steps if type(step) is Flow and step.edge == group.edge)
        makers = (self._makers.get(flow.gradient.slot) for flow in flows if flow.sender is None)
        spoilers = [call.site for call in makers if call and call.site and call.kernel]
        blame.add(list(group.sites) or spoilers, could_be_meant=bool(group.sites))
        if group is self._bench.groups.outside and group.sites:
            blame.symptom = "not the gradient of the loss that the forward pass computed"
            blame.note(_SECOND_PASS)

    def _writers(self, group: Group, forward: list[Call]) -> list[Site]:
        """Who changed, behind autograd's back, a tensor that this group's operation used or made."""
        own, tape = self.calls[group], self._tape
        began = min((self._positions[call] for call in forward), default=len(self._positions))
        read = [view.slot for call in own for view in call.reads]
        read += [view.slot for edge, view in tape.edges.items() if edge[0] in group.nodes]
        sites = []
        for writer in dict.fromkeys(filter(None, map(self._makers.get, read))):
            is_write = writer.site is not None and writer.phase is not Phase.RECOMPUTED
            is_own = writer in own or (writer.kernel is not None and writer.kernel is group.kernel)
            if is_write and not is_own and self._spoils(writer, read, is_later=self._positions[writer] > began):
                sites.append(writer.site)
        return sites  # type: ignore[return-value]

    def _spoils(self, writer: Call, read: list[int], *, is_later: bool) -> bool:
        if type(writer.op) is Launch:  # whose own outputs come first
            return is_later and any(v and v.slot in read for v in writer.results[len(writer.op.kernel.outputs) :])
        if writer.phase is Phase.BACKWARD:
            return writer.kernel is not None and any(self._was_in_forward(view.slot) for view in writer.written)
        was_tracked = any((maker := self._makers.get(view.slot)) and maker.node is not None for view in writer.written)
        return is_later or not writer.written or (was_tracked and writer.kernel is None)

    def _was_in_forward(self, slot: int) -> bool:
        maker = self._makers.get(slot)
        while maker is not None and maker.phase is Phase.BACKWARD and maker.written:
            maker = self._makers.get(slot := maker.written[0].slot)
        return slot >= 0 and (maker is None or maker.phase is not Phase.BACKWARD)

    def _blame_stray(self, group: Group, forward: list[Call], blame: Blame) -> None:
        """A correct built-in is also out of balance if an input depends on the parameters and has no gradient path."""
        site = group.sites[-1]
        blame.candidates.append(
            replace(site, operation=f"whatever took an input of {site.operation.split()[-1]} out of the graph")
        )

    def _unseen(self, group: Group) -> Site:
        """Nodes from TorchScript or C++ have no call of their own. The next call is the nearest clue."""
        nodes = self._tape.nodes
        near = next((nodes[n].site for n in sorted(nodes) if n > group.nodes[-1] and nodes[n].site), None)
        names = ", ".join(dict.fromkeys(nodes[number].name for number in group.nodes[:4]))
        return Site(
            near.module if near else "", f"{names}, which ran just before", near.location if near else "unknown"
        )
