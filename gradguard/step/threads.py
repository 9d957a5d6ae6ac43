"""Find what running code has at hand: that of other threads, and that which has just raised."""

import gc
import sysconfig
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from types import FrameType, FunctionType, ModuleType
from typing import Any

from gradguard import _torch
from gradguard.step.reach import ATOMS, MOST_ITEMS

NEAREST = 2000
"""Objects that are looked at from one stack. A thread's work is near it, and its libraries lead everywhere."""
_INSTALLED = tuple(sysconfig.get_paths()[name] for name in ("stdlib", "purelib", "platlib"))


def at_hand(frames: Iterable[FrameType], stop_at: Any = None) -> Iterator[Any]:
    """The objects that these frames refer to, nearest first."""
    pending: deque[Any] = deque()
    for frame in frames:
        pending += _named_globals(frame.f_code, frame.f_globals)
        pending += () if frame.f_locals is frame.f_globals else list(frame.f_locals.values())
    seen = {id(stop_at): stop_at}
    while pending and len(seen) < NEAREST:
        value = pending.popleft()
        kind = type(value)
        if kind in ATOMS or id(value) in seen or issubclass(kind, type | ModuleType | FrameType):
            continue
        seen[id(value)] = value
        yield value
        if kind is FunctionType:
            pending += [value.__closure__, value.__defaults__, *_named_globals(value.__code__, value.__globals__)]
        elif not (kind is dict and "__builtins__" in value):
            pending += islice(gc.get_referents(value), MOST_ITEMS)


def _named_globals(code: Any, scope: dict[str, Any]) -> list[Any]:
    return [scope.get(name) for name in code.co_names]


def held_by_other_threads(host: Any) -> list[Any]:
    """A library's thread that knows the ``host``, such as a progress bar's, only looks at it."""
    held: list[Any] = []
    for thread, top in _torch.running_frames().items():
        if thread != threading.get_ident():
            frames = [top]
            while frames[-1].f_back is not None:
                frames.append(frames[-1].f_back)
            only_libraries = all(frame.f_code.co_filename.startswith(_INSTALLED) for frame in frames)
            held += at_hand(frames, host if only_libraries else None)
    return held
