"""Compare the weights that several ranks hold. All ranks call each method here together."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence

import numpy as np
from torch import Tensor

from gradguard.guard.ranks.company import Company
from gradguard.guard.ranks.layout import Layout, sample_weights
from gradguard.observation import Drift, Entries, Replicas
from gradguard.step.peers import Peers


class ReplicaWatch:
    def __init__(self, company: Company, tensors: Callable[[], Mapping[str, Tensor]]) -> None:
        self._company, self._tensors = company, tensors
        self._layout: Layout | None = None
        self.partners: Mapping[str, Sequence[str]] | None = None
        self.shards: Collection[str] = ()
        """They are equal, and a check has shown them to be parts all the same."""
        self._by_gradient: set[str] = set()
        """They have begun with different values, and are given the same gradient."""
        self.unequal: Collection[str] = ()
        """These were given different gradients at the latest update that was followed."""
        self._latest: dict[str, tuple[Entries, float]] = {}

    def layout(self, peers: Peers) -> Layout:
        """It is first asked for before any update."""
        if peers.any(self._layout is None) or self._layout is None:
            self._layout = Layout(peers, self._tensors())
            self._latest = {name: (entries, 0.0) for name, entries in self._layout.weights.items()}
        return self._layout

    @property
    def is_ready(self) -> bool:
        return self._layout is not None

    def keys(self) -> dict[str, Hashable]:
        assert self._layout is not None
        found = self._layout.replicas(self.partners, has_stages=self._company.is_declined)
        found |= {name: name for name in self._by_gradient}
        return {name: key for name, key in found.items() if name not in self.shards}

    def in_doubt(self, keys: Collection[str]) -> list[str]:
        """Tensors that may or may not be replicas, as far as these ``keys`` knew."""
        assert self._layout is not None
        alike = (name for name, holders in self._layout.holders.items() if len(holders) > 1)
        return [name for name in (*alike, *self._by_gradient) if name not in keys]

    def learn(self, same_gradient: Mapping[str, int]) -> None:
        """So many ranks have given each of these the same gradient."""
        assert self._layout is not None
        holders, keys = self._layout.holders, self.keys()
        self._by_gradient.update(
            name for name, count in same_gradient.items() if name not in keys or count > len(holders.get(name, ()))
        )

    def compare(self, peers: Peers) -> Replicas:
        keys, tensors = self.keys(), self._tensors()
        now = sample_weights({name: tensors[name] for name in keys if name in tensors and name in self._latest})
        sums, own = peers.add_by_key({keys[name]: entries for name, entries in now.items()}), {}
        for name, entries in now.items():
            (total, count), (before, was_apart) = sums[keys[name]], self._latest[name]
            apart = float(np.linalg.norm(entries - total / count))
            apart *= apart > count * np.finfo(np.float64).eps * float(np.linalg.norm(entries))
            self._latest[name] = entries, apart
            if apart > was_apart and len(before) == len(entries):
                own[name] = Drift(apart - was_apart, float(np.linalg.norm(entries - before)), name not in self.unequal)
        found = (item for each in peers.gather(own) for item in each.items())
        return Replicas(dict(sorted(found, key=lambda item: item[1].share)))
