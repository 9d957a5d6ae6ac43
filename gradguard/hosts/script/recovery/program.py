"""The step of a script: the recorded calls that its loss descends from, as a function of their constants."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from gradguard import _torch
from gradguard.errors import Abort, Trouble
from gradguard.hosts.script.recovery.entries import Constant, Detached, Entry, Hidden, Result, supplied
from gradguard.hosts.script.recovery.frames import call_from
from gradguard.hosts.script.recovery.recording import MOST_ENTRIES, Recording, results_in
from gradguard.replay.context import current
from gradguard.step.reach import Reach
from gradguard.step.step import See
from gradguard.tensors import same_bits

BEFORE_THE_RECORDING = "a part of this loss was computed before the guard began to record."
TOO_LONG = f"the forward pass of this loss spans over {MOST_ENTRIES:,} calls, or many updates."


class Program:
    """Prints, logs, environments and counters are no ancestors of a loss, so they never run again."""

    def __init__(
        self, recording: Recording, roots: list[Tensor], cotangents: list[Any], nodes: Iterable[Any], trained: set[int]
    ) -> None:
        """``nodes`` are those of the loss's graph, and ``trained`` has the ``id`` of each tensor that is checked."""
        self._trained, self._cotangents = trained, cotangents
        self._roots: list[Any] = [recording.read(root) for root in roots]
        first = [read.entry for read in self._roots if type(read) is Result or type(read) is Hidden]
        # The graph also knows of a result that has gone from one module to the next through an attribute.
        if (entries := _ancestors([*first, *recording.makers_of(nodes)], through_cuts=False)) is None:
            raise Abort(TOO_LONG, Trouble.THIS_BATCH)
        self._cuts: dict[Detached, bool | None] = {}
        """Whether a replay gives the real values again, once one has shown."""
        self._follow_cuts(self._roots, recording.window, entries)
        for entry in list(entries):
            self._follow_cuts(entry.reads, entry.window, entries)
        ordered = sorted(entries, key=lambda entry: entry.number)
        self.snapshot = next((entry.snapshot for entry in reversed(ordered) if entry.snapshot is not None), None)
        self._calls = {entry: replace(entry, snapshot=None, writes=[]) for entry in ordered}
        """The recording forgets its own after backward. A gradient that is not finite is explained later."""
        self.entries = list(self._calls.values())
        self.thawed = {key for entry in ordered for key, flag in entry.flags.items() if flag}
        """By ``id``, the tensors that required a gradient in any of the calls."""
        reads = [*self._roots, *(read for entry in self.entries for read in entry.reads)]
        constants: dict[Any, None] = dict.fromkeys(
            getattr(r, "constant", r) for r in reads if isinstance(r, Constant | Detached)
        )
        self._require_whole(recording, constants)
        self._constants = [constant for constant in constants if not self._is_weight(constant.value)]
        self._hidden: dict[Entry, list[Hidden]] = {}
        for hidden in (read for read in reads if type(read) is Hidden):
            self._hidden.setdefault(hidden.entry, []).append(hidden)

    @property
    def batch(self) -> list[Any]:
        return [constant.value for constant in self._constants]

    def _is_weight(self, value: Any) -> bool:
        return id(value) in self._trained or isinstance(value, nn.Parameter)

    def _follow_cuts(self, reads: list[Any], window: int, entries: set[Entry]) -> None:
        """A value from before an update, or from a long rollout, is data."""
        for read in reads:
            if type(read) is Detached and not self._is_weight(read.constant.value):
                behind = _ancestors([read.result.entry], through_cuts=True, known=entries)
                if behind is not None and all(entry.window == window and not entry.builds_layers for entry in behind):
                    self._cuts[read] = None
                    self._cuts |= {r: None for entry in behind for r in entry.reads if type(r) is Detached}
                    entries |= behind

    def _require_whole(self, recording: Recording, constants: Iterable[Constant]) -> None:
        if any(entry.builds_layers for entry in self.entries):
            raise Abort("the step has just built a lazy layer, which a replay cannot do again.", Trouble.THIS_BATCH)
        for constant in (constant for constant in constants if isinstance(constant.value, Tensor)):
            node = constant.value.grad_fn
            if node is not None and _torch.node_number(node) < recording.first_node:
                raise Abort(BEFORE_THE_RECORDING, Trouble.THIS_BATCH)
            if constant.version not in (None, _torch.version(constant.value)):
                recording.copies_large = True
                reason = "the script overwrites a large tensor that the step reads. From now on that is copied."
                raise Abort(reason, Trouble.THIS_BATCH)

    def __call__(self, batch: list[Any], see: See) -> Tensor:
        given, results = dict(zip(self._constants, batch, strict=True)), dict[Any, list[Tensor]]()
        redirect = current().standins.redirect

        def supply(read: Any) -> Any:
            if type(read) is Result:
                return results[read.entry][read.index]
            if type(read) is Hidden:
                return results[read][0]
            if type(read) is Detached:
                is_again = read in self._cuts and self._repeats(read, supply(read.result))
                return supply(read.result if is_again else read.constant)
            value = see(given.get(read, read.value))
            return redirect(value) if isinstance(value, Tensor) and not _torch.is_sharded(value) else value

        for entry, call in self._calls.items():
            first, arguments = _torch.next_node_number(), supplied(call.arguments, supply)
            with _freezing(key for key, flag in call.flags.items() if not flag and key in self.thawed):
                results[entry] = _run(call, arguments, results, see)
            if entry in self._hidden:
                with _torch.unobserved():
                    left = _left_behind(first, arguments)
                    results |= {hidden: [_find(hidden, left, first)] for hidden in self._hidden[entry]}
            del arguments
            for spent in self._last_uses.get(entry, ()):
                del results[spent]
        losses: list[Tensor] = [
            supply(root).sum() if cotangent is None else (supply(root) * cotangent.detach().conj()).real.sum()
            for root, cotangent in zip(self._roots, self._cotangents, strict=True)
        ]
        return sum(losses[1:], losses[0])

    @cached_property
    def _last_uses(self) -> dict[Entry, list[Entry]]:
        """A replay holds no more activations than the script did."""
        last = {entry: entry for entry in self._calls}
        for entry, call in self._calls.items():
            sources = [*_sources(call, through_cuts=True), *(call.settings.entries() if call.settings else ())]
            last |= {source: entry for source in sources if source in last}
        kept = {
            (root.result if type(root) is Detached else root).entry
            for root in self._roots
            if type(root) is not Constant
        }
        spent: dict[Entry, list[Entry]] = {}
        for entry in last.keys() - kept:
            spent.setdefault(last[entry], []).append(entry)
        return spent

    def _repeats(self, cut: Detached, again: Tensor) -> bool:
        """No state is saved before a call outside the graph. If it gives other values now, it is data too."""
        if self._cuts[cut] is None:
            with _torch.unobserved():
                self._cuts[cut] = same_bits(again.detach(), cut.constant.value.detach())
        return bool(self._cuts[cut])


