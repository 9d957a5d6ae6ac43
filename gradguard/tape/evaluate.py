"""The one interpreter of a tape."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradguard.errors import Abort
from gradguard.replay.headroom import Headroom
from gradguard.replay.plan import Shift
from gradguard.replay.replay import Replay
from gradguard.replay.shards import GatherShards
from gradguard.replay.shelter import Shelter
from gradguard.report import Site
from gradguard.step.generators import Generators, GlobalGenerators
from gradguard.tape.differences import Moved, Step, differences_in
from gradguard.tape.launcher import KernelFacts, Launcher
from gradguard.tape.launches import launch_differences, run_launch
from gradguard.tape.long_steps import by_long_steps
from gradguard.tape.memory import Memory
from gradguard.tape.operators import Arguments, Refusal, Results, in_dtype, run_call, takes_wider
from gradguard.tape.rounding import PRODUCTS, Imitation, format_of
from gradguard.tape.rules.saturating import LOG_SOFTMAX_BACKWARD, needs_float64, through_float64
from gradguard.tape.rules.wide import SELECTIONS
from gradguard.tape.schedule import Instruction, Tap
from gradguard.tape.tape import Call, Kernel, Launch, Phase, Tape, View, map_views
from gradguard.tape.weight_shifts import WeightShifts
from gradguard.tensors import EPSILON, map_tensors, widening

_NO_STEP = Step(0.0)
_INDICES = (torch.int32, torch.int64)


@dataclass(frozen=True)
class Pass:
    """Which function a tape is taken to be."""

    dtype: torch.dtype | None = None
    """What everything coarser is widened to. None keeps the dtypes of the real step."""
    keeps_values: bool = False
    """Only the backward pass is wide, and it gets the values that the real forward had."""
    imitation: Imitation | None = None
    free_branches: bool = False
    redraws: bool = False
    inputs: Mapping[int, Tensor] = field(default_factory=dict)
    """In place of the tape's own."""
    shift: Shift | None = None
    """Beside each value, keep the difference that this makes to it."""
    step: Step = _NO_STEP
    one_sided: Collection[int] = frozenset()
    """The nodes whose calls take one side of a kink."""
    doubted: Collection[int] = frozenset()
    """The nodes that are out of balance."""
    held: Collection[Site] = frozenset()
    """The cuts that no difference passes."""
    held_operands: Mapping[Kernel, Collection[int]] = field(default_factory=dict)
    """The slots whose differences a kernel does not see."""
    added: Mapping[int, Callable[[], tuple[View, Tensor]]] = field(default_factory=dict)
    """For some slots, a further difference."""
    pinned: Mapping[int, tuple[View, Tensor]] = field(default_factory=dict)
    """For some slots, the value that they get whatever their call gives."""
    is_differentiable: bool = False
    """Autograd follows the pass, and not the held cuts."""


def evaluate(replay: Replay, tape: Tape, program: Sequence[Instruction], terms: Pass, facts: KernelFacts) -> None:
    def work() -> None:
        with replay.shelter() as shelter, torch.enable_grad():
            Evaluation(tape, terms, replay, shelter, facts).run(program)

    replay.together(work)


