"""Read numbers off a device without emptying its queue."""

import torch
from torch import Tensor


class Later:
    """The copy to the host is queued behind the work that makes the values. Reading waits for no later work."""

    def __init__(self, values: Tensor) -> None:
        self._copied = None
        self._on_host = values.to("cpu", non_blocking=True)
        if not values.is_cpu:
            self._copied = torch.Event(values.device)
            self._copied.record(torch.accelerator.current_stream(values.device))

    @property
    def is_ready(self) -> bool:
        return self._copied is None or self._copied.query()

    def read(self) -> Tensor:
        if self._copied is not None and not self.is_ready:
            self._copied.synchronize()
        return self._on_host
