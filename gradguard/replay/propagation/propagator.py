"""Propagate, beside each tensor, the difference that a shift of the parameters would make to it.

Subtracting two float32 losses leaves mostly rounding. A difference that is kept apart from its value has all its
digits, so no product has to run in float64. The propagator sits below the other modes, which hold branches and draws.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from math import nan
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from gradguard import _torch
from gradguard.replay.journal import Journal
from gradguard.replay.plan import Shift
from gradguard.replay.propagation.differences import GAIN, PROPAGATED, Call, differences_in
from gradguard.replay.traits import Traits, traits_of
from gradguard.step.reach import LARGE
from gradguard.tensors import is_strided, storage_address, tensors_in

_OVERWRITES = frozenset({"copy_", "fill_", "zero_"})
_LOST = torch.empty(0, dtype=torch.bool, device="meta")
"""Marks memory whose difference is not known. So is that of everything made from it."""


class Propagator(_torch.DispatchMode):
    """As a ``Shift`` it gives each stand-in its difference. Those are kept by storage, so views need no work."""

    stride = 1.0

    def __init__(self, shift: Shift, journal: Journal) -> None:
        super().__init__()
        self._shift, self._journal = shift, journal
        self._differences: WeakKeyDictionary[torch.UntypedStorage, Tensor] = WeakKeyDictionary()
        self._gave_up = self._paused = False

    def moves(self, name: str) -> bool:
        return self._shift.moves(name)

    def apply(self, name: str, values: Tensor, gain: float = 1.0) -> None:
        difference = torch.zeros_like(values)
        self._shift.apply(name, difference, gain * GAIN)
        self._attach(values, difference)

    def difference_in(self, loss: Tensor) -> float:
        difference = self._lookup(loss)
        if difference is None:
            return nan if self._gave_up else 0.0
        return nan if difference is _LOST else difference.item() / GAIN

    def expose(self, tensors: Iterable[Tensor]) -> None:
        """These are read outside any operator, so they may come back into any later result without a difference."""
        with _torch.unobserved():
            self._gave_up |= any(self._lookup(tensor) is not None for tensor in tensors)

    def give_up(self) -> None:
        self._gave_up = True

    def has_difference(self, tensor: Tensor) -> bool:
        with _torch.unobserved():
            return self._lookup(tensor) is not None

    def differences_of(self, tensors: Iterable[Tensor]) -> list[Tensor | None] | None:
        """``GAIN`` times as large as they are. None if one is not known."""
        known = [self._lookup(tensor) for tensor in tensors]
        return None if self._gave_up or any(difference is _LOST for difference in known) else known

    def give(self, tensors: Sequence[Tensor], differences: Sequence[Tensor | None]) -> None:
        """None stands for one that is not known."""
        for tensor, difference in zip(tensors, differences, strict=True):
            if difference is not None and tensor.dtype in PROPAGATED:
                self._attach(tensor, difference)
            elif tensor.is_floating_point() or tensor.is_complex():
                self._lose([tensor])

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For a kernel that runs on copies, and so should meet no difference."""
        outer, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = outer

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        traits, kwargs = traits_of(func), kwargs or {}
        if self._paused:
            self._gave_up |= any(self._lookup(tensor) is not None for tensor in tensors_in((args, kwargs)))
            return func(*args, **kwargs)
        if traits.is_view:
            return self._view(func, args, kwargs)
        if not traits.touches_values:
            result = func(*args, **kwargs)
            if not traits.written:  # an extension may fill an empty tensor unseen
                self._lose(out for out in tensors_in(result) if out.is_floating_point())
            return result
        if traits.name in _OVERWRITES:
            self._before_overwrite(*tensors_in(args))
        return self._compute(func, traits, args, kwargs)

    def _compute(self, func: Any, traits: Traits, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        statistics = traits.statistics(args)
        read = (*args[:3], None, None, *args[5:]) if statistics else args
        moved = {id(t): known for t in tensors_in((read, kwargs)) if (known := self._lookup(t)) is not None}
        if not self._gave_up and (not moved or traits.reads_only_shapes):
            return func(*args, **kwargs)
        followed = not (self._gave_up or traits.foreign or any(known is _LOST for known in moved.values()))
        call = Call(func, traits, read, kwargs, moved) if followed else None
        if traits.written:
            self._before_write(call, targets := traits.targets(args, kwargs))
            result = func(*args, **kwargs)
            self._lose(out for out in tensors_in(result) if not any(out is target for target in targets))
            return result
        result = func(*args, **kwargs)
        self._gave_up |= isinstance(result, float | complex)
        self._lose(statistics)
        if outputs := _new_among(tensors_in(result), args):
            self._follow(call, outputs)
        return result

    def _view(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Down here ``reshape``, ``contiguous`` and ``to`` call themselves views even when they copy."""
        result = func(*args, **kwargs)
        if isinstance(result, Tensor) and _new_among([result], args) and (known := self._lookup(args[0])) is not None:
            if known is _LOST or result.dtype not in PROPAGATED or not is_strided(result):
                self._lose([result])
            else:
                self._attach(result, func(known, *args[1:], **kwargs))
        return result

    def _before_overwrite(self, target: Tensor, *read: Tensor) -> None:
        if is_strided(target) and target.nbytes == (storage := target.untyped_storage()).nbytes():
            from_itself = any(not is_strided(other) or other.untyped_storage() is storage for other in read)
            if not from_itself:
                self._differences.pop(storage, None)

    def _follow(self, call: Call | None, outputs: list[Tensor]) -> None:
        differences = call and differences_in(call, outputs)
        if differences is None:
            self._lose(outputs)
        for out, difference in zip(outputs, differences or (), strict=False):
            self._attach(out, difference)

    def _before_write(self, call: Call | None, targets: list[Tensor]) -> None:
        differences = None
        if call is not None and len(targets) == 1 and targets[0] is call.args[0] and not self._is_data_store(*targets):
            differences = differences_in(call, targets)
        if differences is None:
            self._lose(targets)
        for target, difference in zip(targets, differences or (), strict=False):
            known = self._lookup(target)
            if known is None:
                self._attach(target, difference)
            elif known.data_ptr() != difference.data_ptr():
                known.copy_(difference)

    def _is_data_store(self, target: Tensor) -> bool:
        """A memory bank is too large to be given a difference for the few rows that a step writes."""
        large = target.untyped_storage().nbytes() > LARGE
        return large and storage_address(target) not in self._journal.fresh and self._lookup(target) is None

    def _lookup(self, tensor: Tensor) -> Tensor | None:
        if not is_strided(tensor):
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
            if is_strided(tensor):
                self._differences[tensor.untyped_storage()] = _LOST
            else:
                self._gave_up = True


def _new_among(results: list[Tensor], args: tuple[Any, ...]) -> list[Tensor]:
    """A few operators return a view of their first argument without saying so."""
    shared = args[0].untyped_storage() if args and isinstance(args[0], Tensor) and is_strided(args[0]) else None
    return [out for out in results if not (is_strided(out) and out.untyped_storage() is shared)]
