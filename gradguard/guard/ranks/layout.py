"""Which ranks hold the same weights, read off the values that they begin with."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from hashlib import sha1
from typing import NamedTuple

import numpy as np
from torch import Tensor

from gradguard._torch import local_part
from gradguard.guard.update.samples import Samples, can_read
from gradguard.observation import Entries
from gradguard.parallel.shards import place_of
from gradguard.step.peers import Peers

Holders = tuple[int, ...]


class _Mark(NamedTuple):
    digest: bytes
    is_constant: bool
    """Zeros, ones or an identity, which shards share as well."""


class Layout:
    def __init__(self, peers: Peers, tensors: Mapping[str, Tensor]) -> None:
        """Every rank makes one at the same time."""
        self.weights = sample_weights(tensors)
        own = {name: _mark(tensors[name], entries) for name, entries in self.weights.items()}
        ranks = peers.gather(own)
        tied, holders = _tied(ranks), defaultdict[Hashable, list[int]](list)
        for rank, marks in enumerate(ranks):
            for name, mark in marks.items():
                holders[_key(name, mark, tied)].append(rank)
        self._shapes = {name: local_part(tensors[name]).shape for name in own}
        self.keys: dict[str, Hashable] = {name: _key(name, mark, tied) for name, mark in own.items()}
        """Replicas have the same, also tied ones under two names."""
        self.holders: dict[str, Holders] = {name: tuple(holders[key]) for name, key in self.keys.items()}
        self.tied = {name for name, mark in own.items() if mark.digest in tied}
        self.constant = [name for name, mark in own.items() if mark.is_constant]
        self._spans = {name: place_of(tensors[name])[1] for name in self.constant}

    def replicas(self, partners: Mapping[str, Sequence[str]] | None, *, has_stages: bool) -> dict[str, Hashable]:
        """The keys of the tensors that are meant to stay equal to another rank's.

        ``partners`` are the weights whose result a constant vector meets before any collective, if that is known.
        """
        varied = {name: self.holders[name] for name in self.holders.keys() - self.constant}
        keys = {name: self.keys[name] for name, holders in varied.items() if len(holders) > 1}
        if has_stages and 2 * len(keys.keys() - self.tied) > len(varied):  # they may be alike by their seed alone
            return {name: keys[name] for name in self.tied}
        for name in (name for name in self.constant if len(self.holders[name]) > 1):
            shards = [each for each in varied if not set(varied[each]).issuperset(self.holders[name])]
            if not shards or self._spans[name].issuperset(self.holders[name]):
                keys[name] = self.keys[name]
            elif (leader := self._leader_of(name, shards, partners)) == name or leader in keys:
                keys[name] = name, self.keys[leader]
        return keys

    def _leader_of(self, name: str, shards: list[str], partners: Mapping[str, Sequence[str]] | None) -> str:
        """The tensor that a constant one is split like. That is itself if it is whole, and none if nothing tells."""
        if partners is None or name not in partners:
            layer = name.rpartition(".")[0]
            beside = (each for each in self.holders if each.rpartition(".")[0] == layer and each not in self.constant)
            return next(beside, "")
        is_as_wide = any(self._shapes[name][-1] in self._shapes[shard] for shard in shards)
        return next((each for each in partners[name] if each in shards and is_as_wide), name)


def sample_weights(tensors: Mapping[str, Tensor]) -> dict[str, Entries]:
    parts = {name: local_part(tensor) for name, tensor in tensors.items()}
    return Samples({name: part for name, part in parts.items() if can_read(part)}).read()


def _mark(tensor: Tensor, entries: Entries) -> _Mark:
    form = repr((tuple(local_part(tensor).shape), place_of(tensor)[0])).encode()
    return _Mark(sha1(form + entries.tobytes()).digest(), len(np.unique(entries[entries != 0])) < 2)


def _tied(ranks: Sequence[Mapping[str, _Mark]]) -> set[bytes]:
    """Values that ranks hold under different names. Copies of one layer or expert differ only in a number."""
    names, repeated = defaultdict[bytes, set[str]](set), set[bytes]()
    for marks in ranks:
        repeated.update(digest for digest, count in Counter(m.digest for m in marks.values()).items() if count > 1)
        for name, mark in marks.items():
            names[mark.digest].update([] if mark.is_constant else [re.sub(r"\d+", "", name)])
    return {digest for digest, found in names.items() if len(found) > 1} - repeated


def _key(name: str, mark: _Mark, tied: Collection[bytes]) -> Hashable:
    return "" if mark.digest in tied else name, mark.digest