@contextmanager
def _freezing(keys: Iterable[int]) -> Iterator[None]:
    """A script may freeze a critic for one of its calls."""
    standins = current().standins
    frozen = [standins.redirect(standins.sources[key].tensor) for key in keys if key in standins.sources]
    for standin in frozen:
        standin.requires_grad_(False)
    yield
    for standin in frozen:
        standin.requires_grad_(True)


def _run(entry: Entry, arguments: Any, results: dict[Any, list[Tensor]], see: See) -> list[Tensor]:
    callee, (args, kwargs) = see(entry.callee), arguments
    if entry.settings is not None:
        entry.settings.apply(callee, results)
    if isinstance(callee, nn.Module):  # a subclass's own __call__ has been recorded call by call
        callee = partial(nn.Module.__call__, callee)
    elif entry.opaque and isinstance(callee, type):
        callee = callee.apply  # type: ignore[attr-defined]
    assert entry.generators is not None
    with _torch.unobserved():
        entry.generators.restore()
    with ExitStack() as modes:
        for kind in {*entry.autocast, current().step.device.type}:
            dtype = entry.autocast.get(kind)
            if dtype is not (torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None):
                modes.enter_context(torch.autocast(kind, dtype, enabled=dtype is not None))
        if not entry.has_grad:
            call_from(entry.no_grad_at or entry.place, partial(modes.enter_context, torch.no_grad()))
        return results_in(call_from(entry.place, partial(callee, *args, **kwargs)), entry)


def _sources(entry: Entry, *, through_cuts: bool) -> Iterator[Entry]:
    for read in entry.reads:
        if type(read) is Result or type(read) is Hidden:
            yield read.entry
        elif type(read) is Detached and through_cuts:
            yield read.result.entry


def _ancestors(first: list[Entry], *, through_cuts: bool, known: Any = ()) -> set[Entry] | None:
    """None if one of them has been forgotten."""
    found, pending = set[Entry](), list(first)
    while pending:
        if (entry := pending.pop()) not in found and entry not in known:
            if entry.callee is None:
                return None
            found.add(entry)
            pending += [*_sources(entry, through_cuts=through_cuts), *entry.writes]
    return found


def _left_behind(first: int, arguments: Any) -> list[Tensor]:
    """The tensors that a call has made, from node ``first`` on, and put where the step's objects lead to."""
    reach = current().step.start.reach
    holders = [value for key, value in reach.objects.items() if key in reach.contents]
    tensors = Reach().add(("", value) for value in (arguments, *holders)).tensors
    made = [tensor for tensor in tensors if tensor.grad_fn is not None and _torch.node_number(tensor.grad_fn) >= first]
    return sorted(made, key=lambda tensor: (_torch.node_number(tensor.grad_fn), tensor.output_nr))


def _find(hidden: Hidden, left: list[Tensor], first: int) -> Tensor:
    alike = [tensor for tensor in left if (tensor.shape, tensor.dtype) == (hidden.values.shape, hidden.values.dtype)]

    def unlikeness(index: int) -> tuple[float, bool, int]:
        node: Any = alike[index].grad_fn
        gap = float((alike[index].detach() - hidden.values).abs().nan_to_num().sum())
        return gap, node.name() != hidden.node, abs(_torch.node_number(node) - first - hidden.offset)

    if hidden.index is None and alike:
        hidden.index = min(range(len(alike)), key=unlikeness)
    if hidden.index is None or hidden.index >= len(alike):
        raise Abort("the loss takes a tensor that a module has made and not returned, which a replay cannot find.")
    return alike[hidden.index]
