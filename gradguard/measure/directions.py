"""Directions in parameter space. Random ones are never stored at full size."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from random import Random
from typing import Protocol

import torch
from torch import Tensor

from gradguard.constants import SHORT_STEP, WIDEST_BAND
from gradguard.measure.convention import Convention
from gradguard.step.capture import Gradients
from gradguard.tape.patterns import POOL, ROWS_AT_ONCE, WIDTH, Noise
from gradguard.tensors import real_entries, to_floats


class Part(Protocol):
    """The piece of a direction that lies in one tensor, given as flat real entries."""

    @property
    def step(self) -> float: ...

    def add_to(self, entries: Tensor, multiple: float) -> None: ...

    def dot(self, entries: Tensor) -> Tensor: ...


class RandomPart:
    def __init__(self, noise: Noise, step: float, choices: Random | None = None) -> None:
        self._noise, self.step, choices = noise, step, choices or noise.choices
        self._across, self._down = choices.randrange(POOL), choices.randrange(POOL)

    def add_to(self, entries: Tensor, multiple: float) -> None:
        rows, rest = divmod(entries.numel(), WIDTH)
        if rows:
            down, across = self._down_rows(rows, entries), self._noise.window(self._across, WIDTH, entries)
            entries[: rows * WIDTH].view(rows, WIDTH).addr_(down, across, alpha=multiple * self.step)
            entries = entries[rows * WIDTH :]
        entries.add_(self._noise.window(self._across, rest, entries), alpha=multiple * self.step)

    def dot(self, entries: Tensor) -> Tensor:
        # No matrix products here: they may be rounded to TF32.
        rows, rest = divmod(entries.numel(), WIDTH)
        total = torch.dot(entries[rows * WIDTH :], self._noise.window(self._across, rest, entries))
        if rows:
            across = self._noise.window(self._across, WIDTH, entries)
            blocks = entries[: rows * WIDTH].view(rows, WIDTH).split(ROWS_AT_ONCE)
            sums = torch.cat([(block * across).sum(1) for block in blocks])
            total = total + torch.dot(sums, self._down_rows(rows, entries))
        return total * self.step

    def _down_rows(self, rows: int, like: Tensor) -> Tensor:
        return self._noise.window(self._down, rows, like)


@dataclass(frozen=True)
class AlignedPart:
    """``step`` times a gradient of unit length."""

    gradient: Tensor
    norm: float
    step: float

    def add_to(self, entries: Tensor, multiple: float) -> None:
        entries.add_(real_entries(self.gradient), alpha=multiple * self.step / self.norm)

    def dot(self, entries: Tensor) -> Tensor:
        return (entries * (real_entries(self.gradient).to(entries.dtype) / self.norm)).sum() * self.step


@dataclass(frozen=True)
class EntryPart:
    index: int
    step: float

    def add_to(self, entries: Tensor, multiple: float) -> None:
        entries[self.index] += multiple * self.step

    def dot(self, entries: Tensor) -> Tensor:
        return entries[self.index] * self.step


@dataclass(frozen=True)
class Direction:
    parts: Mapping[str, Part]
    multiple: float = 1.0
    change: float = 0.0
    """What each tensor is meant to do to the loss."""
    short_step: float = SHORT_STEP
    """The multiple of it that suits a difference in float64."""
    rounding: float = 0.0
    known: tuple[Gradients, float] | None = None
    """An inner product that was worked out while the direction was drawn."""
    convention: Convention = field(default_factory=Convention)

    @property
    def is_slight(self) -> bool:
        """Its tensors hardly move the loss."""
        return bool(self.short_step > SHORT_STEP * WIDEST_BAND**0.5)

    def times(self, multiple: float) -> "Direction":
        return replace(self, multiple=multiple, known=None)

    def moves(self, name: str) -> bool:
        return name in self.parts

    def gain(self, name: str) -> float:
        return self.convention.gains.get(name, 1.0) / self.convention.factor

    def apply(self, name: str, values: Tensor) -> None:
        values = torch.view_as_real(values) if values.is_complex() else values
        in_place = values.is_contiguous() and values.element_size() >= torch.float32.itemsize
        entries = real_entries(values)
        self.parts[name].add_to(entries, self.multiple * self.gain(name))
        if not in_place:
            values.copy_(entries.view(values.shape))

    def dot(self, gradients: Gradients) -> float:
        """This process's part of the inner product."""
        if self.known is not None and self.known[0] is gradients:
            return self.known[1]
        present = [(part, g) for name, part in self.parts.items() if (g := gradients.get(name)) is not None]
        return sum(to_floats(part.dot(real_entries(gradient)) for part, gradient in present))
