"""Notice a replay's writes to a NumPy array that is too large to copy."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np


class JournalledArray(np.ndarray[Any, Any]):
    """A view that takes a large NumPy array's place in a replay."""

    undo: list[Callable[[], object]]

    def __array_finalize__(self, parent: Any) -> None:
        shared = isinstance(parent, JournalledArray) and np.may_share_memory(np.asarray(self), np.asarray(parent))
        self.undo = parent.undo if shared else []

    def about_to_write(self, key: Any = Ellipsis) -> Any:
        plain = np.asarray(self)
        self.undo.append(
            partial(plain.__setitem__, key.copy() if isinstance(key, np.ndarray) else key, np.copy(plain[key]))
        )
        return plain

    def __setitem__(self, key: Any, value: Any) -> None:
        self.about_to_write(key)[key] = value

    def fill(self, value: Any) -> None:
        self.about_to_write().fill(value)

    def sort(self, *args: Any, **kwargs: Any) -> None:
        self.about_to_write().sort(*args, **kwargs)

    def put(self, *args: Any, **kwargs: Any) -> None:
        self.about_to_write().put(*args, **kwargs)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if method == "at" and isinstance(inputs[0], JournalledArray):
            inputs[0].about_to_write(inputs[1])
        if "out" in kwargs:
            kwargs["out"] = tuple(o.about_to_write() if isinstance(o, JournalledArray) else o for o in kwargs["out"])
        plain = [np.asarray(value) if isinstance(value, JournalledArray) else value for value in inputs]
        return getattr(ufunc, method)(*plain, **kwargs)

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        writes_first = func in (np.copyto, np.place, np.putmask, np.fill_diagonal)
        for target in (args[0] if writes_first else None, kwargs.get("out")):
            if isinstance(target, JournalledArray):
                target.about_to_write()
        return super().__array_function__(func, types, args, kwargs)
