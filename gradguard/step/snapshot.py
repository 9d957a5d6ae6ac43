"""The state of tensors before a step, and the way back to it."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from gradguard import _torch
from gradguard.step.reach import COPY_BUDGET, LARGE
from gradguard.tensors import differ_in_bits, is_plain, overwrite, to_floats


class TensorState:
    """Where a tensor's data lives, its autograd flags and, if it was copied, its values."""

    __slots__ = ("data", "is_leaf", "requires_grad", "tensor", "values", "version")

    def __init__(self, tensor: Tensor, *, copy: bool, parked: bool = False) -> None:
        """A ``parked`` copy waits on the host, since the real step may need all of a GPU's memory."""
        self.tensor, self.data = tensor, tensor.data
        self.requires_grad, self.version = tensor.requires_grad, _torch.version(tensor)
        self.values, self.is_leaf = None, tensor.is_leaf
        if copy:
            self.values = self.data.to("cpu", non_blocking=True) if parked and tensor.is_cuda else self.data.clone()

    def moved(self) -> bool:
        now, then = self.tensor, self.data
        return now.data_ptr() != then.data_ptr() or now.shape != then.shape or now.dtype != then.dtype

    def restore(self) -> None:
        with torch.inference_mode(self.tensor.is_inference()):
            if self.moved():
                self.tensor.data = self.data
            if self.values is not None:
                overwrite(self.tensor, self.values)
        _torch.set_version(self.tensor, self.version)


@contextmanager
def fetching(states: Iterable[TensorState]) -> Iterator[None]:
    """Bring parked copies back to their device for a while."""
    parked = [(s, s.values) for s in states if s.values is not None and s.values.device != s.data.device]
    try:
        for state, values in parked:
            state.values = values.to(state.data.device, non_blocking=True)
        yield
    finally:
        for state, values in parked:
            state.values = values


def changed_among(states: Collection[TensorState]) -> list[TensorState]:
    evident = {s for s in states if s.moved() or _torch.version(s.tensor) != s.version}
    copied = {s: differ_in_bits(s.data, s.values) for s in states if s.values is not None and s not in evident}
    evident.update(state for state, differs in zip(copied, to_floats(copied.values()), strict=True) if differs)
    return [state for state in states if state in evident]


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
    return {
        id(tensor): TensorState(tensor, copy=id(tensor) in copied, parked=True)
        for tensor in tensors
        if is_plain(tensor)
    }
