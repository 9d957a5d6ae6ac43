"""cuDNN's RNNs draw their dropout masks from one buffer for each device, to which Python has no handle.

It shows as an argument of the kernel, so a tiny call is begun and given up. Whenever the device's generator has been
set, the next such call first seeds a new buffer from it.
"""

import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from gradguard import _torch

KERNELS = ("_cudnn_rnn", "miopen_rnn")
_devices: set[torch.device] = set()
"""Where such a layer has been met. Elsewhere, asking would load cuDNN for nothing."""


def note_recurrent_dropout(modules: Iterable[nn.Module]) -> None:
    layers = [module for module in modules if isinstance(module, nn.RNNBase) and module.dropout]
    _devices.update(weight.device for layer in layers for weight in layer.parameters() if weight.is_cuda)


def has_recurrent_dropout(device: torch.device) -> bool:
    return device in _devices and torch.backends.cudnn.enabled


class RecurrentDropout:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        with _torch.unobserved():
            buffer = _buffer(device, may_seed=False)
            self.values = None if buffer is None else buffer.clone()
            """None if the buffer is about to be seeded anew."""
        if buffer is None:  # asking has used up the request for a new seed
            torch.cuda.set_rng_state(torch.cuda.get_rng_state(device), device)

    def restore(self) -> None:
        """This may move the generator, so set that afterwards."""
        with _torch.unobserved():
            if self.values is not None and (buffer := _buffer(self._device, may_seed=True)) is not None:
                buffer.data.copy_(self.values)


class _SeenEnough(Exception):
    pass


class _Spy(_torch.DispatchMode):
    def __init__(self, *, may_seed: bool) -> None:
        super().__init__()
        self._may_seed = may_seed
        self.buffer: Tensor | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        if name in KERNELS:
            self.buffer = args[-1]
        is_seed = name == "random_"
        if name in KERNELS or name == "native_dropout" or (is_seed and not self._may_seed):
            raise _SeenEnough
        return func(*args, **(kwargs or {}))


def _buffer(device: torch.device, *, may_seed: bool) -> Tensor | None:
    spy, one = _Spy(may_seed=may_seed), torch.zeros(1, 1, dtype=torch.float32, device=device)
    try:
        with warnings.catch_warnings(), torch.no_grad(), torch.autocast("cuda", enabled=False), spy:
            warnings.simplefilter("ignore")
            torch.rnn_tanh(one[None], one.repeat(2, 1, 1), [one] * 4, False, 2, 0.5, True, False, False)
    except _SeenEnough:
        pass
    return spy.buffer
