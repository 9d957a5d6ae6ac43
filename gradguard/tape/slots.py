"""While recording, which slot each block of memory is in, and where its values come from."""

from collections.abc import Hashable
from dataclasses import dataclass
from enum import Enum, auto
from itertools import count
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from gradguard import _torch
from gradguard.replay.context import Context
from gradguard.step.reach import LARGE
from gradguard.tape.tape import BLANK, Layout, Tape, View
from gradguard.tensors import is_plain, plain_part, storage_address

SMALL = 1 << 16
"""Bytes of a constant that is kept wherever it is met."""


class Origin(Enum):
    """Of a slot's values. It may also be None for a constant, the site of a cut, or the kernel that made them."""

    TRACKED = auto()
    GRADIENT = auto()


@dataclass(slots=True)
class Block:
    slot: int
    dtype: torch.dtype
    origin: Hashable = None
    is_weight: bool = False
    is_unseen: bool = False
    """Whatever it holds by the time that it is read was written by no operator: through an address, or by NumPy."""


class Slots:
    def __init__(self, tape: Tape, context: Context) -> None:
        self._tape, self._context, self._numbers = tape, context, count()
        self._blocks: WeakKeyDictionary[torch.UntypedStorage, Block] = WeakKeyDictionary()
        self._others: WeakIdKeyDictionary = WeakIdKeyDictionary()
        self._nested: WeakKeyDictionary[torch.UntypedStorage, Block] = WeakKeyDictionary()
        self._lasting = {storage_address(state.data) for state in context.step.start.tensors.values()}
        self.keeps_constants = True
        """False inside a kernel that will be launched, and so makes its own."""

    def find(self, tensor: Tensor) -> Block | None:
        tensor = plain_part(tensor)
        return self._blocks.get(tensor.untyped_storage()) if has_layout(tensor) else self._other(tensor)

    def _other(self, tensor: Tensor) -> Block | None:
        """Autograd hands a saved result back as another object."""
        return self._others.get(tensor) or (self._nested.get(tensor.untyped_storage()) if _is_nested(tensor) else None)

    def read(self, tensor: Tensor) -> tuple[View, Block]:
        tensor = plain_part(tensor)
        if not has_layout(tensor):
            other = self._other(tensor) or self._new_input(tensor, None)
            return View(other.slot, tensor.dtype, tensor.device, None), other
        storage = tensor.untyped_storage()
        block, layout = self._blocks.get(storage), _layout(tensor, storage)
        # The bits of a float are constants.
        if (
            block is None
            or block.is_unseen
            or (block.dtype != tensor.dtype and not _are_akin(block.dtype, tensor.dtype))
        ):
            block = self._new_input(tensor, layout, block)
        return View(block.slot, tensor.dtype, tensor.device, layout), block

    def is_large_buffer(self, tensor: Tensor) -> bool:
        if not has_layout(tensor) or (storage := tensor.untyped_storage()).nbytes() <= LARGE:
            return False
        return storage.data_ptr() in self._lasting and storage not in self._context.standins.by_storage

    def read_later(self, tensor: Tensor) -> None:
        """Its values change off the tape."""
        (self.find(tensor) or self.read(tensor)[1]).is_unseen = True

    def blank(self, tensor: Tensor) -> View:
        if not has_layout(tensor):
            return self.read(tensor)[0]
        return View(BLANK, tensor.dtype, tensor.device, _layout(tensor, tensor.untyped_storage()))

    def define(self, tensor: Tensor, origin: Hashable, previous: int | None = None) -> View:
        """A new slot for this tensor's memory."""
        tensor = plain_part(tensor)
        block = Block(next(self._numbers), tensor.dtype, origin)
        if not has_layout(tensor):
            self._others[tensor] = block
            if _is_nested(tensor) and (previous is not None or tensor.untyped_storage() not in self._nested):
                self._nested[tensor.untyped_storage()] = block
            return View(block.slot, tensor.dtype, tensor.device, None)
        storage = tensor.untyped_storage()
        block.is_weight = previous is not None and self._blocks[storage].is_weight
        self._blocks[storage] = block
        return View(block.slot, tensor.dtype, tensor.device, _layout(tensor, storage), previous=previous)

    def _new_input(self, tensor: Tensor, layout: Layout | None, earlier: Block | None = None) -> Block:
        tape, block = self._tape, Block(next(self._numbers), tensor.dtype)
        if layout is None:
            self._others[tensor], tape.inputs[block.slot] = block, tensor.detach()
            return block
        storage = tensor.untyped_storage()
        values = tensor.new_empty(0).set_(storage, 0, (layout.size,), (1,))
        source = None if earlier else self._context.standins.by_storage.get(storage)
        if earlier is None or earlier.is_unseen:
            self._blocks[storage] = block
        if source is not None and source.name is not None:
            block.origin, block.is_weight = Origin.TRACKED, True
            view = View(block.slot, tensor.dtype, tensor.device, _layout_of_weight(source.values, layout.size))
            view.dtype = plain_part(source.values).dtype
            tape.weights[block.slot], block.dtype = (source.name, view), view.dtype
            if self._context.plan.shift is None:
                tape.inputs[block.slot] = plain_part(source.values).new_empty(0).set_(storage)
            return block
        if source is not None:
            tape.histories[block.slot] = source.history
        block.origin = Origin.TRACKED if source is not None or tensor.requires_grad else None
        if earlier is not None or not (source or storage.data_ptr() in self._lasting):
            if not self.keeps_constants and values.nbytes > SMALL:
                return block
            tape.made_in_step.append(block.slot)
            values = values.clone() if earlier is not None or values.nbytes <= LARGE else values
        tape.inputs[block.slot] = values
        return block


def has_layout(tensor: Tensor) -> bool:
    kind = type(tensor)
    if kind is not Tensor and kind is not torch.nn.Parameter:
        return is_plain(tensor)
    is_special = tensor.is_nested or tensor.is_meta or tensor.is_quantized or _torch.is_lazy_zero(tensor)
    return not is_special and tensor.layout is torch.strided


def _is_nested(tensor: Tensor) -> bool:
    return tensor.is_nested and tensor.layout is torch.strided


def _layout(tensor: Tensor, storage: torch.UntypedStorage) -> Layout:
    size = storage.nbytes() // tensor.element_size()
    fields = tensor.shape, tensor.stride(), tensor.storage_offset(), size, tensor.is_conj(), tensor.is_neg()
    return tuple.__new__(Layout, fields)  # twice as fast as its constructor


def _layout_of_weight(values: Tensor, size: int) -> Layout:
    """Its stand-in begins where its memory does."""
    values = plain_part(values)
    span = 1 + sum((n - 1) * stride for n, stride in zip(values.shape, values.stride(), strict=True))
    return Layout(values.shape, values.stride(), 0, span if values.numel() else size)


def _are_akin(first: torch.dtype, second: torch.dtype) -> bool:
    return (first.is_complex or second.is_complex) and first.to_real() == second.to_real()
