"""Undo a replay's writes to memory that existed before it, at a cost that follows what was written."""

from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradguard import _torch
from gradguard.step.reach import COPY_BUDGET, tensors_within
from gradguard.step.snapshot import TensorState, changed_among
from gradguard.tensors import is_plain, storage_address

UNSEEN = "unseen"
"""In place of an operator's name, for a write that would bypass a stand-in too."""
_ALONG_A_DIMENSION = frozenset({"index_copy_", "index_add_", "index_fill_"})
_SCATTERS = frozenset({"scatter_", "scatter_add_", "scatter_reduce_"})
_RESHAPES = frozenset({"resize_", "resize_as_", "set_", "squeeze_", "unsqueeze_", "t_", "transpose_", "as_strided_"})


class Journal:
    def __init__(self) -> None:
        self.fresh: set[int] = set()
        """Addresses of the storages made in this replay."""
        self.written: list[Tensor] = []
        self._undo: list[Callable[[], object]] = []
        self._exposed: dict[Hashable, TensorState] = {}
        self._launcher: Hashable = None

    def made(self, tensor: Tensor) -> Tensor:
        self.fresh.add(storage_address(tensor))
        return tensor

    def is_old(self, tensor: Tensor) -> bool:
        return is_plain(tensor) and storage_address(tensor) not in self.fresh

    def expose(self, tensors: Iterable[Tensor], launcher: Hashable) -> None:
        """A write through an address shows only afterwards. Once another ``launcher`` is at work, idle copies go."""
        if launcher != self._launcher and sum(state.data.nbytes for state in self._exposed.values()) > COPY_BUDGET:
            self._drop_idle_copies()
        self._launcher = launcher
        for tensor in tensors:
            if (key := (tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride())) not in self._exposed:
                self._exposed[key] = TensorState(tensor, copy=True)
                self._undo.append(self._exposed[key].restore)

    def _drop_idle_copies(self) -> None:
        states, self._exposed = list(self._exposed.values()), {}
        for state in set(states).difference(changed_among(states)):
            state.values = None

    def before_write(self, target: Tensor, operator: str = "", args: tuple[Any, ...] = ()) -> None:
        if not is_plain(target):
            self._before_unusual_write(target)
        if not is_plain(target) or storage_address(target) in self.fresh:
            return
        self.written += [] if operator == UNSEEN else [target]
        data = target.data
        self._undo.append(partial(_torch.set_version, target, _torch.version(target)))
        if not target.requires_grad:
            self._undo.append(partial(_leave_the_graph, _torch.base_of(target)))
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

    def undo(self) -> None:
        self._drop_idle_copies()
        while self._undo:
            self._undo.pop()()

    def _before_unusual_write(self, target: Tensor) -> None:
        """A wrapper subclass writes to the tensors inside it, where no mode follows."""
        if type(target).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            for inner in tensors_within([_torch.local_part(target), vars(target)]):
                if inner is not target:
                    self.before_write(inner, UNSEEN)
        elif not (target.is_meta or torch.nn.parameter.is_lazy(target)):
            self._undo.append(partial(torch.no_grad()(target.copy_), target.detach().clone()))


def _leave_the_graph(tensor: Tensor) -> None:
    """A write of a tracked value has made it part of the replay's graph."""
    if tensor.grad_fn is not None:
        tensor.detach_()
