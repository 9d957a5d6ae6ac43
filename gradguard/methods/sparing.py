"""Test everything around the kernels whose own differences are too noisy, by taking their backward at its word.

The reference backward notes what each such kernel received and returned. A propagated pass then moves the kernel's
outputs along a random pattern, and settles the account with those notes. The kernel's own rule is tested apart.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from gradguard import _torch
from gradguard.methods.directions import Fold, Noise
from gradguard.replay.launcher import Launcher
from gradguard.replay.plan import KernelWatch
from gradguard.replay.propagation.differences import GAIN
from gradguard.replay.recording import KernelCall
from gradguard.tensors import real_entries, to_floats


@dataclass(frozen=True)
class _Note:
    received: list[Tensor | None]
    """Folded."""
    returned: dict[int, Tensor | None]
    """By slot, on the host."""


class Notes(KernelWatch):
    def __init__(self, fold: Fold) -> None:
        self.fold, self.of_kernel = fold, dict[KernelCall, _Note]()

    def after_backward(
        self, launcher: Launcher, cotangents: Sequence[Tensor | None], gradients: Sequence[Tensor | None]
    ) -> None:
        if launcher.kernel.is_noisy:
            with _torch.unobserved():
                slots = zip(launcher.slots, launcher.wanted, gradients, strict=True)
                returned = {slot: _parked(launcher, gradient) for slot, wanted, gradient in slots if wanted}
                received = [None if cotangent is None else self.fold(cotangent) for cotangent in cotangents]
                self.of_kernel[launcher.kernel] = _Note(received, returned)


def _parked(launcher: Launcher, gradient: Tensor | None) -> Tensor | None:
    if gradient is None:
        return None
    parked = gradient.to("cpu", copy=True, non_blocking=gradient.is_cuda)
    launcher.context.headroom.spend(parked)
    return parked


class Account(KernelWatch):
    """Of one propagated pass, in which each spared output changes the loss by about ``change``."""

    def __init__(self, notes: Notes, spared: Collection[KernelCall], change: float, seed: int) -> None:
        self._notes, self._spared, self._change, self._seed = notes, spared, GAIN * change, seed
        self._terms: list[Tensor] = []

    @cached_property
    def _noise(self) -> Noise:
        return Noise(self._seed)

    def differences(
        self, launcher: Launcher, known: Sequence[Tensor | None], outputs: Sequence[Tensor]
    ) -> list[Tensor | None] | None:
        note = self._notes.of_kernel.get(launcher.kernel) if launcher.kernel in self._spared else None
        moved = {slot: change for slot, change in zip(launcher.slots, known, strict=True) if change is not None}
        if note is None or not moved.keys() <= note.returned.keys():  # an operand has lost its gradient path
            return None
        for slot, change in moved.items():
            if (returned := note.returned[slot]) is not None:
                gradient = real_entries(returned.to(change.device, non_blocking=True))
                self._terms.append((gradient * real_entries(change)).sum())
        pairs = zip(outputs, note.received, strict=True)
        return [None if received is None else self._stir(out, received) for out, received in pairs]

    def _stir(self, out: Tensor, received: Tensor) -> Tensor:
        part, entries = self._notes.fold.part(self._noise, 1.0), received.new_zeros(out.numel())
        part.add_to(entries, 1.0)
        norm = torch.linalg.vector_norm(received)
        step = torch.where(norm > 0, self._change / norm, 0)
        self._terms.append(-step * part.dot(received))
        return entries.mul_(step).view(out.shape)

    def balance(self) -> float:
        """What to add to the difference in the loss, in the scale of the gradient under test."""
        return sum(to_floats(self._terms)) / GAIN
