"""The state of tensors before a step, and the way back to it."""

from collections.abc import Collection, Iterable

import torch
from torch import Tensor

from gradguard import _torch
from gradguard.step.reach import COPY_BUDGET, LARGE
from gradguard.tensors import is_plain, overwrite, same_bits


class TensorState:
    """Where a tensor's data lives, its autograd flags and, if it was copied, its values."""

    __slots__ = ("data", "requires_grad", "tensor", "values", "version")

    def __init__(self, tensor: Tensor, *, copy: bool) -> None:
        self.tensor, self.data = tensor, tensor.data
        self.requires_grad, self.version = tensor.requires_grad, _torch.version(tensor)
        self.values = self.data.clone() if copy else None

    def moved(self) -> bool:
        now, then = self.tensor, self.data
        return now.data_ptr() != then.data_ptr() or now.shape != then.shape or now.dtype != then.dtype

    def changed(self) -> bool:
        if self.moved() or _torch.version(self.tensor) != self.version:
            return True
        return self.values is not None and not same_bits(self.data, self.values)

    def restore(self) -> None:
        with torch.inference_mode(self.tensor.is_inference()):
            if self.moved():
                self.tensor.data = self.data
            if self.values is not None:
                overwrite(self.tensor, self.values)
        _torch.set_version(self.tensor, self.version)


def tensor_states(
    tensors: Iterable[Tensor], guesses: Iterable[Tensor], always: Collection[int]
) -> dict[int, TensorState]:
    """By ``id``. The values are copied of those that are ``always`` wanted, and of the ``guesses`` that are small."""
    copied, spent = set(always), 0
    for size, key in sorted((tensor.nbytes, id(tensor)) for tensor in guesses if is_plain(tensor)):
        spent += size
        if size > LARGE or spent > COPY_BUDGET:
            break
        copied.add(key)
    return {id(tensor): TensorState(tensor, copy=id(tensor) in copied) for tensor in tensors if is_plain(tensor)}
