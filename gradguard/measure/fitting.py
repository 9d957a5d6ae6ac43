"""Find the convention by which the ranks' gradients add up, whatever faults their own nodes have."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from math import isclose

import numpy as np
import torch

from gradguard.constants import AGREEMENT, FLOAT32_NOISE, MARGIN
from gradguard.measure.bench import Bench
from gradguard.measure.convention import Convention
from gradguard.measure.sweeps import Reference, sweep
from gradguard.tape.patterns import WIDTH, Projection, pattern
from gradguard.tape.tape import SEED, Edge, Flow, Phase

Holders = Mapping[str, tuple[int, ...]]
FIGURES = 8
"""By which a gradient is known to other ranks. A tensor with fewer entries may agree with another by chance."""
NEARLY = 0.25
"""Gradients that are this close may be one, of which a fault has spoilt one rank's."""


class Fitter:
    """All ranks use theirs together."""

    def __init__(self, bench: Bench, holders: Holders) -> None:
        self._peers, self._holders = bench.peers, holders
        self._exercised = [name for name, norm in bench.profile.real.items() if norm]
        self._exactly = max(1e-5, bench.epsilon / MARGIN)
        sampled = (source for source in bench.replay.sources if source.name in bench.real.gradients)
        self._shards = {source.name: source.shard for source in sampled if source.name and source.shard}
        found = {n: g for n, g in bench.real.gradients.items() if g is not None and len(holders.get(n, ())) > 1}
        self._large = {name for name, gradient in found.items() if gradient.numel() >= FIGURES}
        rows = [torch.nn.functional.pad(row, (0, WIDTH - len(row))).cpu() for row in map(Projection(0), found.values())]
        figures = (torch.stack(rows).double() @ pattern((WIDTH, FIGURES), 0).double()).numpy() if rows else ()
        self._figures = bench.peers.gather(dict(zip(found, figures, strict=True)))
        losses = bench.peers.gather(bench.real.loss)
        self._losses = min(sum(isclose(loss, other, rel_tol=1e-6) for other in losses) for loss in set(losses))

    def for_this_check(self, convention: Convention) -> Convention:
        twins = self._twins(convention.tolerance, convention.shards)
        copies = {name: len(twins.get(name, [0])) for name in self._exercised}
        copies |= {name: copies.get(name, 1) / ratio for name, ratio in convention.corrections.items()}  # type: ignore[misc]
        spread = {name: shard.copies for name, shard in self._shards.items()}  # a check has divided by these itself
        gains = {name: count / spread.get(name, 1) for name, count in copies.items()}
        alike = {name: ranks for name, ranks in self._holders.items() if len(ranks) > 1} if convention.pools else twins
        return replace(convention, alike=alike, copies=copies, gains=gains)

    def guess(self, corrections: Mapping[str, float]) -> Convention:
        """Equal gradients count once, and so do equal losses."""
        plain, whole = (self.for_this_check(Convention(each, 1.0, corrections)) for each in (None, self._exactly))
        has_twins = self._peers.any(whole.alike != plain.alike)
        return replace(whole, factor=float(self._losses)) if has_twins or self._losses > 1 else plain

    def fit(self, bench: Bench, corrections: Mapping[str, float]) -> Convention | None:
        """One under which the nodes that do not communicate account for the whole misfit. The tape needs a backward."""
        size, guess = self._peers.size, self.guess(corrections)
        counts = [count for count in range(2, size + 1) if size % count == 0]
        factors = dict.fromkeys([1.0, guess.factor, *map(float, counts), *(1 / count for count in counts)])
        kinds = [self.for_this_check(Convention(each, 1.0, corrections)) for each in (None, self._exactly, NEARLY)]
        inner = frozenset(self._peers.union(_only_behind_sums(bench).intersection(kinds[1].alike)))
        kinds += [self.for_this_check(replace(kinds[1], shards=inner))] * bool(inner)
        profile = bench.profile.under(Convention(alike=self.for_this_check(Convention(pools=True)).alike))
        profile = profile.expecting(idle=[name for name in bench.names if profile.is_tiny(name)])
        if not (names := next((band for band in profile.bands(bench.names) if profile.norm[band[0]]), [])):
            return guess
        direction = profile.direction(profile.scaling(names), signed=False)
        noise = FLOAT32_NOISE * len(names) ** 0.5 if bench.wide == torch.float32 else AGREEMENT
        local = [group for group in bench.groups.all if not group.communicates]
        for held in dict.fromkeys((bench.exempt_cuts.union(bench.reported_cuts), bench.exempt_cuts)):
            reading = sweep(bench, Reference(bench.wide, held), direction, local)
            imbalances = dict(enumerate(reading.imbalances[group] for group in local))
            for kind in kinds:
                predicted = sum(dot / kind.gains.get(name, 1) for name, dot in reading.dots.items())
                total = self._peers.total(predicted + kind.share_of(imbalances, self._peers))
                for factor in factors:
                    if abs(reading.slope - factor * total) <= MARGIN * noise * direction.change * max(factor, 1):
                        return replace(kind, factor=factor)
        return None

    def nearest(self, corrections: Mapping[str, float]) -> Convention:
        """Where none fits. A fault on one rank may have parted its gradients from those of ranks with the same loss."""
        guess = self.guess(corrections)
        return self.for_this_check(replace(guess, tolerance=NEARLY)) if self._losses > 1 else guess

    def _twins(self, tolerance: float | None, shards: Collection[str]) -> dict[str, tuple[int, ...]]:
        own, found = {name: each for name, each in self._figures[self._peers.rank].items() if name not in shards}, {}
        for name, figures in own.items() if tolerance is not None else ():
            ranks = [rank for rank in self._holders[name] if name in self._figures[rank]]
            gaps = np.linalg.norm([self._figures[rank][name] - figures for rank in ranks], axis=1)
            found[name] = tuple(np.array(ranks)[gaps < (tolerance or 0.0) * np.linalg.norm(figures)].tolist())
        usual = {ranks for name, ranks in found.items() if name in self._large}
        has_no_other = all(len(ranks) < 2 for ranks in usual)
        found = {n: ranks for n, ranks in found.items() if len(ranks) > 1 and (ranks in usual or has_no_other)}
        replicas = {name: shard.replica_ranks for name, shard in self._shards.items() if shard.copies > 1}
        return replicas | {n: ranks for n, ranks in found.items() if set(ranks).issuperset(replicas.get(n, ()))}


def _only_behind_sums(bench: Bench) -> set[str]:
    """The weights whose gradient last crossed ranks where only the forward communicates, on every path."""
    tape, names = bench.tape, {False: set[str](), True: set[str]()}
    in_backward = {call.node for call in tape.calls(Phase.BACKWARD) if call.traits.collective}
    pending: list[tuple[Edge | None, bool]] = [
        (s.edge, False) for s in tape.steps if type(s) is Flow and s.sender == SEED
    ]
    seen = set(pending)
    for edge, is_inner in pending:
        if isinstance(edge, str):
            names[is_inner].add(edge)
        elif edge is not None and (node := tape.nodes.get(edge[0])) is not None:
            is_inner = edge[0] not in in_backward and (is_inner or bool(node.kernel and node.kernel.communicates))
            pending += (fresh := {(each, is_inner) for each in node.edges} - seen)
            seen |= fresh
    return names[True] - names[False]
