"""Sketch gradients and sample weights on their device, and read the result when it has arrived."""

from collections.abc import Mapping
from functools import cache, lru_cache
from math import gcd

import numpy as np
import torch
from torch import Tensor

from gradguard import _torch
from gradguard.guard.later import Later
from gradguard.observation import Entries, Sketch
from gradguard.tensors import EPSILON, is_plain

WIDTH = 251
"""Entries in a sample, and projections in a sketch. It is prime, so that it cuts across any real layout."""
_MODULUS = 46_337
"""The largest prime whose square fits in 32 bits."""


class Look:
    def __init__(
        self,
        device: torch.device,
        gradients: Mapping[str, Tensor | None],
        weights: Mapping[str, Tensor] | None = None,
        scale: Tensor | None = None,
    ) -> None:
        self._layout: list[tuple[str, int, int, float | None]] = []
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            parts = [torch.ones(1, dtype=torch.float32, device=device) if scale is None else scale.reshape(1)]
            for name, weight in (weights or {}).items():
                parts.append(_sample(_flat(weight)))
                self._layout.append((name, parts[-1].numel(), 0, None))
            parts += self._sketch({name: _flat(g) for name, g in gradients.items() if g is not None and can_read(g)})
            self._values = Later(torch.cat([part if part.device == device else part.to(device) for part in parts]))

    def _sketch(self, gradients: dict[str, Tensor]) -> list[Tensor]:
        parts, signs = [], cache(_signs)
        for name, flat in gradients.items():
            size, dtype = flat.numel(), flat.dtype
            rows, rest = divmod(size, WIDTH) if size > WIDTH else (0, 0)
            parts.append(_sample(flat))
            if rows:
                table, tail = flat.split_with_sizes((size - rest, rest))
                norm = torch.linalg.vector_norm(flat, dtype=torch.promote_types(dtype, torch.float32), keepdim=True)
                parts += signs(rows, flat.device, dtype) @ table.view(rows, WIDTH), tail, norm
            self._layout.append((name, min(size, WIDTH), rows and WIDTH + rest, torch.finfo(dtype).tiny))
        return parts

    @property
    def is_ready(self) -> bool:
        return self._values.is_ready

    def read(self) -> tuple[dict[str, Sketch], dict[str, Entries], float]:
        values, gradients, weights, end = self._values.read().double().numpy(), {}, {}, 1
        for name, sampled, projected, tiny in self._layout:
            entries, end = values[end : end + sampled], end + sampled
            if tiny is None:
                weights[name] = entries
                continue
            projections, end = values[end : end + projected], end + projected + bool(projected)
            norm = values[end - 1] if projected else np.sqrt(entries @ entries)
            gradients[name] = Sketch(entries, projections, float(norm), tiny)
        return gradients, weights, float(values[0])


def can_read(tensor: Tensor) -> bool:
    """An offloaded tensor may have a shape and no memory."""
    local = _torch.local_part(tensor)
    return is_plain(local) and local.dtype in EPSILON and local.numel() > 0 and local.untyped_storage().nbytes() > 0


def _flat(tensor: Tensor) -> Tensor:
    local = _torch.local_part(tensor)
    return (torch.view_as_real(local.resolve_conj()) if local.is_complex() else local).flatten()


def _sample(flat: Tensor) -> Tensor:
    return flat if (size := flat.numel()) <= WIDTH else flat[_places(size)]


@lru_cache(maxsize=1024)
def _places(size: int) -> slice:
    """A stride that shares no factor with the size meets every column."""
    stride = next(stride for stride in range(size // WIDTH, 0, -1) if gcd(stride, size) == 1)
    first = (size - (WIDTH - 1) * stride) // 2
    return slice(first, first + (WIDTH - 1) * stride + 1, stride)


def _signs(count: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """The parity of squares modulo a prime, which needs no generator and no copy to the device."""
    places = torch.arange(count, dtype=torch.int32, device=device) * 7919 % _MODULUS
    return (places * places % _MODULUS % 2 * 2 - 1).to(dtype)
