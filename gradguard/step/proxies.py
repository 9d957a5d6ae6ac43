"""What a replay gets in place of the objects that it must not touch. The real step never meets one."""

import copy
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partialmethod
from typing import Any

from gradguard.errors import Abort
from gradguard.step.iterators import Item, duplicate
from gradguard.step.reach import ATOMS

_OUTPUT = frozenset({"write", "writelines", "writerow", "writerows", "flush", "put", "put_nowait"})
_INPUT = ("get", "get_nowait", "recv", "recv_bytes")
_SPECIAL = "len iter next reversed contains getitem setitem delitem call enter exit add iadd radd mul or ior"
_ONLY_READS = frozenset({"__len__", "__contains__", "__getitem__", "get", "index", "count"})
PATIENCE = 5.0
"""Seconds that a replay waits for another thread once it has dropped output."""


class Irreversible(Abort):
    def __init__(self, path: str) -> None:
        super().__init__(f"the step uses {path} in a way that cannot be undone or repeated.", ways_out=True)


class Proxy:
    """Passes for an object of the original's class, and sends every use of it to ``answer(name)``."""

    __slots__ = ("_gradguard_answer", "_gradguard_kind")

    def __init__(self, original: Any, answer: Callable[[str], Any]) -> None:
        object.__setattr__(self, "_gradguard_kind", type(original))
        object.__setattr__(self, "_gradguard_answer", answer)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self._gradguard_kind

    def __getattr__(self, name: str) -> Any:
        return self._gradguard_answer(name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._gradguard_answer("__setattr__")(name, value)

    def __bool__(self) -> bool:
        return not hasattr(self._gradguard_kind, "__len__") or self._gradguard_answer("__len__")() > 0


def _special(self: Proxy, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return self._gradguard_answer(name)(*args, **kwargs)


for _name in _SPECIAL.split():
    setattr(Proxy, f"__{_name}__", partialmethod(_special, f"__{_name}__"))


@contextmanager
def expecting_no_reply(path: str) -> Iterator[None]:
    """A request was dropped, so this thread would wait for its answer forever. Events and futures wait here."""
    replaying, wait = threading.get_ident(), threading.Condition.wait

    def briefly(condition: threading.Condition, timeout: float | None = None) -> bool:
        if threading.get_ident() != replaying or (timeout is not None and timeout <= PATIENCE):
            return wait(condition, timeout)
        if not wait(condition, PATIENCE):
            raise Irreversible(path)
        return True

    threading.Condition.wait = briefly  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        threading.Condition.wait = wait  # type: ignore[method-assign]


def for_stream(
    stream: Any, path: Callable[[], str], items: list[Item] | None, dropped: Callable[[], None], *, rewound: bool
) -> Proxy:
    """It repeats the real step's ``items`` and drops output. Unless the stream is ``rewound``, it refuses the rest."""
    remaining = iter(items or ())

    def repeat() -> Any:
        for item in remaining:
            item.generators.restore()
            return duplicate(item.value)
        raise Irreversible(path())

    def refuse(*args: Any, **kwargs: Any) -> None:
        raise Irreversible(path())

    def answer(name: str) -> Any:
        if name in ("__next__", "__iter__"):
            return repeat if name == "__next__" else lambda: proxy
        found = getattr(stream, name)
        if rewound or type(found) in ATOMS:
            return found
        return (lambda *args, **kwargs: dropped()) if name in _OUTPUT else refuse if callable(found) else refuse()

    proxy = Proxy(stream, answer)
    return proxy


def for_shared_queue(queue: Any, path: str) -> Proxy | None:
    """Other threads use it as they do the queue, and this one may take nothing out. None for any other stream."""
    replaying = threading.get_ident()

    def answer(name: str) -> Any:
        if name in _INPUT and threading.get_ident() == replaying:
            raise Irreversible(path)
        return getattr(queue, name)

    return Proxy(queue, answer) if any(hasattr(type(queue), name) for name in _INPUT) else None


def for_store(store: Any, adopt: Callable[[Any], Any]) -> Proxy:
    """It is copied only if the replay changes it, and ``adopt`` brings each item that it hands out within reach."""
    current = store

    def answer(name: str) -> Any:
        nonlocal current
        adopt(None)
        if name not in _ONLY_READS and name != "__iter__" and current is store:
            current = copy.copy(store)
        found = getattr(current, name)

        def call(*args: Any, **kwargs: Any) -> Any:
            result = found(*args, **kwargs)
            if isinstance(result, Iterator):
                return map(adopt, result)
            return adopt(list(result) if name in ("values", "items") else result)

        return call if callable(found) else adopt(found)

    return Proxy(store, answer)
