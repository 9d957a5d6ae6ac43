"""Read numbers off a device without emptying its queue."""

from torch import Tensor

from gradguard.guard.device import Marker


class Later:
    """The copy to the host is queued behind the work that makes the values. Reading waits for no later work."""

    def __init__(self, values: Tensor) -> None:
        self._on_host = values.to("cpu", non_blocking=True)
        self._copied = Marker(None if values.is_cpu else values.device)

    @property
    def is_ready(self) -> bool:
        return self._copied.has_passed

    def read(self) -> Tensor:
        self._copied.wait()
        return self._on_host
