"""Notice the tensors that begin to get a gradient, such as those behind a zero-initialised layer, or never do."""

from collections.abc import Collection
from math import ceil
from typing import NamedTuple

from gradguard.guard.coverage import Coverage
from gradguard.guard.host import Host
from gradguard.guard.later import Later
from gradguard.guard.lull import sizes_of
from gradguard.guard.schedule import EARLY
from gradguard.guard.selection import Selection
from gradguard.guard.turns import PATIENCE

LOOK_AROUND_EVERY = 8
"""Batches between looks for parameters that have been unfrozen or have begun to get a gradient."""
MOST_EARLY_LOOKS = 256
"""At first every batch gets one, which no period of the data can escape."""
LEAST_UPDATES = 8
"""A chain of zero-initialised layers takes an update for each link, and a warm-up one more."""


class _Look(NamedTuple):
    """Its answer is read when the device has long since given it."""

    names: list[str]
    dormant: Collection[str]
    sizes: Later
    batch: int


class FirstGradients:
    def __init__(self, host: Host, selection: Selection, coverage: Coverage, *, seeks: bool) -> None:
        """If it ``seeks``, a tensor that wakes is owed a check."""
        self._host, self._selection, self._coverage = host, selection, coverage
        self._seeks = seeks
        self._unread: _Look | None = None
        self._early_looks, self._first_update = MOST_EARLY_LOOKS, host.step_number()
        self._lively: set[int] | None = set()
        """The batches in which a look has seen any gradient, until the verdict on the dormant layers."""
        self._sought: Collection[str] = ()
        self._seek_from = 0

    def listens(self, batch: int, *, is_due: bool) -> bool:
        return self._unread is not None or self._looks(batch, is_due)

    def _looks(self, batch: int, is_due: bool) -> bool:
        return self._early_looks > 0 or (self._seeks and (is_due or batch % LOOK_AROUND_EVERY == 0))

    def after_backward(self, batch: int, *, is_due: bool) -> None:
        self._read()
        if not self._looks(batch, is_due):
            return
        eligible = self._selection.eligible()
        dormant = dict.fromkeys(self._coverage.dormant(eligible))
        self._early_looks -= 1
        if not dormant:
            self._lively, self._early_looks = None, 0
        else:
            awake = [name for name in eligible if name not in dormant]
            names = list(dict.fromkeys([*dormant, *awake[:1], *awake[-1:]]))  # those two show a lively batch
            sizes = sizes_of({name: eligible[name].grad for name in names}, self._host.device)
            self._unread = _Look(names, dormant, Later(sizes), batch)
        if is_due or self._host.device.type == "cpu":
            self._read()

    def _read(self) -> None:
        look, self._unread = self._unread, None
        if look is None:
            return
        lively = [name for name, size in zip(look.names, look.sizes.read().tolist(), strict=True) if size > 0]
        if lively and self._lively is not None:
            self._lively.add(look.batch)
        if woken := [name for name in lively if name in look.dormant]:
            self._coverage.wake(woken)
            self._sought = {*self._sought, *woken}
            self._seek_from = ceil(look.batch / LOOK_AROUND_EVERY) * LOOK_AROUND_EVERY + 1

    def is_seeking(self, batch: int) -> bool:
        """For a batch in which a tensor that has woken has a gradient again."""
        return self._seeks and bool(self._sought) and 0 <= batch - self._seek_from < PATIENCE

    def finds(self, nonzero: Collection[str]) -> bool:
        return any(name in nonzero for name in self._sought)

    def checked(self, nonzero: Collection[str]) -> None:
        if self.finds(nonzero):
            self._sought = ()

    def layers_without_gradient(self) -> list[str]:
        """Once in a run, when as many batches as the early checks span have had a gradient elsewhere."""
        if self._lively is None or len(self._lively) <= EARLY[-1]:
            return []
        if self._host.step_number() - self._first_update < LEAST_UPDATES:
            return []
        self._read()
        self._lively, self._early_looks = None, 0
        eligible = self._selection.eligible()
        dormant = dict.fromkeys(self._coverage.dormant(eligible))
        awake = {_layer_of(name) for name in eligible if name not in dormant}
        return list(dict.fromkeys(layer for layer in map(_layer_of, dormant) if layer not in awake))


def _layer_of(name: str) -> str:
    return name.rpartition(".")[0] or name
