"""Undo a replay's writes to a NumPy array that is too large to copy."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np


class JournalledArray(np.ndarray[Any, Any]):
    """A view that takes a large array's place in a replay. It is read-only, so that no write goes unnoticed."""

    undo: list[Callable[[], object]]

    @classmethod
    def over(cls, array: Any, undo: list[Callable[[], object]]) -> "JournalledArray":
        view: JournalledArray = array.view(cls)
        view.undo, view.flags.writeable = undo, False
        return view

    def __array_finalize__(self, parent: Any) -> None:
        shared = isinstance(parent, JournalledArray) and np.may_share_memory(np.asarray(self), np.asarray(parent))
        self.undo = parent.undo if shared else []

    def about_to_write(self, key: Any = Ellipsis) -> Any:
        plain = self.view(np.ndarray)
        plain.flags.writeable = True
        self.undo.append(
            partial(plain.__setitem__, key.copy() if isinstance(key, np.ndarray) else key, np.copy(plain[key]))
        )
        return plain

    def __setitem__(self, key: Any, value: Any) -> None:
        self.about_to_write(key)[key] = value

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        plain = [np.asarray(value) if isinstance(value, JournalledArray) else value for value in inputs]
        if method == "at" and isinstance(inputs[0], JournalledArray):
            plain[0] = inputs[0].about_to_write(inputs[1])
        if "out" in kwargs:
            kwargs["out"] = tuple(o.about_to_write() if isinstance(o, JournalledArray) else o for o in kwargs["out"])
        return getattr(ufunc, method)(*plain, **kwargs)
