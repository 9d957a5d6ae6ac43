"""Read off a tape which parameters, and which cuts, lie behind each value."""

from collections.abc import Collection, Iterable
from functools import cached_property

from gradguard.report import Site
from gradguard.tape.schedule import Tap, program_of
from gradguard.tape.tape import Call, Phase, Tape, View
from gradguard.tensors import EPSILON


class Dataflow:
    def __init__(self, tape: Tape) -> None:
        self._tape = tape

    @cached_property
    def to_the_loss(self) -> list[Call]:
        """The calls that the loss depends on."""
        assert self._tape.loss is not None
        steps: list[Call | Tap] = [*self._tape.calls(Phase.FORWARD), Tap(print, [self._tape.loss])]
        return [step for step, *_ in program_of(steps, is_shifted=False, is_frugal=False) if isinstance(step, Call)]

    @cached_property
    def constants(self) -> int:
        """How many tensors of floats the loss takes in that the step has made, and no operator."""
        read = {view.slot for call in self.to_the_loss for view in call.reads if view.dtype in EPSILON}
        return len(read.intersection(self._tape.made_in_step))

    @cached_property
    def _masks(self) -> tuple[list[str], dict[int, int]]:
        """For each slot, a bit for each parameter that it depends on, through cuts or not."""
        names = list(dict.fromkeys(name for name, _ in self._tape.weights.values()))
        bits = {name: 1 << i for i, name in enumerate(names)}
        masks = {slot: bits[name] for slot, (name, _) in self._tape.weights.items()}
        for call in self._tape.calls(Phase.FORWARD):
            mask = 0
            for slot in () if _is_constant(call) else call.needed:
                mask |= masks.get(slot, 0)
            for view in filter(None, call.results):
                is_kept = call.passes_difference and view.previous is not None
                masks[view.slot] = masks.get(view.previous, 0) if is_kept else mask * (view.dtype in EPSILON)  # type: ignore[arg-type]
        return names, masks

    def behind(self, views: Iterable[View]) -> set[str]:
        (names, masks), mask = self._masks, 0
        for view in views:
            mask |= masks.get(view.slot, 0)
        return {name for i, name in enumerate(names) if mask >> i & 1}

    @cached_property
    def cuts(self) -> dict[Site, list[View]]:
        """The cuts through which a difference could reach the loss, with what each takes out of the graph."""
        found: dict[Site, list[View]] = {}
        loss = self._tape.loss
        for call in self._reached_by_differences(held=()) if self._tape.cuts else ():
            for view in call.reads:
                if (site := view.cut or call.cut) is not None:
                    found.setdefault(site, []).append(view)
        if loss is not None and loss.cut is not None:
            found.setdefault(loss.cut, []).append(loss)
        return {site: views for site, views in reversed(found.items()) if self.behind(views)}

    def tracked_inputs(self, among: Collection[int]) -> set[int]:
        """Those of these slots that the loss has a gradient path to."""
        calls = self._reached_by_differences(held=self._tape.cuts)
        views = [*(view for call in calls for view in call.reads), self._tape.loss]
        return {view.slot for view in views if view and view.slot in among and view.cut is None}

    def _reached_by_differences(self, held: Collection[Site]) -> list[Call]:
        """Last first."""
        assert self._tape.loss is not None
        wanted, calls = {self._tape.loss.slot}, []
        for call in reversed(self.to_the_loss):
            if call.traits.name == "send" or not (wanted.isdisjoint(call.made) or _is_constant(call)):
                is_ignored = call.passes_difference and bool(call.traits.written)
                calls += [] if is_ignored else [call]
                reads = call.written if is_ignored else call.reads
                wanted.update(view.slot for view in reads if view.dtype in EPSILON and view.cut not in held)
                wanted.update(view.previous for view in call.results if view and view.previous is not None)
        return calls


def _is_constant(call: Call) -> bool:
    return call.rule is not None and call.rule.is_constant
