"""The balance of each operation.

A correct backward satisfies ``⟨grad_out, Δout⟩ = ⟨grad_in, Δin⟩``, where the Δs come from a shifted forward pass.
One set of shifted passes tests every operation at once, and only a faulty one leaks. The leaks add up to the whole
mismatch between backprop and finite differences.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gradguard import _torch
from gradguard.errors import Abort
from gradguard.probes.directions import Direction, Noise, RandomPart
from gradguard.probes.gauges import Gauge, Points, Reading, differentiate
from gradguard.probes.graph import Call, Edge, Graph, Sighting, is_dense, parameter_of, results_of
from gradguard.replay.always_held import HUGE
from gradguard.replay.context import current
from gradguard.replay.cuts import writes_first_argument
from gradguard.replay.plan import Observer, Plan
from gradguard.replay.replay import Replay
from gradguard.replay.tape import Cursor, Tape
from gradguard.report import Site
from gradguard.tensors import map_tensors, real_entries, tensors_in, to_floats

Excuse = Callable[[Site, Call | None], bool]
"""Whether a leak at this site, made by this call, is meant."""

_BY_DESIGN = ("DirichletBackward", "FakeQuantize", "FusedMovingAvgObs", "EmbeddingBagBackward")
"""Nodes whose gradient PyTorch documents as something other than the derivative."""


@dataclass
class Account:
    """Autograd nodes that can only be balanced together, usually those of one call; or one edge with a hook."""

    nodes: list[Any] = field(default_factory=list)
    calls: list[int] = field(default_factory=list)
    edge: Edge | None = None
    excused: bool = False
    communicates: bool = False


class Ledger(Gauge):
    """As a gauge, it reads the slope that the loss would have if the excused leaks were part of it."""

    def __init__(self, replay: Replay, plan: Plan, excuse: Excuse) -> None:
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
        self.island_epsilon = replay.peers.max(outcome.island_epsilon)
        self.accounts: list[Account] = []
        self._postings: dict[Hashable, list[_Posting]] = defaultdict(list)
        self._account_of = self._open_accounts()
        self._post()
        for account in self.accounts:
            account.excused = self._is_excused(account, excuse)
        self._origin = self._balances(None, 1.0, 0.0)

    def leaks(self, direction: Direction, points: Points, stride: float = 1.0) -> Reading:
        """Arrays with one value for each account."""
        nudge = abs(self.replay.peers.total(direction.dot(self.gradients))) / len(direction.parts) ** 0.5

        def at(multiple: float) -> NDArray[np.float64]:
            return self._balances(direction.times(multiple), stride * abs(multiple), nudge * multiple)

        return differentiate(at, self._origin, points)

    def read(self, direction: Direction, points: Points, stride: float = 1.0) -> Reading:
        leaks = self.leaks(direction, points, stride)
        counted = np.array([not account.excused for account in self.accounts], dtype=bool)
        local = np.array([not account.communicates for account in self.accounts], dtype=bool)
        slope = direction.dot(self.gradients) + leaks.slope[counted].sum()
        total, variance = self.replay.peers.sum([slope, np.square(leaks.error[counted & local]).sum()])
        return Reading(total, variance**0.5)

    def rerun(self, shift: Direction | None, observer: Observer, stride: float = 1.0) -> float:
        plan = replace(self.plan, shift=shift, stride=stride, observer=observer)
        return self.replay.run(plan, Cursor(self._tape, recording=False)).loss

    def sites(self, account: Account) -> list[Site]:
        if account.edge is not None:
            return self.graph.hooks.get(account.edge, [])
        return list(dict.fromkeys(self.graph.calls[index].site for index in account.calls))

    def _open_accounts(self) -> dict[Any, int]:
        """Nodes joined by an edge whose value no call showed go into one account."""
        graph, group = self.graph, {node: [node] for node in self.graph.nodes}
        for node in graph.nodes:
            for edge in node.next_functions:
                if edge[0] in group and edge not in graph.sightings and group[edge[0]] is not group[node]:
                    small, large = sorted((group[edge[0]], group[node]), key=len)
                    large += small
                    group.update(dict.fromkeys(small, large))
        account_of = {}
        for nodes in {id(nodes): nodes for nodes in group.values()}.values():
            calls = sorted({index for node in nodes if (index := graph.call_of(node)) is not None})
            account_of.update(dict.fromkeys(nodes, len(self.accounts)))
            self.accounts.append(Account(nodes, calls, communicates=any(graph.calls[i].communicates for i in calls)))
        return account_of

    def _post(self) -> None:
        graph = self.graph
        for edge in {**graph.sent, **graph.received}:
            where = parameter_of(edge[0]) or graph.sightings.get(edge) or ("loss" if edge == graph.root else None)
            if where is None:
                continue
            entries: dict[int, _Posting] = {}
            flows = [(gradient, self._account_of[node], -1) for node, gradient in graph.sent.get(edge, [])]
            if edge in graph.received:
                flows.append((graph.received[edge], self._account_of[edge[0]], 1))
                if edge in graph.hooks or graph.spoilers:  # otherwise what arrives is what was sent
                    flows += self._edge_flows(edge, flows)
            for gradient, account, sign in flows:
                entries.setdefault(id(gradient), _Posting(gradient, [])).shares.append((account, sign))
            self._postings[where] += entries.values()

    def _edge_flows(self, edge: Edge, flows: list[tuple[Tensor, int, int]]) -> list[tuple[Tensor, int, int]]:
        self.accounts.append(Account(edge=edge))
        account = len(self.accounts) - 1
        mirrored = [(gradient, account, -sign) for gradient, _, sign in flows]
        if edge == self.graph.root:
            mirrored.append((torch.full_like(self.graph.received[edge], self.replay.scale), account, 1))
        return mirrored

    def _is_by_design(self, account: Account) -> bool:
        if any(part in node.name() for node in account.nodes for part in _BY_DESIGN):
            return True
        rounds = any(_torch.node_number(node) in self.graph.rounded_away for node in account.nodes)
        return rounds and not any(self.graph.calls[index].is_custom for index in account.calls)

    def _is_excused(self, account: Account, excuse: Excuse) -> bool:
        calls = [self.graph.calls[index] for index in account.calls]
        hooks = self.sites(account) if account.edge else []
        return (
            self._is_by_design(account)
            or any(excuse(call.site, call) for call in calls)
            or any(excuse(site, None) for site in hooks)
        )

    def _balances(self, shift: Direction | None, stride: float, nudge: float) -> NDArray[np.float64]:
        calls = self.graph.calls
        excused = {
            i
            for account in self.accounts
            for i in account.calls
            if account.excused and (calls[i].is_custom or self._is_by_design(account))
        }
        reader = _Reader(self.graph, self._postings, excused if self.wide else (), nudge)
        loss = self.rerun(shift, reader, stride)
        balances = np.zeros(len(self.accounts))
        products = [*to_floats(reader.products), *(float(p.gradient) * loss for p in self._postings.get("loss", []))]
        for posting, product in zip([*reader.read, *self._postings.get("loss", [])], products, strict=True):
            for account, sign in posting.shares:
                balances[account] += sign * product
        return balances


@dataclass
class _Posting:
    gradient: Tensor
    shares: list[tuple[int, int]]
    """The accounts that ``⟨gradient, value⟩`` goes to, each with a sign."""


class _Reader(Observer):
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
