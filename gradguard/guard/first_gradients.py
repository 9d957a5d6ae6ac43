"""Notice the tensors that begin to get a gradient, such as those behind a zero-initialised layer."""

from collections.abc import Mapping

import torch
from torch import Tensor

from gradguard import _torch
from gradguard.guard.later import Later
from gradguard.tensors import real_entries


class FirstGradients:
    """One look, whose answer is read when the device has long since given it."""

    def __init__(self, dormant: Mapping[str, Tensor], device: torch.device, *, distributed: bool) -> None:
        self._names, zero = list(dormant), torch.zeros((), dtype=torch.float32, device=device)
        values = {n: real_entries(_torch.local_values(t.grad)) for n, t in dormant.items() if t.grad is not None}
        norms = dict(zip(values, _torch.each_norm(list(values.values())) if values else (), strict=True))
        sizes = torch.stack([norms.get(name, zero).to(zero) for name in dormant])
        if distributed:
            torch.distributed.all_reduce(sizes)
        self._sizes = Later(sizes)

    def names(self) -> list[str]:
        return [name for name, size in zip(self._names, self._sizes.read().tolist(), strict=True) if size > 0]
