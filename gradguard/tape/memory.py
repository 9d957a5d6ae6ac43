"""The contents of the slots during one pass."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from gradguard import _torch
from gradguard.tape.tape import BLANK, Layout, View


class _AsItIs(NamedTuple):
    """A result that has another shape in this pass's dtype, such as a kernel's workspace."""

    tensor: Tensor | None


class Memory:
    """Each tensor in it begins a block that is laid out as the recorded one was."""

    def __init__(self, inputs: Mapping[int, Tensor]) -> None:
        self._inputs = inputs
        self.slots: dict[int, Tensor | _AsItIs] = {}

    def __contains__(self, slot: int) -> bool:
        return slot in self.slots or slot in self._inputs

    def read(self, view: View, dtype: torch.dtype | None = None) -> Tensor:
        layout = view.layout
        if view.slot == BLANK:
            assert layout is not None
            return torch.empty_strided(layout.shape, layout.stride, dtype=dtype or view.dtype, device=view.device)
        block = self.slots.get(view.slot)
        if block is None:
            block = self._inputs[view.slot]
        elif type(block) is _AsItIs:
            return block.tensor  # type: ignore[return-value]
        tensor: Tensor = block if layout is None else _through(block, layout, view.dtype)  # type: ignore[arg-type, assignment]
        return tensor if dtype is None or tensor.dtype == dtype else _cast(tensor, dtype)

    def may_overwrite(self, view: View, dtype: torch.dtype) -> bool:
        return isinstance(block := self.slots.get(view.slot), Tensor) and block.dtype == dtype

    def write(self, view: View, tensor: Tensor | None, *, reuses: bool, is_first: bool = True) -> None:
        """If it ``reuses`` the memory of the previous slot, nothing reads that again."""
        layout = view.layout
        if tensor is None or layout is None or tensor.layout is not torch.strided or tensor.shape != layout.shape:
            fits = tensor is not None and (layout is None or tensor.layout is not torch.strided)
            self.slots[view.slot] = tensor if fits and layout is None else _AsItIs(tensor)  # type: ignore[assignment]
        elif is_first and view.is_whole and _is_laid_out(tensor, layout):
            self.slots[view.slot] = tensor
        else:
            block = self._block_for(view, tensor, reuses=reuses) if is_first else self.slots[view.slot]
            assert isinstance(block, Tensor)
            target, source = _through(block, layout, view.dtype), tensor
            for dim, stride in enumerate(layout.stride) if 0 in layout.stride else ():
                if stride == 0 and layout.shape[dim] > 1:
                    target, source = target.narrow(dim, 0, 1), source.narrow(dim, 0, 1)
            if target.data_ptr() != source.data_ptr() or target.stride() != source.stride():
                target.copy_(source)
            self.slots[view.slot] = block

    def _block_for(self, view: View, like: Tensor, *, reuses: bool) -> Tensor:
        assert view.layout is not None
        size = view.layout.size
        if view.previous is None or view.is_whole or view.previous not in self:
            return like.new_zeros(size)
        earlier = self.slots.get(view.previous, self._inputs.get(view.previous))
        assert isinstance(earlier, Tensor)
        if reuses and view.previous in self.slots and earlier.dtype == like.dtype and earlier.numel() == size:
            return earlier
        flat = _flat(earlier, view.dtype)
        if len(flat) < size:  # it has been resized
            flat = torch.cat([flat, flat.new_zeros(size - len(flat))])
        return flat.to(like.dtype, copy=not (reuses and view.previous in self.slots))


def _flat(block: Tensor, like: torch.dtype) -> Tensor:
    """All of it, as real or as complex numbers."""
    flat = block.as_strided((block.untyped_storage().nbytes() // block.element_size(),), (1,), 0)
    if flat.is_complex() == like.is_complex:
        return flat
    return torch.view_as_real(flat).flatten() if flat.is_complex() else torch.view_as_complex(flat.view(-1, 2))


def _through(block: Tensor, layout: Layout, like: torch.dtype) -> Tensor:
    block = block if block.is_complex() == like.is_complex else _flat(block, like)
    tensor = block.as_strided(layout.shape, layout.stride, layout.offset)
    tensor = tensor.conj() if layout.is_conj else tensor
    return _torch.negative_view(tensor) if layout.is_neg else tensor


def _is_laid_out(tensor: Tensor, layout: Layout) -> bool:
    if tensor.storage_offset() or tensor.is_conj() or tensor.is_neg() or layout.is_conj or layout.is_neg:
        return False
    return (strides := tensor.stride()) == layout.stride or all(
        size == 1 or ours == theirs for size, ours, theirs in zip(layout.shape, strides, layout.stride, strict=True)
    )


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """What is broadcast stays so."""
    if tensor.layout is not torch.strided or tensor.is_nested or 0 not in tensor.stride():
        return tensor.to(dtype)
    core = tensor[tuple(slice(0, 1) if stride == 0 else slice(None) for stride in tensor.stride())]
    return core.to(dtype).expand(tensor.shape)
