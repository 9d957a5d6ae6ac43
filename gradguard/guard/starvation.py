"""A cut that leaves a parameter no gradient from one loss is no fault, if another loss gives it one."""

from collections.abc import Collection
from typing import Any, NamedTuple

from torch import Tensor

from gradguard import _torch
from gradguard.guard.host import Host
from gradguard.guard.real_step import RealStep
from gradguard.guard.selection import Selection, parameters_of
from gradguard.guard.turns import PATIENCE, Loss
from gradguard.report import Report

MOST_BATCHES = 256
"""A failure waits no longer for its update."""


class Held(NamedTuple):
    report: Report
    real: RealStep
    loss: Loss | None
    without_grad: Collection[str]
    """The others may hold zeros from before the last update."""
    batch: int


class Starvation:
    """Where another loss may yet follow, such a failure waits for the update, which shows whether one did."""

    def __init__(self, host: Host, selection: Selection) -> None:
        self._host, self._selection = host, selection
        self.held: Held | None = None
        self._since_update: set[Loss] = set()
        self._fed: dict[Loss, set[str]] = {}
        """The parameters that had a gradient at the last update after each loss."""
        self._fed_together: set[str] = set()
        """Those that were saved by a later pass of their own update, which may look just like the first."""
        self._relied_on: set[Loss] = set()
        self._has_dropped = False

    def meet(self, loss: Loss | None) -> None:
        if loss is not None:
            self._since_update.add(loss)
            self._fed.setdefault(loss, set())

    def fed_by_others(self, loss: Loss | None, missing: Collection[str]) -> set[str]:
        others = [each for each in self._fed if loss not in (each, None) and each.idle < PATIENCE]
        self._relied_on.update(each for each in others if not self._fed[each].isdisjoint(missing))
        return self._fed_together.union(*(self._fed[each] for each in others))

    def wants_another_check(self) -> bool:
        """A failure has been dropped, or a loss on which an excuse rested has ended."""
        gone = {loss for loss in self._relied_on if loss.idle >= PATIENCE}
        self._relied_on -= gone
        has_dropped, self._has_dropped = self._has_dropped, False
        return has_dropped or bool(gone)

    def holds(self, report: Report, real: RealStep, loss: Loss | None, missing: Collection[str], batch: int) -> bool:
        host, tensors = self._host, self._selection.tensors
        if not (report.broken and host.may_sum_losses and host.loss_trains_all):
            return False
        cut_off = {name for cut in report.cuts for name in cut.parameters}.intersection(missing)
        if real.updated or not cut_off.issuperset(report.broken):
            return False
        without_grad = {name for name in report.broken if tensors[name].grad is None}
        self.held = self.held or Held(report, real, loss, without_grad, batch)
        return True

    def is_overdue(self, batch: int) -> bool:
        return self.held is not None and batch - self.held.batch >= MOST_BATCHES

    def before_update(self, optimizer: Any) -> None:
        if self._since_update or self._fed_together:
            stepped = set(map(id, parameters_of([optimizer])))
            fed = {n for n, t in self._selection.tensors.items() if id(t) in stepped and t.grad is not None}
            self._fed.update(dict.fromkeys(self._since_update, fed))
            self._since_update, self._fed_together = set(), self._fed_together & fed

    def decide(self) -> Held | None:
        """The failure that has waited, if it stands. If only a part does, another check must find that."""
        held, self.held = self.held, None
        assert held is not None
        gradients = {name: getattr(self._selection.tensors.get(name), "grad", None) for name in held.report.broken}
        fed = [
            name
            for name, gradient in gradients.items()
            if gradient is not None and (name in held.without_grad or _may_be_fed(_torch.local_values(gradient)))
        ]
        self._fed_together.update(fed)
        if fed and held.loss is not None:
            held.loss.checked_at = -1
        self._has_dropped = bool(fed)
        return None if fed else held


def _may_be_fed(gradient: Tensor) -> bool:
    """An empty shard cannot tell, and leaves the failure to the ranks that can."""
    return not gradient.numel() or bool(gradient.any())
