"""Keep account of what lies in each ``.grad``: which passes put it there, and what became of them."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from gradguard.observation import Discarded, Entries, Handover, Sketch, Sketches


@dataclass(eq=False)
class _Pass:
    line: str
    is_used: bool
    reached: list[str] = field(default_factory=list)
    lost: set[str] = field(default_factory=set)
    applied_by: set[int] = field(default_factory=set)


@dataclass
class _Account:
    held: Sketch | None = None
    total: Sketch | None = None
    """Of all passes since the last update, also those that were cleared."""
    passes: list[_Pass] = field(default_factory=list)
    applied: Sketch | None = None
    applied_by: int = -1
    leftover: Sketch | None = None
    foreign_to: Collection[str] = ()
    """All that a pass reached which was added to another optimizer's."""


class Accounts:
    def __init__(self) -> None:
        self._accounts: defaultdict[str, _Account] = defaultdict(_Account)
        self._passes: list[_Pass] = []
        self._weights: Mapping[str, Entries] = {}
        self._is_spoilt = False
        self.reached: dict[str, None] = {}
        self.cleared: set[str] = set()
        self.moved: set[str] = set()
        self.skips, self.nonfinite = 0, tuple[str, ...]()

    def see_weights(self, weights: Mapping[str, Entries]) -> None:
        """Whatever moves a weight may have read its gradient, as the first half of SAM does."""
        for name in weights.keys() & self._weights.keys():
            if weights[name].tobytes() != self._weights[name].tobytes():
                self.moved.add(name)
                self._accounts[name].total = None
                for each in self._accounts[name].passes:
                    each.is_used = True
        self._weights = weights

    def before_backward(self, gradients: Sketches) -> None:
        self._note_cleared(gradients, list(self._accounts))
        self._is_spoilt = self._is_spoilt and not all(sketch.is_finite for sketch in gradients.values())
        for name, sketch in gradients.items():
            if sketch.norm:
                account = self._accounts[name]
                account.held = sketch
                if account.applied is not None and not account.passes:
                    account.leftover = sketch

    def after_backward(self, gradients: Sketches, line: str, *, has_other_use: bool) -> None:
        this = _Pass(line, has_other_use)
        for name, sketch in gradients.items():
            account = self._accounts[name]
            if sketch.norm and not sketch.equals(account.held):
                this.reached.append(name)
                if any(earlier.applied_by for earlier in account.passes):
                    account.foreign_to = this.reached
                account.held, account.total = sketch, sketch.plus(account.held, -1).plus(account.total)
                account.passes.append(this)
        self._passes += [this] * bool(this.reached)
        self.reached.update(dict.fromkeys(this.reached))
        if nonfinite := tuple(name for name in this.reached if not gradients[name].is_finite):
            self.skips, self._is_spoilt, self.nonfinite = self.skips + (not self._is_spoilt), True, nonfinite
        if self._is_spoilt:  # the whole window is rightly thrown away
            self._passes.clear()
            for account in self._accounts.values():
                account.total = None

    def update(self, optimizer: int, names: Collection[str], given: Sketches) -> Handover | None:
        """None if the optimizer is about to skip it."""
        if not all(sketch.is_finite for sketch in given.values()):
            return None
        accounts = {name: self._accounts[name] for name in names}
        added = {name: account for name, account in accounts.items() if account.passes}
        accumulated = {name: account.held for name, account in added.items() if account.held}
        totals = {name: account.total for name, account in accounts.items() if account.total}
        leftovers = {name: (a.leftover, a.applied) for name, a in added.items() if a.leftover and a.applied}
        for name in given.keys() & self.reached.keys() - added.keys():
            if accounts[name].applied_by == optimizer and given[name].equals(accounts[name].applied):
                leftovers[name] = given[name], given[name]
        foreign = [name for name, a in added.items() if a.foreign_to and all(n in names for n in a.foreign_to)]
        self._note_cleared(given, names)
        handover = Handover(
            accumulated, given, [totals], leftovers=leftovers, foreign=foreign, discarded=self.take_discarded(names)
        )
        for name in (name for name, sketch in given.items() if sketch.norm):
            for each in accounts[name].passes:
                each.is_used = True
                each.applied_by.add(optimizer)
            self._accounts[name] = _Account(given[name], applied=given[name], applied_by=optimizer)
        for name in names:
            self._accounts[name].total = None
        if self._is_spoilt and not any(sketch.norm for sketch in given.values()):
            return None
        self.skips = 0
        return handover

    def take_discarded(self, names: Collection[str]) -> Discarded:
        gone = [p for p in self._passes if len(p.lost) == len(p.reached) and not p.lost.isdisjoint(names)]
        self._passes = [each for each in self._passes if not each.is_used and each not in gone]
        unused = [each for each in gone if not each.is_used]
        return Discarded(tuple(unused[0].reached), len(unused), unused[0].line) if unused else Discarded()

    def _note_cleared(self, gradients: Sketches, names: Iterable[str]) -> None:
        for name in names:
            if name not in gradients or not gradients[name].norm:
                account = self._accounts[name]
                for each in account.passes:
                    each.lost.add(name)
                    self.cleared.add(name)
                self._accounts[name] = _Account(total=account.total)
