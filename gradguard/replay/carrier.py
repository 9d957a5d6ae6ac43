"""Carry, beside each tensor, the difference that a shift of the parameters would make to it.

Subtracting two float32 losses leaves mostly rounding. A difference that is kept apart from its value has all its
digits, so no product has to run in float64. The carrier sits below the other modes, which hold branches and draws.
"""

from collections.abc import Iterable
from math import nan
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from gradguard import _torch
from gradguard.replay.attention import FUSED_ATTENTION
from gradguard.replay.differences import GAIN, linearity_of, through_any, through_linear
from gradguard.replay.journal import Journal
from gradguard.replay.plan import Shift
from gradguard.replay.traits import Traits, traits_of
from gradguard.step.snapshot import LARGE
from gradguard.tensors import storage_address, tensors_in

_CARRIED = (torch.float32, torch.float64)
_LOST = torch.empty(0, dtype=torch.bool, device="meta")
"""Marks memory whose difference is not known. So is that of everything made from it."""


class Carrier(_torch.DispatchMode):
    """As a ``Shift`` it gives each stand-in its difference. Those are kept by storage, so views need no work."""

    def __init__(self, shift: Shift, journal: Journal) -> None:
        super().__init__()
        self._shift, self._journal = shift, journal
        self._differences: WeakKeyDictionary[torch.UntypedStorage, Tensor] = WeakKeyDictionary()
        self._gave_up = False

    def moves(self, name: str) -> bool:
        return self._shift.moves(name)

    def apply(self, name: str, values: Tensor, gain: float = 1.0) -> None:
        difference = torch.zeros_like(values)
        self._shift.apply(name, difference, gain * GAIN)
        self._attach(values, difference)

    def difference_in(self, loss: Tensor) -> float:
        difference = self._lookup(loss)
        return 0.0 if difference is None else nan if difference is _LOST else difference.item() / GAIN

    def expose(self, tensors: Iterable[Tensor]) -> None:
        """These are read outside any operator, so they may come back into any later result without a difference."""
        with _torch.unobserved():
            self._gave_up |= any(self._lookup(tensor) is not None for tensor in tensors)

    def give_up(self) -> None:
        self._gave_up = True

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        traits, kwargs = traits_of(func), kwargs or {}
        if traits.is_view or not traits.touches_values:
            return func(*args, **kwargs)
        statistics = traits.statistics(args)
        read = (*args[:3], None, None, *args[5:]) if statistics else args
        found = [known for tensor in tensors_in((read, kwargs)) if (known := self._lookup(tensor)) is not None]
        if not (found or self._gave_up) or (traits.reads_only_shapes and not self._gave_up):
            return func(*args, **kwargs)
        followed = not (self._gave_up or traits.foreign or any(known is _LOST for known in found))
        if traits.written:
            self._before_write(func, traits, args, kwargs, followed=followed)
            return func(*args, **kwargs)
        result = func(*args, **kwargs)
        self._gave_up |= isinstance(result, float | complex)
        self._lose(statistics)
        sources = {storage_address(tensor) for tensor in tensors_in(args)}
        outputs = [out for out in tensors_in(result) if storage_address(out) not in sources or not out.numel()]
        if outputs and not (followed and self._follow(func, traits, read, kwargs, outputs)):
            self._lose(outputs)
        return result

    def _follow(self, func: Any, traits: Traits, args: Any, kwargs: dict[str, Any], outputs: list[Tensor]) -> bool:
        if traits.name in FUSED_ATTENTION:
            return self._follow_attention(traits, args, kwargs, outputs)
        differences = self._differences_of(func, traits, args, kwargs, outputs)
        for out, difference in zip(outputs, differences or (), strict=False):
            self._attach(out, difference)
        return differences is not None

    def _differences_of(
        self, func: Any, traits: Traits, args: Any, kwargs: dict[str, Any], outputs: list[Tensor]
    ) -> list[Tensor] | None:
        inexact = [out for out in outputs if out.is_floating_point() or out.is_complex()]
        if traits.seeded or any(out.dtype not in _CARRIED or not _is_dense(out) for out in inexact):
            return None
        if not inexact:
            return []
        in_place = bool(traits.written)
        try:
            if linearity := linearity_of(traits.stem, args, kwargs, self._lookup):
                return [through_linear(func, linearity, args, kwargs, self._lookup, in_place=in_place)]
            differences = [torch.empty_like(out) for out in outputs]
            through_any(func, traits.stem, (args, kwargs), self._lookup, differences, in_place=in_place)
        except (RuntimeError, ValueError) as error:  # such as an operator without a float64 kernel
            if isinstance(error, torch.OutOfMemoryError):
                raise
            return None
        return differences

    def _follow_attention(self, traits: Traits, args: Any, kwargs: dict[str, Any], outputs: list[Tensor]) -> bool:
        """Spelt out, its products can stay in float32. That counts only if it gives what the fused kernel gave."""
        difference, pieces = torch.empty_like(outputs[0]), FUSED_ATTENTION[traits.name](*args, **kwargs)
        while True:
            with self:
                rows, piece = next(pieces, (None, None))
            if piece is None:
                break
            known, fused = self._lookup(piece), outputs[0][..., rows, :]
            if known is None or known is _LOST or not (piece - fused).norm() <= 1e-4 * fused.norm():
                return False
            difference[..., rows, :] = known
        self._attach(outputs[0], difference)
        self._lose(outputs[1:])
        return True

    def _before_write(self, func: Any, traits: Traits, args: Any, kwargs: dict[str, Any], *, followed: bool) -> None:
        targets = traits.targets(args, kwargs)
        followed = followed and len(targets) == 1 and targets[0] is args[0] and not self._is_data_store(args[0])
        differences = self._differences_of(func, traits, args, kwargs, targets) if followed else None
        if differences is None:
            self._lose(targets)
        for difference in differences or ():
            known = self._lookup(args[0])
            if known is None:
                self._attach(args[0], difference)
            elif known.data_ptr() != difference.data_ptr():
                known.copy_(difference)

    def _is_data_store(self, target: Tensor) -> bool:
        """A memory bank is too large to be given a difference for the few rows that a step writes."""
        if not _is_dense(target):
            return True
        is_old = storage_address(target) not in self._journal.fresh and self._lookup(target) is None
        return is_old and target.untyped_storage().nbytes() > LARGE

    def _lookup(self, tensor: Tensor) -> Tensor | None:
        if not _is_dense(tensor):
            self._gave_up = True
            return _LOST
        whole = self._differences.get(tensor.untyped_storage())
        if whole is None:
            return None
        if whole is _LOST or whole.dtype != tensor.dtype:
            return _LOST
        return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def _attach(self, tensor: Tensor, difference: Tensor) -> None:
        if tensor.is_complex() or not tensor.is_floating_point():
            self._lose([tensor] if tensor.is_complex() else [])
            return
        storage = tensor.untyped_storage()
        layout = (tensor.stride(), tensor.storage_offset(), storage.nbytes())
        if layout != (difference.stride(), difference.storage_offset(), difference.untyped_storage().nbytes()):
            whole = tensor.new_zeros(storage.nbytes() // tensor.element_size())
            difference = whole.as_strided(tensor.shape, *layout[:2]).copy_(difference)
        self._differences[storage] = difference

    def _lose(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if _is_dense(tensor):
                self._differences[tensor.untyped_storage()] = _LOST
            else:
                self._gave_up = True


def _is_dense(tensor: Tensor) -> bool:
    plain = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    return plain and tensor.layout == torch.strided and not tensor.is_nested
