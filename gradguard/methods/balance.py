"""The balance of each operation.

A correct backward satisfies ``⟨grad_out, Δout⟩ = ⟨grad_in, Δin⟩``, where the Δs come from a shifted forward pass.
One set of shifted passes tests every operation at once, and only a faulty one is out of balance. The imbalances
add up to the whole mismatch between backprop and finite differences.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gradguard import _torch
from gradguard.constants import AGREEMENT, HUGE, MARGIN
from gradguard.errors import Abort
from gradguard.methods.directions import Direction, Noise, RandomPart
from gradguard.methods.graph import Call, Edge, Graph, Sighting, is_dense, parameter_of, results_of
from gradguard.methods.readers import Reading, SlopeReader, Stencil, differentiate
from gradguard.replay.context import current
from gradguard.replay.cuts import writes_first_argument
from gradguard.replay.plan import Observer, Plan
from gradguard.replay.replay import Replay
from gradguard.replay.tape import Cursor, Tape
from gradguard.report import Site
from gradguard.tensors import is_coarse, map_tensors, norms, real_entries, tensors_in, to_floats

Excuse = Callable[[Site, Call | None], bool]
"""Whether an imbalance at this site, made by this call, is meant."""

OUTSIDE: Edge = (None, 0)
"""Stands for whatever gives a parameter a gradient that no node sent it. Hooks on leaves are listed there."""
_BY_DESIGN = ("DirichletBackward", "FakeQuantize", "FusedMovingAvgObs", "EmbeddingBagBackward")
"""Nodes whose gradient PyTorch documents as something other than the derivative."""


@dataclass
class Group:
    """Autograd nodes that can only be balanced together, usually those of one call; or one edge with a hook."""

    nodes: list[Any] = field(default_factory=list)
    calls: list[int] = field(default_factory=list)
    edge: Edge | None = None
    excused: bool = False
    communicates: bool = False

    @property
    def origins(self) -> list[Any]:
        return [self.edge[0]] if self.edge else self.nodes


class Balance(SlopeReader):
    """It reads the slope that the loss would have if the excused imbalances were part of it."""

    def __init__(self, replay: Replay, plan: Plan, excuse: Excuse, *, spare_kernels: bool = False) -> None:
        self.replay, self.graph, self._tape = replay, Graph(), Tape()
        self.plan = replace(plan, grad=True, resident=True)
        try:
            outcome = replay.run(
                replace(self.plan, backward=True, observer=self.graph), Cursor(self._tape, recording=True)
            )
        finally:
            self.graph.close()
        self.gradients = outcome.gradients
        self.loss = replay.total_loss(outcome.loss)
        self.groups: list[Group] = []
        self._postings: dict[Hashable, list[_Posting]] = defaultdict(list)
        self._group_of = self._form_groups()
        self._post()
        self._post_outside_the_graph()
        self._spare_kernels, self._coarsest_kernel = spare_kernels, outcome.kernel_epsilon
        self.excuse(excuse)

    def excuse(self, excuse: Excuse) -> None:
        self._latest: tuple[Plan, dict[str, float], Reading] | None = None
        replay, spare_kernels = self.replay, self._spare_kernels
        for group in self.groups:
            group.excused = self._is_excused(group, excuse)
        roundings = [
            max((self.graph.calls[i].kernel_epsilon for i in group.calls), default=0.0) for group in self.groups
        ]
        spared = np.array([spare_kernels and is_coarse(rounding) for rounding in roundings], dtype=bool)
        self.is_counted = np.array([not group.excused for group in self.groups], dtype=bool) & ~spared
        self.is_local = np.array([not group.communicates for group in self.groups], dtype=bool) & self.is_counted
        self.excuses_any = replay.peers.any(not self.is_counted.all())
        counted = [rounding for rounding, counts in zip(roundings, self.is_counted, strict=True) if counts]
        leaves_one_out = max(counted, default=0.0) < max(roundings, default=0.0)
        self.kernel_epsilon = replay.peers.max(max(counted, default=0.0) if leaves_one_out else self._coarsest_kernel)
        self._origin = self._balances(None, 0.0)

    def imbalances(self, direction: Direction, stencil: Stencil) -> Reading:
        """Arrays with one value for each group."""
        nudge = abs(self.replay.peers.total(direction.dot(self.gradients))) / len(direction.parts) ** 0.5
        reading = differentiate(
            lambda multiple: self._balances(direction.times(multiple), nudge * multiple), self._origin, stencil
        )
        if stencil is Stencil.WITH_ERROR and self.exact and direction.change:
            self._latest = self.plan, {name: abs(part.step) for name, part in direction.parts.items()}, reading
        return reading

    def recall(self, steps: Mapping[str, float]) -> Reading | None:
        """The last imbalances with an error bar, if they were read along a random direction with these steps."""
        is_alike = self._latest is not None and self._latest[0] is self.plan and self._latest[1] == steps
        return self._latest[2] if self._latest and is_alike else None

    def read(self, direction: Direction, stencil: Stencil) -> Reading:
        slopes, errors = self.imbalances(direction, stencil)
        slope = direction.dot(self.gradients) + slopes[self.is_counted].sum()
        total, variance = self.replay.peers.sum([slope, np.square(errors[self.is_local]).sum()])
        return Reading(total, self._at_least(variance**0.5, total) if stencil is Stencil.WITH_ERROR else 0.0)

    def rerun(self, shift: Direction | None, observer: Observer) -> float:
        plan = replace(self.plan, shift=shift, observer=observer)
        return self.replay.run(plan, Cursor(self._tape, recording=False)).loss

    def sites(self, group: Group) -> list[Site]:
        if group.edge is not None:
            return self.graph.hooks.get(group.edge, [])
        return list(dict.fromkeys(self.graph.calls[index].site for index in group.calls))

    def _form_groups(self) -> dict[Any, int]:
        """Nodes joined by an edge whose value no call showed go into one group."""
        graph, joined = self.graph, {node: [node] for node in self.graph.nodes}
        for node in graph.nodes:
            for edge in node.next_functions:
                if edge[0] in joined and edge not in graph.sightings and joined[edge[0]] is not joined[node]:
                    small, large = sorted((joined[edge[0]], joined[node]), key=len)
                    large += small
                    joined.update(dict.fromkeys(small, large))
        group_of = {}
        for nodes in {id(nodes): nodes for nodes in joined.values()}.values():
            calls = sorted({index for node in nodes if (index := graph.call_of(node)) is not None})
            group_of.update(dict.fromkeys(nodes, len(self.groups)))
            self.groups.append(Group(nodes, calls, communicates=any(graph.calls[i].communicates for i in calls)))
        return group_of

    def _post(self) -> None:
        graph = self.graph
        for edge in {**graph.sent, **graph.received}:
            where = parameter_of(edge[0]) or graph.sightings.get(edge) or ("loss" if edge == graph.root else None)
            if where is None:
                continue
            entries: dict[int, _Posting] = {}
            flows = [(gradient, self._group_of[node], -1) for node, gradient in graph.sent.get(edge, [])]
            if edge in graph.received:
                flows.append((graph.received[edge], self._group_of[edge[0]], 1))
                if edge in graph.hooks or graph.spoilers:  # otherwise what arrives is what was sent
                    flows += self._edge_flows(edge, flows)
            for gradient, group, sign in flows:
                entries.setdefault(id(gradient), _Posting(gradient, [])).shares.append((group, sign))
            self._postings[where] += entries.values()

    def _post_outside_the_graph(self) -> None:
        """A hook may run a backward pass of its own, as gradient caching does, and a backward may write ``.grad``."""
        sent: dict[str | None, list[Tensor]] = defaultdict(list)
        for edge, flows in self.graph.sent.items():
            sent[parameter_of(edge[0])] += [gradient for _, gradient in flows]
        arrived = {name: real_entries(g) for name, g in self.gradients.items() if g is not None}
        rests = norms(whole - sum(map(real_entries, sent[name])) for name, whole in arrived.items())
        shares = [(len(self.groups), -1)]
        postings = {
            name: _Posting(arrived[name] - sum(map(real_entries, sent[name])), shares)
            for name, rest, whole in zip(arrived, rests, norms(arrived.values()), strict=True)
            if rest > max(AGREEMENT, MARGIN * self.epsilon) * whole
        }
        if postings and self.graph.root[0] is None:
            postings["loss"] = _Posting(torch.full((), self.replay.scale, device="cpu"), [(len(self.groups), 1)])
        for where, posting in postings.items():
            self._postings[where].append(posting)
        self.groups += [Group(edge=OUTSIDE)] * bool(postings)

    def _edge_flows(self, edge: Edge, flows: list[tuple[Tensor, int, int]]) -> list[tuple[Tensor, int, int]]:
        self.groups.append(Group(edge=edge))
        group = len(self.groups) - 1
        mirrored = [(gradient, group, -sign) for gradient, _, sign in flows]
        if edge == self.graph.root:
            mirrored.append((torch.full_like(self.graph.received[edge], self.replay.scale), group, 1))
        return mirrored

    def _is_by_design(self, group: Group) -> bool:
        if any(part in node.name() for node in group.nodes for part in _BY_DESIGN):
            return True
        rounds = any(_torch.node_number(node) in self.graph.rounded_away for node in group.nodes)
        return rounds and not any(self.graph.calls[index].is_custom for index in group.calls)

    def _is_excused(self, group: Group, excuse: Excuse) -> bool:
        calls = [self.graph.calls[index] for index in group.calls]
        hooks = self.sites(group) if group.edge else []
        return (
            self._is_by_design(group)
            or any(excuse(call.site, call) for call in calls)
            or any(excuse(site, None) for site in hooks)
        )

    def _balances(self, shift: Direction | None, nudge: float) -> NDArray[np.float64]:
        calls = self.graph.calls
        excused = {
            i
            for group in self.groups
            for i in group.calls
            if group.excused and (calls[i].is_custom or self._is_by_design(group))
        }
        reader = _Products(self.graph, self._postings, excused if self.wide else (), nudge)
        loss = self.rerun(shift, reader)
        balances = np.zeros(len(self.groups))
        products = [*to_floats(reader.products), *(float(p.gradient) * loss for p in self._postings.get("loss", []))]
        for posting, product in zip([*reader.read, *self._postings.get("loss", [])], products, strict=True):
            for group, sign in posting.shares:
                balances[group] += sign * product
        return balances


@dataclass
class _Posting:
    gradient: Tensor
    shares: list[tuple[int, int]]
    """The groups that ``⟨gradient, value⟩`` goes to, each with a sign."""


class _Products(Observer):
    """Multiplies each recorded gradient with the value that now flows along its edge."""

    def __init__(
        self, graph: Graph, postings: dict[Hashable, list[_Posting]], excused: Collection[int], nudge: float
    ) -> None:
        self._graph, self._postings, self._excused, self._nudge = graph, postings, excused, nudge
        self._count = 0
        self.read: list[_Posting] = []
        self.products: list[Tensor] = []

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], run: Callable[[], Any]) -> Any:
        if _torch.inside_functorch():
            return run()
        index, self._count = self._count, self._count + 1
        if index >= len(self._graph.calls) or self._graph.calls[index].function.__name__ != function.__name__:
            raise Abort("the step takes another course each time that it runs")
        if index == 0:
            standins = current().standins
            for source in standins.sources.values():
                self._multiply(source.name, standins.leaf(source.tensor))
        for position, tensor in enumerate(tensors_in((args, kwargs))):
            self._multiply(Sighting(index, False, position), tensor)
        result = run()
        if index in self._excused and function is not _torch.ModuleHookFunction and not writes_first_argument(function):
            result = self._stir(index, result)
        for position, tensor in enumerate(results_of(function, args, result)):
            self._multiply(Sighting(index, True, position), tensor)
        return result

    def _stir(self, index: int, result: Any) -> Any:
        """A surrogate's forward is often flat. Move its output, or nothing would test the operations after it."""
        positions = iter(range(len(tensors_in(result))))

        def stirred(tensor: Tensor) -> Tensor:
            postings = self._postings.get(Sighting(index, True, next(positions)))
            if not postings or tensor.is_complex() or not is_dense(tensor):
                return tensor
            with _torch.unobserved():
                pattern, norm = tensor.new_zeros(tensor.numel()), float(postings[-1].gradient.norm())
                RandomPart(Noise(index), self._nudge / norm if norm else 0.0).add_to(pattern, 1.0)
                return tensor + pattern.view(tensor.shape).masked_fill(tensor < -HUGE, 0)

        return map_tensors(stirred, result)

    def _multiply(self, where: Hashable, value: Tensor) -> None:
        for posting in self._postings.get(where, ()):
            with _torch.unobserved():
                gradient, entries = real_entries(posting.gradient), real_entries(value.detach())
                if gradient.shape != entries.shape:
                    raise Abort("the step's tensors change shape each time that it runs")
                if self._graph.rounded_away:  # a mask would swamp the sum, and it does not move
                    entries = entries.masked_fill(entries < -HUGE, 0)
                self.read.append(posting)
                self.products.append((gradient * entries).nansum())  # a masked -inf has no gradient