class Evaluation:
    def __init__(self, tape: Tape, terms: Pass, replay: Replay, shelter: Shelter, facts: KernelFacts) -> None:
        self._tape, self._terms, self._peers, self._shelter, self._facts = tape, terms, replay.peers, shelter, facts
        self._next_seed, self._fresh_draws = replay.next_seed, dict[Kernel, Generators]()
        self._values, self._differences = Memory({**tape.inputs, **terms.inputs}), Memory({})
        self._wider, self._headroom = widening(terms.dtype), Headroom()
        self._shifts = WeightShifts(tape, terms.shift, self._wider)

    def run(self, program: Sequence[Instruction]) -> None:
        values, differences = self._values.slots, self._differences.slots
        for step, moves, last_values, last_differences in program:
            if isinstance(step, Tap):
                step.run(self)
            else:
                # A call that repeats its own draws would set the generators back for the fresh ones too.
                rewinds = self._terms.redraws and step.rule is None and (step.traits.seeded or step.traits.foreign)
                generators = GlobalGenerators({view.device for view in step.reads}) if rewinds else None
                self._call(step, last_values, last_differences if moves else None)
                if generators is not None:
                    generators.restore()
            for slot in last_values:
                values.pop(slot, None)
            for slot in last_differences:
                differences.pop(slot, None)

    def value(self, view: View) -> Tensor:
        """In whichever dtype it was made."""
        return self._values.read(view)

    def difference(self, view: View, kernel: Kernel | None = None) -> Tensor | None:
        """None where the shift does not reach."""
        terms, slot = self._terms, view.slot
        if view.cut in terms.held or (kernel is not None and slot in terms.held_operands.get(kernel, ())):
            return None
        if slot in self._differences.slots:
            return self._differences.read(view, self._wider.get(view.dtype, view.dtype))
        return self._shifts.read(view) if slot in self._tape.weights else None

    def launcher(self, kernel: Kernel) -> Launcher:
        return self._launcher_on(kernel, [self.value(view) for view in kernel.operands])

    def _launcher_on(self, kernel: Kernel, tensors: Sequence[Tensor]) -> Launcher:
        """Within one pass, all launches of a kernel draw the same."""
        if self._terms.redraws and kernel not in self._fresh_draws:
            self._fresh_draws[kernel] = kernel.generators.fresh(self._next_seed())
        draws = self._fresh_draws.get(kernel, kernel.generators)
        return Launcher(kernel, tensors[: len(kernel.operands)], draws, self._shelter, self._facts)

    def after_launches(self) -> None:
        self._shelter.undo()

    def _call(self, call: Call, last_values: Collection[int], last_differences: Collection[int] | None) -> None:
        terms = self._terms
        is_wide = terms.dtype is not None and not (terms.keeps_values and self._keeps_real_value(call))
        wider = self._wider if is_wide else {}
        known: dict[int, Tensor] = {}
        read = partial(self._read, call, wider, last_values, None if last_differences is None else known)
        arguments = map_views(read, call.args), map_views(read, call.kwargs) if call.kwargs else {}
        arguments = in_dtype(terms.dtype, arguments) if is_wide else arguments
        if last_differences is not None:
            is_moved = bool(known) or (call.traits.collective and not self._gathers_an_unmoved_weight(call))
            found = self._differences_of(call, arguments, known) if is_moved else []
            self._store_differences(call, found, last_differences)
        results = self._results(call, arguments, is_wide=is_wide)
        made: set[int] = set()
        for view, result in zip(call.results, results, strict=True):
            if view is not None:
                result = result if result is None else self._finished(call, view, result, wider)
                reuses = view.previous in last_values and not terms.is_differentiable
                self._values.write(view, result, reuses=reuses, is_first=view.slot not in made)
                made.add(view.slot)
        for slot in made.intersection(terms.pinned) if terms.pinned else ():
            self._values.write(*terms.pinned[slot], reuses=False, is_first=False)

    def _gathers_an_unmoved_weight(self, call: Call) -> bool:
        """All ranks shift the same tensors, so here they know without asking that none has a difference."""
        kernel, shift = call.kernel, self._terms.shift
        name = kernel.arguments[0][-1] if kernel is not None and kernel.function is GatherShards else ""
        return name != "" and not (shift and name and shift.moves(name))

    @staticmethod
    def _keeps_real_value(call: Call) -> bool:
        """cuDNN's backward takes a workspace that only its forward of the same dtype makes."""
        return call.phase is not Phase.BACKWARD or call.traits.name == "_cudnn_rnn_backward"

    def _read(
        self, call: Call, wider: Mapping[Any, Any], last: Collection[int], known: dict[int, Tensor] | None, view: View
    ) -> Tensor:
        terms, is_launch = self._terms, type(call.op) is Launch
        is_table = call.traits.name in SELECTIONS and view is call.reads[0] and not terms.is_differentiable
        dtype = wider.get(view.dtype, view.dtype)
        tensor = self._values.read(view, None if is_table or is_launch else dtype)
        if call.written and view in call.written and view.slot >= 0:
            is_ours = view.slot in last and self._values.may_overwrite(view, dtype) and not terms.is_differentiable
            tensor = tensor if is_ours else tensor.clone()
        if terms.is_differentiable and view.cut in terms.held:
            tensor = tensor.detach()
        if known is not None and (difference := self.difference(view, call.kernel)) is not None:
            tensor = tensor.detach() if view.layout is None else tensor  # an object of its own, for this use
            known[id(tensor)] = difference
        return tensor

    def _memo(self, call: Call) -> Any:
        terms = self._terms
        is_afresh = terms.redraws if call.traits.seeded else terms.free_branches
        return None if is_afresh and call.rule is not None else call.memo

    def _results(self, call: Call, arguments: Arguments, *, is_wide: bool) -> Results:
        memo, imitation = self._memo(call), self._terms.imitation if is_wide else None
        if type(call.op) is Launch:
            launcher = self._launcher_on(call.op.kernel, arguments[0])
            results = run_launch(call, launcher.finest() if is_wide else launcher, arguments[0])
            self._shelter.undo()
            return results
        if call.rule is not None and not (is_wide or call.rule.is_constant or call.traits.seeded):
            memo = None  # its own kernel gives the real value to the last bit
        if imitation is not None and call.traits.name in PRODUCTS and call.reads[0].dtype in EPSILON:
            form = format_of(call.traits.name, call.reads[0].dtype, call.reads[0].device)
            arguments = (
                map_tensors(partial(imitation.round, form=form), arguments)
                if form != call.reads[0].dtype
                else arguments
            )
        elif imitation is not None and "_backward" in call.traits.name and not call.written:
            # What cancels inside a fused kernel errs as if its arguments had been rounded once more.
            form = torch.float64 if call.reads[0].dtype == torch.float64 else torch.float32
            arguments = map_tensors(imitation.of_arguments(form), arguments)
            if call.traits.name == LOG_SOFTMAX_BACKWARD and not imitation.finely:  # it rounds p, not log p
                gradient, log_p, *rest = arguments[0]
                arguments = (gradient, imitation.round(log_p.exp(), form).log_(), *rest), arguments[1]
        if is_wide and not self._terms.keeps_values and needs_float64(call, arguments[0]):
            return [through_float64(call, *arguments[0][:3])]
        before = [tensor.clone() for tensor in call.traits.targets(*arguments)] if self._is_ignored(call) else []
        try:
            if is_wide and not takes_wider(call):
                raise Refusal
            results = run_call(call, memo, arguments, self._peers, is_wide=is_wide, imitation=imitation)
        except Refusal:
            results = self._narrowly(call, memo, arguments)
        for i, earlier in enumerate(before, len(results) - len(before)):
            results[i] = earlier + (results[i] - earlier).detach()
        return results

    def _is_ignored(self, call: Call) -> bool:
        return self._terms.is_differentiable and call.passes_difference and bool(call.traits.written)

    def _narrowly(self, call: Call, memo: Any, arguments: Arguments) -> Results:
        """In the real step's dtypes."""
        dtypes, tensors = iter(view.dtype for view in call.reads), iter(_tensors_at_views(call, arguments))
        narrow = map_views(
            lambda view: next(tensors).to(next(dtypes), copy=view in call.written), (call.args, call.kwargs)
        )
        return run_call(call, memo, narrow, self._peers, is_wide=False)

    def _finished(self, call: Call, view: View, result: Tensor, wider: Mapping[Any, Any]) -> Tensor:
        dtype, imitation = wider.get(view.dtype, view.dtype), self._terms.imitation
        if view.dtype in _INDICES and view.entries and not result.numel():  # a backward kernel would read past its end
            raise Abort(f"PyTorch's {call.traits.name} gives no indices when it is run again.")
        result = result if result.dtype == dtype else result.to(dtype)
        self._headroom.spend(result)
        is_exact = call.traits.stem in ("clone", "copy") or (call.rule is not None and call.rule.is_constant)
        if not (imitation and wider) or is_exact:
            return result
        # A fine imitation nudges all entries alike, so that of a one-hot target would cancel that of a probability.
        return result if imitation.finely and call.is_constant else imitation.round(result, view.dtype)

    def _differences_of(self, call: Call, arguments: Arguments, known: dict[int, Tensor]) -> Results:
        terms, memo = self._terms, call.memo
        if call.passes_difference or call.cut in terms.held:
            kept = [self.difference(view) if view.slot >= 0 else None for view in call.written]
            if call.traits.collective:  # on another rank it may be no cut
                differences_in(
                    Moved(call, partial(run_call, call, peers=self._peers, is_wide=True), memo, arguments, {}),
                    terms.step,
                )
            if call.traits.written:
                return [*[None] * (len(call.results) - len(kept)), *kept]
        if type(call.op) is Launch:
            launcher = self._launcher_on(call.op.kernel, arguments[0])
            step = replace(terms.step, is_doubted=call.op.kernel.node in terms.doubted)
            return launch_differences(call, launcher.finest(), arguments[0], known, step)
        if call.rule is not None and call.rule.is_constant:
            return []
        if call.rule is not None and self._memo(call) is None:
            memo = _memo_at(call, arguments)
        run = partial(run_call, call, peers=self._peers, is_wide=True)
        try:
            if not takes_wider(call):
                raise Refusal
            step = replace(terms.step, is_one_sided=True) if call.node in terms.one_sided else terms.step
            step = replace(step, is_doubted=True) if call.node in terms.doubted else step
            found = differences_in(Moved(call, run, memo, arguments, known), step)
        except Refusal:
            found = by_long_steps(partial(self._narrowly, call, memo), arguments, known, terms.step.stride)
        return [*found[: -len(kept)], *kept] if call.passes_difference and kept else found

    def _store_differences(self, call: Call, found: Results, last: Collection[int]) -> None:
        memory, made = self._differences, set[int]()
        for position, view in enumerate(call.results):
            if view is None or view.dtype not in EPSILON:
                continue
            dtype = self._wider.get(view.dtype, view.dtype)
            difference = found[position] if position < len(found) else None
            if view.previous is not None and not view.is_whole and view.slot not in made:
                if (block := self._shifts.fresh(view.previous)) is not None:
                    memory.slots[view.previous] = block
                if difference is None and view.previous in memory.slots and view.layout is not None:
                    difference = torch.zeros(view.layout.shape, dtype=dtype, device=view.device)
            if difference is not None:
                is_shared = call.passes_difference or call.cut is not None or type(call.op) is Launch
                if is_shared or difference.dtype != dtype:
                    difference = difference.to(dtype, copy=is_shared)
                memory.write(view, difference, reuses=view.previous in last, is_first=view.slot not in made)
                self._headroom.spend(difference)
                made.add(view.slot)
        for slot in self._terms.added.keys() & call.made if self._terms.added else ():
            view, extra = self._terms.added[slot]()
            known = self.difference(view)
            total = extra if known is None else known + extra
            memory.write(view, total, reuses=False, is_first=slot not in memory.slots)


def _tensors_at_views(call: Call, arguments: Arguments) -> list[Tensor]:
    def walk(template: Any, value: Any) -> list[Tensor]:
        if type(template) is View:
            return [value]
        if isinstance(template, dict):
            return walk(list(template.values()), list(value.values()))
        is_nested = isinstance(template, list | tuple)
        return [t for part, item in zip(template, value, strict=True) for t in walk(part, item)] if is_nested else []

    return walk((call.args, call.kwargs), arguments)


def _memo_at(call: Call, arguments: Arguments) -> Any:
    """The branch that these values take."""
    assert call.rule is not None
    args, kwargs = map_tensors(torch.clone, arguments) if call.written else arguments
    memo = call.rule.record(*[call.op(*args, **kwargs)] * call.rule.from_result, *arguments[0], **arguments[1])
    return call.memo if memo is None else memo
