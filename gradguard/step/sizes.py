"""How large a step's parameters are, which sets how far they may be moved."""

from math import inf
from statistics import median

from gradguard.step.peers import Peers
from gradguard.step.step import Step
from gradguard.tensors import norms

ENTRIES_READ = 1 << 16
"""The first entries give a tensor's size well enough, and save a read of the whole model."""


class WeightSizes:
    def __init__(self, step: Step) -> None:
        self._step = step
        self._counts: dict[str, float] = {}
        self._sizes: dict[str, float] = {}

    def of(self, names: list[str], peers: Peers) -> tuple[dict[str, float], dict[str, float]]:
        """The number of entries in each parameter, and their typical size. Zeros borrow the size of the others."""
        if missing := [name for name in names if name not in self._sizes]:
            self._measure(missing, peers)
        least = 0.1 * median([size for size in self._sizes.values() if 0 < size < inf] or [1.0])
        sizes = {name: max(least, min(self._sizes[name], 1e30)) for name in names}
        return {name: self._counts[name] for name in names}, sizes

    def _measure(self, names: list[str], peers: Peers) -> None:
        weights = [self._step.local(name) for name in names]
        heads = [w if w.numel() <= ENTRIES_READ else w.reshape(-1)[:ENTRIES_READ] for w in weights]
        counts, lengths = (peers.sum([tensor.numel() for tensor in tensors]) for tensors in (weights, heads))
        squares = peers.sum([norm**2 for norm in norms(heads)])
        for name, count, square, length in zip(names, counts, squares, lengths, strict=True):
            self._counts[name], self._sizes[name] = max(count, 1), (square / max(length, 1)) ** 0.5
