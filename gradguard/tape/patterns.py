"""Random patterns of any size, from a small pool that no generator of the run has any part in."""

import random

import torch
from torch import Tensor

from gradguard.step.capture import Gradients
from gradguard.tensors import real_entries

WIDTH = 4099
"""A long tensor's pattern is the outer product of two random vectors, in rows of this many entries. It is prime,
so that the rows cut across any real layout and a structured error cannot hide in the low rank."""
POOL, ROWS_AT_ONCE = 1 << 15, 256
_VARIANCE = 13 / 12
"""Of an entry whose size is uniform between a half and three halves."""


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
        if offset + length > POOL + WIDTH:
            pool = pool.repeat((offset + length) // len(pool) + 1)
        return pool[offset : offset + length]


class Projection:
    """Adds up a long tensor's rows with random signs. That keeps norms and inner products to about 2%, in one row."""

    def __init__(self, seed: int) -> None:
        self._noise = Noise(seed)

    def __call__(self, gradient: Tensor) -> Tensor:
        dense = gradient.to_dense()
        entries = real_entries(dense) if dense.is_complex() else dense.reshape(-1)
        rows = len(entries) // WIDTH
        rest = real_entries(entries[rows * WIDTH :])
        if not rows:
            return rest.clone()
        total, signs = torch.nn.functional.pad(rest, (0, WIDTH - len(rest))), self._signs(rows, rest)[:, None]
        for block, some in zip(*(t.split(ROWS_AT_ONCE) for t in (entries[: rows * WIDTH].view(rows, WIDTH), signs))):  # noqa: B905
            total += (block * some).sum(0)
        return total

    def spread(self, row: Tensor, entries: int) -> Tensor:
        """The transpose: its product with a gradient is that of ``row`` with the gradient's projection."""
        rows, rest = divmod(entries, WIDTH)
        return torch.cat([(self._signs(rows, row)[:, None] * row).flatten(), row[:rest]])

    def each(self, gradients: Gradients) -> Gradients:
        return {name: None if gradient is None else self(gradient) for name, gradient in gradients.items()}

    def _signs(self, rows: int, like: Tensor) -> Tensor:
        return self._noise.window(0, rows, like).sign()
