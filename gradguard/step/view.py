"""What a replay sees of the step's Python objects: each as it was before the real step.

Most are rewound in place, and put back afterwards. What is not ours to rewind is left alone, and the replay gets a
substitute: a twin for what another thread holds, and a proxy for a stream or a data store. A global that
another thread names cannot be pointed at a substitute, so the functions beside it get a copy of their globals,
and the classes and modules that hold those functions get detours.
"""

from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack
from functools import partial
from itertools import islice
from types import FunctionType
from typing import Any

import numpy as np

from gradguard import _torch
from gradguard.step.arrays import JournalledArray
from gradguard.step.contents import Fingerprint, Frozen, Generator, Native, Resumable, layout_of
from gradguard.step.detours import detour
from gradguard.step.iterators import Item
from gradguard.step.proxies import Irreversible, expecting_no_reply, for_shared_queue, for_store, for_stream
from gradguard.step.reach import ATOMS, EMPTY, Reach
from gradguard.step.scopes import Scopes, functions_in
from gradguard.step.threads import OtherThreads
from gradguard.step.variables import Variable


class View:
    def __init__(
        self,
        reach: Reach,
        scopes: Scopes,
        items: dict[int, list[Item] | None],
        others: OtherThreads,
        kept: Collection[int],
    ) -> None:
        """``kept`` is what is the caller's own, and is not rewound."""
        self._reach, self._scopes, self._items, self._kept = reach, scopes, items, set(kept)
        self.shared = reach.below(map(id, others.held))
        self._exchanged: list[tuple[Variable, Any, Any]] = []
        """Names that other threads use too, each with its value and a stand-in that tells the threads apart."""
        self._copied_scopes = {id(reach.objects[key].owner) for key in others.variables}
        self._used: set[int] = set()
        self._present: dict[int, list[Any]] = {}
        self._twins: dict[int, Any] = {}
        self._replaced: set[int] = set()
        self._refused: set[int] = set()
        self._altered: set[int] = set()
        """Holders that are rewound in place, and refer to something that is replaced."""
        self._locked: dict[int, Any] = {}
        self._busy: set[int] = set()
        """Holders that are looked at one by one in each rewind. Most never change, and a fingerprint covers those."""
        self._empty: list[Any] = []
        """Containers that were empty both before and after the real step."""
        self._others: Fingerprint | None = None
        self._made: dict[int, Any] = {}
        self._impatience: ExitStack | None = None
        self._undo: dict[int, list[Callable[[], object]]] = {}
        self._take_in(list(reach.objects))
        for key, function in scopes.functions.items():
            is_held_natively = any(isinstance(layout_of(reach.objects[h]), Native) for h in reach.holders[key])
            if key in reach.objects and id(function.__globals__) in self._copied_scopes and not is_held_natively:
                self._replace(key)
        live = {id(reach.objects[key].owner) for key in others.variables if self._may_change(key)}
        for variable in scopes.definitions if live else ():
            for value in variable.read():
                if any(id(function.__globals__) in live for function in functions_in(value)):
                    self._exchanged.append((variable, value, detour(value, self.see, others.identifiers)))

    def _may_change(self, variable: int) -> bool:
        """A setting that both threads only read needs no detour, which would make compiled code miss its guards."""
        reach = self._reach
        return reach.objects[variable].is_assigned or any(
            key in reach.streams
            or key in reach.large
            or (key in reach.contents and not layout_of(value := reach.objects[key]).holds(value, reach.contents[key]))
            for key in reach.below([variable])
        )

    def see(self, value: Any) -> Any:
        """What stands for ``value`` in the replay that is under way."""
        key = id(value)
        if key not in self._replaced:
            return value
        if key not in self._made:
            self._made[key] = self._substitute(key, value)
        return self._made[key]

    def used(self) -> set[int]:
        """The data stores that a replay has used, and the large arrays that one has written."""
        return self._used | {key for key, steps in self._undo.items() if steps}

    def rewind(self) -> None:
        self._undo_arrays()
        self._clear_empty()
        self._made = {}
        if self._others is not None and self._others.holds():
            self._fill([*self._busy, *self._twins])
        else:
            self._fill([*self._present, *self._twins])
            self._others = Fingerprint([self._reach.objects[key] for key in self._present if key not in self._busy])
        for array in self._locked.values():
            array.flags.writeable = False
        for variable, value, stand_in in self._exchanged:
            variable.exchange(value, stand_in)

    def return_to_present(self) -> None:
        impatience, self._impatience = self._impatience, None
        with impatience or ExitStack() as steps:  # each runs, even if another raises
            for key, contents in self._present.items():
                value = self._reach.objects[key]
                if (key in self._altered or key not in self._kept) and not layout_of(value).holds(value, contents):
                    steps.callback(layout_of(value).write, value, contents)
            for variable, value, stand_in in self._exchanged:
                steps.callback(variable.exchange, stand_in, value)
            steps.callback(self._undo_arrays)
            steps.callback(self._clear_empty)

    def _clear_empty(self) -> None:
        for container in filter(None, self._empty):
            container.clear()

    def take_whole(self, suspects: Iterable[Any]) -> int | None:
        """Code may insist on a real list or a writable array. Give up on replacing the first that is among these."""
        stands_for = {id(made): key for key, made in self._made.items()}
        large = self._reach.large
        key = next((key for value in suspects if (key := stands_for.get(id(value), id(value))) in large), None)
        if key is not None:
            self.return_to_present()
            self._replaced.discard(key)
            self._locked.pop(key, None)
            self._extend(key, self._reach.objects[key], whole=True, also=[key])
        return key

    def _take_in(self, keys: list[int]) -> None:
        reach = self._reach
        for key in keys:
            value = reach.objects[key]
            if reach.contents.get(key) is EMPTY and not (value or key in self.shared or key in self._kept):
                self._empty.append(value)
                continue
            layout = layout_of(value)
            if type(value) is Variable and key in self.shared:
                streams = [item for item in value.read() if id(item) in reach.streams]
                guards = [(item, for_shared_queue(item, reach.path(key))) for item in streams]
                self._exchanged += [(value, item, guard) for item, guard in guards if guard is not None]
                continue
            if type(value) is Variable and not value.is_assigned:
                self._kept.add(key)
            if key in reach.streams or key in reach.large or key in self._items or isinstance(layout, Resumable):
                self._replace(key)
            if (
                key not in reach.contents
                or isinstance(layout, Frozen)
                or (isinstance(layout, Native) and not reach.contents[key])
            ):
                continue
            if key not in self.shared:
                self._present[key] = layout.read(value)
                self._busy.update(() if Fingerprint.covers(value) else (key,))
                if not self._replaced.isdisjoint(map(id, reach.contents[key])):
                    self._altered.add(key)
                continue
            self._replace(key)
            if (twin := layout.blank(value)) is None:
                self._refused.add(key)
            else:
                self._twins[key] = twin

    def _replace(self, key: int) -> None:
        """A holder that cannot be made to refer to the substitute has to be replaced as well."""
        pending = [key]
        while pending:
            if (key := pending.pop()) in self._replaced:
                continue
            self._replaced.add(key)
            value = self._reach.objects[key]
            for holder in self._reach.holders[key]:
                layout = layout_of(self._reach.objects[holder])
                if isinstance(layout, Native) and key in self._reach.large:
                    if isinstance(value, np.ndarray) and value.flags.writeable and key not in self.shared:
                        self._locked[key] = value
                elif isinstance(layout, Frozen) or (isinstance(layout, Native) and holder not in self.shared):
                    pending.append(holder)
                    self._refused.update([holder] * isinstance(layout, Native))
                elif holder in self._present:
                    self._altered.add(holder)

    def _substitute(self, key: int, value: Any) -> Any:
        reach, layout = self._reach, layout_of(value)
        if key in reach.streams or key in self._refused or key in self._items:
            rewound = key in self._present and key not in self._refused
            path, dropped = partial(reach.path, key), partial(self._output_is_dropped, key)
            return for_stream(value, path, self._items.get(key), dropped, rewound=rewound)
        if key in reach.large and isinstance(value, np.ndarray) and value.dtype != object:
            return JournalledArray.over(value, self._undo.setdefault(key, []))
        if key in reach.large:
            return for_store(value, partial(self._adopt, key))
        if isinstance(layout, Frozen):
            is_copied = type(value) is FunctionType and id(value.__globals__) in self._copied_scopes
            scope = self._copy_of(value.__globals__) if is_copied else None
            return self._made.get(key) or layout.rebuild(value, [self.see(item) for item in reach.contents[key]], scope)
        return self._twins[key]

    def _output_is_dropped(self, stream: int) -> None:
        if self._impatience is None:
            self._impatience = ExitStack()
            self._impatience.enter_context(expecting_no_reply(self._reach.path(stream)))

    def _copy_of(self, scope: dict[str, Any]) -> dict[str, Any]:
        """One for all of a module's functions, which so still share their globals."""
        if id(scope) not in self._made:
            copy, earlier = self._made.setdefault(id(scope), {}), dict(scope)
            for variable in self._scopes.variables.values():
                if variable.owner is scope:
                    earlier.pop(variable.name, None)
                    earlier.update((variable.name, value) for value in self._reach.contents[id(variable)])
            copy.update(earlier)
            copy.update({name: self.see(value) for name, value in earlier.items()})
        return self._made[id(scope)]  # type: ignore[no-any-return]

    def _adopt(self, store: int, item: Any) -> Any:
        self._used.add(store)
        if type(item) not in ATOMS and id(item) not in self._reach.objects:
            with _torch.unobserved():
                self._fill(self._extend(store, item))
        return self.see(item)

    def _extend(self, store: int, root: Any, *, whole: bool = False, also: Iterable[int] = ()) -> list[int]:
        """What is taken in during a check is rewound to how it is now."""
        reach, known = self._reach, len(self._reach.objects)
        self._scopes.extend(reach.add([(f"an item of {reach.path(store)}", root)], whole=whole))
        keys = [*also, *islice(reversed(reach.objects), len(reach.objects) - known)]
        self.shared.update(keys if store in self.shared else ())
        self._take_in(keys)
        self._others = None
        return [key for key in keys if key in self._twins or key in self._altered]

    def _fill(self, keys: list[int]) -> None:
        # A substitute may be built from what others hold, and a set or a dict hashes what it is given.
        later = {key for key in keys if key in self._altered or key in self._twins}
        ordered = sorted((key for key in reversed(keys) if key in later), key=self._hashes_a_substitute)
        for key in [*(key for key in keys if key not in later), *ordered]:
            layout, contents = layout_of(self._reach.objects[key]), self._reach.contents[key]
            target = self._twins.get(key, self._reach.objects[key])
            if key in later:
                contents = [self.see(item) for item in contents]
            if (key in later or key not in self._kept) and not layout.holds(target, contents):
                layout.write(target, contents)
                self._busy.update(() if key in self._twins else (key,))
                if not isinstance(layout, Generator) and key not in later and not layout.holds(target, contents):
                    raise Irreversible(self._reach.path(key))

    def _hashes_a_substitute(self, key: int) -> bool:
        value, contents = self._reach.objects[key], self._reach.contents[key]
        hashed = contents if isinstance(value, set) else contents[-2::-2] if isinstance(value, dict) else ()
        frozen = [item for item in contents if type(item) is frozenset]
        return not self._replaced.isdisjoint(map(id, (*hashed, *frozen)))

    def _undo_arrays(self) -> None:
        for array in self._locked.values():
            array.flags.writeable = True
        for key, steps in self._undo.items():
            while steps:
                self._used.add(key)
                steps.pop()()
