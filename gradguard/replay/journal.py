"""Undo a replay's writes to memory that existed before it, at a cost that follows what was written."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradguard import _torch
from gradguard.step.snapshot import TensorState, is_plain
from gradguard.tensors import storage_address

_ALONG_A_DIMENSION = frozenset({"index_copy_", "index_add_", "index_fill_"})
_SCATTERS = frozenset({"scatter_", "scatter_add_", "scatter_reduce_"})
_RESHAPES = frozenset({"resize_", "resize_as_", "set_", "squeeze_", "unsqueeze_", "t_", "transpose_", "as_strided_"})


class Journal:
    def __init__(self) -> None:
        self.fresh: set[int] = set()
        """Addresses of the storages made in this replay."""
        self.written: list[Tensor] = []
        self._undo: list[Callable[[], object]] = []
        self._arrays: list[tuple[Any, list[Callable[[], object]]]] = []

    def before_write(self, target: Tensor, operator: str = "", args: tuple[Any, ...] = ()) -> None:
        if storage_address(target) in self.fresh or not is_plain(target):
            return
        self.written.append(target)
        data = target.data
        self._undo.append(partial(_torch.set_version, target, _torch.version(target)))
        if operator in ("index_put_", "_index_put_impl_"):
            where = [index if index is None else index.clone() for index in args[1]]
            self._undo.append(partial(torch.ops.aten.index_put_, data, where, torch.ops.aten.index(data, where)))
        elif operator in _ALONG_A_DIMENSION:
            dim, index = args[1], args[2].long().clone()
            self._undo.append(partial(data.index_copy_, dim, index, data.index_select(dim, index)))
        elif operator in _SCATTERS:
            self._undo.append(partial(data.scatter_, args[1], args[2].clone(), data.gather(args[1], args[2])))
        else:
            self._undo.append(TensorState(target, copy=operator not in _RESHAPES).restore)

    def before_rebinding(self, target: Tensor) -> None:
        """``target.data = ...`` is about to run."""
        if storage_address(target) not in self.fresh and is_plain(target):
            self._undo.append(TensorState(target, copy=False).restore)

    def watching(self, array: Any) -> "JournalledArray":
        view: JournalledArray = array.view(JournalledArray)
        view.undo = []
        self._arrays.append((array, view.undo))
        return view

    def written_arrays(self) -> list[Any]:
        return [array for array, undo in self._arrays if undo]

    def undo(self) -> None:
        for steps in (self._undo, *(undo for _, undo in self._arrays)):
            while steps:
                steps.pop()()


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
