"""Directions in parameter space. Random ones are never stored at full size."""

import random
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from gradguard.step.capture import Gradients
from gradguard.tensors import real_entries, to_floats

WIDTH = 4099
"""A long tensor's pattern is the outer product of two random vectors, in rows of this many entries. It is prime,
so that the rows cut across any real layout and a structured error cannot hide in the low rank."""
POOL, ROWS_AT_ONCE = 1 << 15, 256
_VARIANCE = 13 / 12
"""Of an entry whose size is uniform between a half and three halves."""


class Part(Protocol):
    """The piece of a direction that lies in one tensor, given as flat real entries."""

    def add_to(self, entries: Tensor, multiple: float) -> None: ...

    def dot(self, entries: Tensor) -> Tensor: ...


def pattern(shape: tuple[int, ...], seed: int) -> Tensor:
    """Random entries on the host that have unit variance and stay clear of zero."""
    uniform = (
        torch.rand(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32, device="cpu") * 2 - 1
    )
    return (uniform + uniform.sign() / 2).div(_VARIANCE**0.5)


class Noise:
    """A private source of patterns."""

    def __init__(self, seed: int) -> None:
        self.choices = random.Random(seed)
        self._pool = pattern((POOL + WIDTH,), seed)
        self._copies: dict[tuple[torch.device, torch.dtype], Tensor] = {}

    def window(self, offset: int, length: int, like: Tensor) -> Tensor:
        key = (like.device, like.dtype)
        if key not in self._copies:
            self._copies[key] = self._pool.to(*key)
        pool = self._copies[key]
        if offset + length > len(pool):
            pool = pool.repeat((offset + length) // len(pool) + 1)
        return pool[offset : offset + length]


class RandomPart:
    def __init__(self, noise: Noise, step: float) -> None:
        self._noise, self.step = noise, step
        self._across, self._down = noise.choices.randrange(POOL), noise.choices.randrange(POOL)

    def add_to(self, entries: Tensor, multiple: float) -> None:
        rows, rest = divmod(len(entries), WIDTH)
        if rows:
            down, across = (
                self._noise.window(self._down, rows, entries),
                self._noise.window(self._across, WIDTH, entries),
            )
            entries[: rows * WIDTH].view(rows, WIDTH).addr_(down, across, alpha=multiple * self.step)
            entries = entries[rows * WIDTH :]
        entries.add_(self._noise.window(self._across, rest, entries), alpha=multiple * self.step)

    def dot(self, entries: Tensor) -> Tensor:
        # No matrix products here: they may be rounded to TF32.
        rows, rest = divmod(len(entries), WIDTH)
        total = torch.dot(entries[rows * WIDTH :], self._noise.window(self._across, rest, entries))
        if rows:
            across = self._noise.window(self._across, WIDTH, entries)
            blocks = entries[: rows * WIDTH].view(rows, WIDTH).split(ROWS_AT_ONCE)
            sums = torch.cat([(block * across).sum(1) for block in blocks])
            total = total + torch.dot(sums, self._noise.window(self._down, rows, entries))
        return total * self.step


@dataclass(frozen=True)
class AlignedPart:
    """``step`` times a gradient of unit length."""

    gradient: Tensor
    norm: float
    step: float

    def add_to(self, entries: Tensor, multiple: float) -> None:
        entries.add_(real_entries(self.gradient), alpha=multiple * self.step / self.norm)

    def dot(self, entries: Tensor) -> Tensor:
        return (entries * (real_entries(self.gradient) / self.norm)).sum() * self.step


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
    stride: float = 1.0
    known: tuple[Gradients, float] | None = None
    """An inner product that was worked out while the direction was drawn."""

    def times(self, multiple: float) -> "Direction":
        return Direction(self.parts, multiple, self.stride * abs(multiple))

    def moves(self, name: str) -> bool:
        return name in self.parts

    def apply(self, name: str, values: Tensor, gain: float = 1.0) -> None:
        values = torch.view_as_real(values) if values.is_complex() else values
        in_place = values.is_contiguous() and values.element_size() >= torch.float32.itemsize
        entries = real_entries(values)
        self.parts[name].add_to(entries, self.multiple * gain)
        if not in_place:
            values.copy_(entries.view(values.shape))

    def dot(self, gradients: Gradients) -> float:
        """This process's part of the inner product."""
        if self.known is not None and self.known[0] is gradients:
            return self.known[1]
        present = [(part, g) for name, part in self.parts.items() if (g := gradients.get(name)) is not None]
        return sum(to_floats(part.dot(real_entries(gradient)) for part, gradient in present))
