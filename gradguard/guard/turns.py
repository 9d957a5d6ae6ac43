"""Tell apart the losses that a run takes in turn, so that none of them slips between the scheduled checks."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

from gradguard.guard.host import Host
from gradguard.guard.schedule import EARLY
from gradguard.guard.selection import Selection, parameters_of

PATIENCE = 32
"""Batches for which a loss is waited for."""
MOST_PLACES, MOST_LOSSES = 16, 8
"""The latter for each place. Further ones meet only the scheduled checks."""
MOST_NODES = 256
"""Of a graph, in the search for the parameter that is nearest to its loss."""


@dataclass(eq=False)
class Loss:
    turn: int = -1
    """Counts the batches that have had it, from zero."""
    batch: int = -1
    """The latest of those."""
    checked_at: int = -1
    """A turn."""
    passed_over: int = 0
    """Scheduled checks since then."""
    tries: int = 0
    """Turns since then at which a check was owed."""
    absences: int = 0
    """Batches of its own place since its last turn."""
    idle: int = 0
    """Batches of any place since its last turn."""


@dataclass
class _Place:
    batches: int = 0
    losses: dict[Hashable, Loss] = field(default_factory=dict)


class Turns:
    """A loss is known by the place that asks for it, before its step, and by the shape of its graph, afterwards.

    Losses are surveyed only at the start, in batches that may be checked, and while one has early checks left.
    """

    def __init__(self, host: Host, selection: Selection, *, scheduled: bool) -> None:
        self._host, self._selection = host, selection
        self._early = EARLY[:1] if scheduled else EARLY
        self._places: defaultdict[Hashable, _Place] = defaultdict(_Place)
        self.losses: list[Loss] = []
        self._place: _Place | None = None
        self._where: Hashable = None
        self._batch = self._left = 0
        self.is_surveying = False

    def begin_batch(self, batch: int, where: Hashable, *, may_be_checked: bool) -> bool:
        """Says whether this batch may bring a loss that is owed a check. Ranks may be at different places."""
        key, self._batch, self._where = None if self._host.world_size > 1 else where, batch, where
        self._place = place = self._places[key] if key in self._places or len(self._places) < MOST_PLACES else None
        if place is None:
            self.is_surveying = False
            return False
        expected = [loss for loss in place.losses.values() if loss.absences < PATIENCE]
        is_new = bool(self.losses) and not place.batches
        is_owed = is_new or any(self._is_owed(loss, loss.turn + 1) for loss in expected)
        has_early_left = len(self.losses) > 1 and any(loss.checked_at < self._early[-1] for loss in expected)
        self.is_surveying = may_be_checked or is_owed or has_early_left or self._left > 0
        if self.is_surveying:
            place.batches, self._left = place.batches + 1, self._left - 1
            for loss in place.losses.values():
                loss.absences += 1
            for loss in self.losses:
                loss.idle += 1
        return is_owed

    def meet(self, node: Any) -> Loss | None:
        """The loss that a backward pass is about to start from."""
        shape = self._where, self._shape_of(node)
        assert self._place is not None
        known = self._place.losses
        if shape not in known and len(known) < MOST_LOSSES:
            known[shape], self._left = Loss(), 2 * PATIENCE
            self.losses.append(known[shape])
        if (loss := known.get(shape)) is not None and loss.batch != self._batch:
            if loss.tries >= PATIENCE:  # it cannot be checked, or never has a gradient
                self.checked(loss)
            loss.turn, loss.batch, loss.absences, loss.idle = loss.turn + 1, self._batch, 0, 0
            loss.tries += self.is_owed(loss)
        return loss

    def is_owed(self, loss: Loss | None) -> bool:
        return loss is not None and self._is_owed(loss, loss.turn)

    def _is_owed(self, loss: Loss, turn: int) -> bool:
        is_early = any(loss.checked_at < early <= turn for early in self._early)
        return len(self.losses) > 1 and (is_early or loss.passed_over > len(self.losses))

    def checked(self, loss: Loss | None) -> None:
        if loss is not None:
            loss.checked_at, loss.passed_over, loss.tries = loss.turn, 0, 0

    def scheduled_check_ends(self) -> None:
        for loss in self.losses:
            loss.passed_over += 1

    def _shape_of(self, node: Any) -> Hashable:
        """The nearest parameter and the operations up to it, which dropped layers and routed experts leave alone.

        A generator's loss may end just like its critic's, so the optimizers that it reaches count too.
        """
        names = {id(tensor): name for name, tensor in self._selection.tensors.items()}
        operations, nearest = set[str](), ""
        for count, each in enumerate(_breadth_first(node)):
            if (nearest := names.get(id(getattr(each, "variable", None)), "")) or count == MOST_NODES:
                break
            operations.add(type(each).__name__)
        optimizers, trained = self._host.optimizers(), list[bool]()
        if len(optimizers) > 1:
            leaves = {id(each.variable) for each in _breadth_first(node) if hasattr(each, "variable")}
            trained = [not leaves.isdisjoint(map(id, parameters_of([optimizer]))) for optimizer in optimizers]
        return nearest, frozenset(operations), tuple(trained)


def _breadth_first(root: Any) -> Iterator[Any]:
    nodes, seen = [] if root is None else [root], {None, root}
    for node in nodes:
        yield node
        for earlier, _ in node.next_functions:
            if earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)
