"""Lead a replay to its own copy of a method or a module's function, while other threads keep the original.

A class or a module belongs to all threads, so what it holds for the time being must ask who calls.
"""

import functools
import threading
from collections.abc import Callable, Collection
from types import FunctionType
from typing import Any


def detour(value: Any, see: Callable[[Any], Any], other_threads: Collection[int]) -> Any:
    """What takes the place of a function, a method of any kind or a property."""
    kind = type(value)
    if kind in (staticmethod, classmethod):
        return kind(detour(value.__func__, see, other_threads))
    if kind is property:
        return property(*(detour(part, see, other_threads) for part in (value.fget, value.fset, value.fdel)))
    if kind is not FunctionType:
        return value

    @functools.wraps(value)
    def by_thread(*args: Any, **kwargs: Any) -> Any:
        return (value if threading.get_ident() in other_threads else see(value))(*args, **kwargs)

    return by_thread
