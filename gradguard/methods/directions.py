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

    @property
    def step(self) -> float: ...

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
            down, across = self._down_rows(rows, entries), self._noise.window(self._across, WIDTH, entries)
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
            total = total + torch.dot(sums, self._down_rows(rows, entries))
        return total * self.step

    def _down_rows(self, rows: int, like: Tensor) -> Tensor:
        return self._noise.window(self._down, rows, like)


class Fold:
    """Adds up a long tensor's rows with random signs. That keeps norms and inner products to about 2%, in one row.

    Along the patterns that share these signs, a folded gradient gives the very slope that the whole one would.
    """

    def __init__(self, seed: int) -> None:
        self._noise = Noise(seed)

    def __call__(self, gradient: Tensor) -> Tensor:
        dense = gradient.to_dense()
        entries = real_entries(dense) if dense.is_complex() else dense.reshape(-1)
        rows = len(entries) // WIDTH
        rest = real_entries(entries[rows * WIDTH :])
        if not rows:
            return rest.clone()
        total, signs = torch.nn.functional.pad(rest, (0, WIDTH - len(rest))), self.signs(rows, rest)[:, None]
        for block, some in zip(*(t.split(ROWS_AT_ONCE) for t in (entries[: rows * WIDTH].view(rows, WIDTH), signs))):  # noqa: B905
            total += (block * some).sum(0)
        return total

    def each(self, gradients: Gradients) -> Gradients:
        return {name: None if gradient is None else self(gradient) for name, gradient in gradients.items()}

    def signs(self, rows: int, like: Tensor) -> Tensor:
        return self._noise.window(0, rows, like).sign()

    def part(self, noise: Noise, step: float) -> RandomPart:
        return _FoldedPart(self, noise, step)


class _FoldedPart(RandomPart):
    """It moves whole tensors, and is multiplied with folded ones."""

    def __init__(self, fold: Fold, noise: Noise, step: float) -> None:
        super().__init__(noise, step)
        self._fold = fold

    def dot(self, entries: Tensor) -> Tensor:
        return torch.dot(entries, self._noise.window(self._across, len(entries), entries)) * self.step

    def _down_rows(self, rows: int, like: Tensor) -> Tensor:
        return self._fold.signs(rows, like)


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
    change: float = 0.0
    """What each tensor is meant to do to the loss."""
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
