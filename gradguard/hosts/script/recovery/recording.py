"""Note the calls that depend on a weight, and let go of those that can lead to no backward pass any more."""

import weakref
from bisect import bisect_right
from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import count
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from gradguard import _torch
from gradguard.hosts.script.recovery.entries import Constant, Detached, Entry, Hidden, Result, described
from gradguard.hosts.script.recovery.frames import Place, place_of
from gradguard.hosts.script.recovery.snapshot import Settings, Snapshot
from gradguard.step.generators import GlobalGenerators
from gradguard.step.reach import LARGE, tensors_within
from gradguard.tensors import EPSILON, is_plain, tensors_in

MOST_ENTRIES, MOST_WINDOWS = 200_000, 16
"""A call is forgotten after this many others, or this many backward passes and updates."""
MOST_CALLS = 8
"""Of modules, that are kept though nothing refers to their results."""
MOST_UNTRACKED = 512
"""Calls outside the graph. One of a module counts for its share of ``MOST_CALLS``, and so do 4 MiB of constants."""
MOST_ADDITIONS = 256
"""To one snapshot, which would otherwise keep each batch of an evaluation that leaves autograd on."""


class Recording:
    """An entry lives as long as its results, their graph or a later entry do. None holds a tensor of the graph."""

    def __init__(self, whole: set[str]) -> None:
        """``whole`` has the paths of large things that are known to matter."""
        self.whole, self.copies_large = whole, False
        self.no_grad_at: Place = ()
        self._numbers, self.window = count(), 0
        self._entries: deque[weakref.ref[Entry]] = deque()
        self._calls: deque[Entry] = deque(maxlen=MOST_CALLS)
        self._untracked: deque[tuple[Entry, int]] = deque()
        self._results: dict[int, tuple[Result, object]] = {}
        self._owners = weakref.WeakKeyDictionary[torch.UntypedStorage, "weakref.ref[Entry] | None"]()
        """The entry that has made each block of memory, or None for that of a weight."""
        self._copies: weakref.WeakValueDictionary[tuple[int, int], Constant] = weakref.WeakValueDictionary()
        """By ``id`` and version, so that a mask which each turn of a loop reads is copied once."""
        self.clear()

    def clear(self) -> None:
        for entry in self.entries():
            entry.forget()
        for held in (self._entries, self._calls, self._untracked, self._results, self._owners):
            held.clear()
        self._weight, self._outside, self.first_node = 0, 0, _torch.next_node_number()
        self.snapshot: Snapshot | None = None
        self._generators: GlobalGenerators | None = None
        self._devices: set[torch.device] = set()

    @property
    def is_evaluating(self) -> bool:
        """So many modules in a row have run outside the graph that no more are worth noting."""
        return self._outside > 4 * MOST_CALLS

    @property
    def has_called_a_model(self) -> bool:
        """Since the last backward pass or update, and in the graph."""
        return any(entry.window == self.window and any(entry.flags.values()) for entry in self._calls)

    def entries(self) -> Iterator[Entry]:
        return (entry for reference in list(self._entries) if (entry := reference()) and entry.function is not None)

    def new_window(self) -> None:
        """A backward pass has run, or a weight has changed."""
        self.window, self.snapshot, self._outside = self.window + 1, None, 0
        self._shed(0)
        while self._entries and ((old := self._entries[0]()) is None or old.window < self.window - MOST_WINDOWS):
            self._forget_oldest()

    def backward_has_run(self, freed: Iterable[Any]) -> None:
        for entry in self.makers_of(freed):
            entry.forget()
        self.new_window()

    def makers_of(self, nodes: Iterable[Any]) -> set[Entry]:
        entries = sorted((entry for entry in self.entries() if entry.nodes), key=lambda entry: entry.nodes.start)
        starts, numbers = [entry.nodes.start for entry in entries], map(_torch.node_number, nodes) if entries else ()
        return {entry for number in numbers if number in (entry := entries[bisect_right(starts, number) - 1]).nodes}

    def result_of(self, tensor: Tensor) -> Result | None:
        found = self._results.get(id(tensor))
        return found[0] if found and found[0].entry.function is not None else None

    def depends_on_a_weight(self, tensor: Tensor) -> bool:
        return tensor.requires_grad or self.result_of(tensor) is not None

    def begin(self, function: Any, tensors: list[Tensor], *, opaque: bool) -> Entry:
        """Just before the call."""
        self._devices.update(tensor.device for tensor in tensors)
        if opaque and torch.cuda.is_initialized():
            self._devices.add(torch.device("cuda", torch.cuda.current_device()))
        kinds = {"cpu", *(device.type for device in self._devices)} - {"meta"}
        autocast = {kind: torch.get_autocast_dtype(kind) for kind in kinds if torch.is_autocast_enabled(kind)}
        earlier = self._generators
        if opaque or earlier is None or not earlier.is_current():
            self._generators = GlobalGenerators(self._devices, host=opaque)
        has_grad, first = torch.is_grad_enabled(), _torch.next_node_number()
        is_weak = not has_grad and isinstance(function, nn.Module) and any(True for _ in function.parameters())
        callee = weakref.ref(function) if is_weak else lambda: function
        number, nodes = next(self._numbers), range(first, first)
        return Entry(callee, number, self.window, opaque, has_grad, autocast, self._generators, nodes)

    def describe(self, entry: Entry, arguments: Any, frame: FrameType) -> None:
        """Before the call can overwrite them."""
        reads: dict[int, Any] = {}

        def read(value: Any) -> Any:
            if id(value) not in reads:
                reads[id(value)] = self.read(value) if isinstance(value, Tensor) else Constant(value)
            return reads[id(value)]

        entry.arguments = described(arguments, read, lambda tensor: self.result_of(tensor) is not None)
        entry.reads, entry.place = list(reads.values()), place_of(frame)
        leaves = [c.value for c in entry.constants() if isinstance(c.value, Tensor) and c.original() is None]
        weights = entry.callee.parameters() if isinstance(entry.callee, nn.Module) else ()
        entry.flags = {id(tensor): tensor.requires_grad for tensor in (*leaves, *weights)}
        entry.no_grad_at = () if entry.has_grad else self.no_grad_at

    def save_state(self, entry: Entry) -> None:
        """Of an opaque call that is about to run."""
        if isinstance(callee := entry.callee, nn.Module):
            entry.builds_layers = any(map(torch.nn.parameter.is_lazy, (*callee.parameters(), *callee.buffers())))
            entry.settings = None if entry.builds_layers else Settings(callee, self.result_of)
        if entry.has_grad and not entry.builds_layers:
            if self.snapshot is None or self.snapshot.additions > MOST_ADDITIONS:
                self.snapshot = Snapshot(self.whole)
            entry.snapshot = self.snapshot
            self.snapshot.add([callee, *(c.value for c in entry.constants() if not isinstance(c.value, Tensor))])

    def end(self, entry: Entry, result: Any, owner: Entry | None = None) -> None:
        """``owner`` has made what the call writes to."""
        entry.nodes = range(entry.nodes.start, _torch.next_node_number())
        results = results_in(result, entry)
        entry.is_tracked |= bool(entry.nodes) or (owner is not None and owner.is_tracked)
        entry.is_tracked |= any(tensor.grad_fn is not None for tensor in results)  # as from a cast that does nothing
        for index, tensor in enumerate(results):
            if tensor.dtype in EPSILON and not isinstance(tensor, nn.Parameter):
                self._define(tensor, Result(entry, index))
        if owner is not None:
            owner.writes.append(entry)
        self._entries.append(weakref.ref(entry))
        if len(self._entries) > MOST_ENTRIES:
            self._forget_oldest()
        self._outside = 0 if entry.is_tracked else self._outside + entry.opaque
        if entry.is_tracked and entry.opaque:
            self._calls.append(entry)
            for node in [tensor.grad_fn for tensor in results if tensor.grad_fn is not None][:1]:
                node.metadata.setdefault("gradguard", []).append(entry)  # type: ignore[attr-defined]
        elif not entry.is_tracked:
            share = MOST_UNTRACKED // MOST_CALLS
            size = sum(c.value.nbytes for c in entry.constants() if type(c.value) is Tensor and is_plain(c.value))
            self._untracked.append(
                (entry, weight := (share if entry.opaque else 1) + min(size * share // LARGE, share))
            )
            self._weight += weight
            self._shed(MOST_UNTRACKED)

    def owner_of(self, target: Tensor, frame: FrameType, *, is_tracked: bool) -> Entry | None:
        """A call is about to write to it. None for a weight. A constant, such as ``zeros``, becomes a result first."""
        storage = target.untyped_storage() if is_plain(target) else None
        if target.grad_fn is not None:
            read = self.read(target)
            made_by = read.entry if isinstance(read, Result | Hidden) else None
            return self._maker_of(storage) or made_by
        if storage is None or (target.requires_grad and self.result_of(target) is None):
            return None
        if storage in self._owners and not is_tracked:
            owner = self._maker_of(storage)
            if self._owners[storage] is None or (owner is not None and self.result_of(target) is not None):
                return owner
        base = _torch.base_of(target)
        self._owners.pop(storage, None)
        owner = self._insert(torch.clone, (base,), base, frame, is_tracked=is_tracked)
        if base is not target:
            layout = target.shape, target.stride(), target.storage_offset() - base.storage_offset()
            self._insert(torch.as_strided, (base, *layout), target, frame, is_tracked=is_tracked)
        return owner

    def read(self, tensor: Tensor) -> Constant | Result | Hidden | Detached:
        result, node = self.result_of(tensor), tensor.grad_fn
        if node is None:
            if result is not None and result.entry.awaits_writes:
                return result
            return self._constant(tensor) if result is None else Detached(result, self._constant(tensor))
        if result is not None:
            return result
        number = _torch.node_number(node)
        for reference in reversed(self._entries):
            if (earlier := reference()) is not None and earlier.nodes.start <= number:
                if earlier.opaque and number in earlier.nodes and earlier.function is not None:
                    return Hidden(earlier, tensor.detach(), node.name(), number - earlier.nodes.start)
                break
        return Constant(tensor)

    def _maker_of(self, storage: torch.UntypedStorage | None) -> Entry | None:
        reference = None if storage is None else self._owners.get(storage)
        entry = None if reference is None else reference()
        return None if entry is None or entry.function is None else entry

    def _insert(self, function: Any, args: Any, result: Tensor, frame: FrameType, *, is_tracked: bool) -> Entry:
        entry = self.begin(function, tensors_in(args), opaque=False)
        self.describe(entry, (args, {}), frame)
        entry.is_tracked = entry.awaits_writes = is_tracked
        self.end(entry, result)
        return entry

    def _constant(self, tensor: Tensor) -> Constant:
        if not is_plain(tensor):
            return Constant(tensor)
        if tensor.requires_grad or isinstance(tensor, nn.Parameter):
            if self.result_of(tensor) is None:
                self._owners[tensor.untyped_storage()] = None
            return Constant(tensor)
        version = _torch.version(tensor)
        if tensor.nbytes > LARGE and not self.copies_large:
            return Constant(tensor, version)
        copy = self._copies.get(key := (id(tensor), version))
        if copy is None or copy.original() is not tensor or not tensor.untyped_storage().resizable():  # NumPy's
            with torch.inference_mode(False):
                copy = self._copies[key] = Constant(tensor.clone(), original=weakref.ref(tensor))
        return copy

    def _define(self, tensor: Tensor, result: Result) -> None:
        key = id(tensor)
        self._results[key] = result, weakref.ref(tensor, partial(self._results.pop, key))
        if is_plain(tensor):
            self._owners.setdefault(tensor.untyped_storage(), weakref.ref(result.entry))

    def _shed(self, room: int) -> None:
        while self._weight > room:
            entry, weight = self._untracked.popleft()
            self._weight -= weight
            entry.forget()

    def _forget_oldest(self) -> None:
        if (entry := self._entries.popleft()()) is not None:
            entry.forget()


def results_in(result: Any, entry: Entry) -> list[Tensor]:
    return tensors_within(result) if entry.opaque and not isinstance(result, Tensor) else tensors_in(result)
