"""Which device a step runs on, and what the guard has to know of it."""

import time
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from gradguard.tensors import tensors_in


class Marker:
    """The end of what has been queued on a device so far. Setting one makes nobody wait."""

    def __init__(self, device: torch.device | None, *, is_timed: bool = False) -> None:
        self.event = None if device is None else torch.Event(device, enable_timing=is_timed)
        if self.event is not None:
            self.event.record(torch.accelerator.current_stream(device))

    @property
    def has_passed(self) -> bool:
        return self.event is None or self.event.query()

    def wait(self) -> None:
        if self.event is not None and not self.has_passed:
            self.event.synchronize()


class Moment(Marker):
    def __init__(self, device: torch.device) -> None:
        self.on_host = time.perf_counter()
        # On Apple's GPUs, reading an event's time empties the queue.
        super().__init__(device if device.type in ("cuda", "xpu") else None, is_timed=True)

    def since(self, earlier: "Moment") -> float:
        """In seconds. Both must have passed. On different streams they may have done so out of order."""
        if self.event is None or earlier.event is None:
            return self.on_host - earlier.on_host
        return max(earlier.event.elapsed_time(self.event) / 1e3, 0.0)


def is_capturing() -> bool:
    """Into a CUDA graph. Any wait, query of an event or read of a value is then an error that ends the run."""
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def device_of_step(model: nn.Module, arguments: Any = ()) -> torch.device:
    """Weights may be offloaded to the host, some or all. The batch, or else autocast, then shows where the work is."""
    has_accelerator = torch.accelerator.current_accelerator() is not None
    for device in map(_computes_on, chain(model.parameters(), tensors_in(arguments))):
        if device.type not in ("cpu", "meta"):
            return device
        if not has_accelerator:
            break
    if torch.cuda.is_initialized() and torch.is_autocast_enabled("cuda") and not torch.is_autocast_enabled("cpu"):
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def _computes_on(tensor: Tensor) -> torch.device:
    if tensor.is_cpu and getattr(getattr(tensor, "device_mesh", None), "device_type", None) == "cuda":
        return torch.device("cuda", torch.cuda.current_device())
    return tensor.device
