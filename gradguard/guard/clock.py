"""Tell the guard's time from training's."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from gradguard.guard.schedule import Schedule


class Clock:
    def __init__(self, schedule: Schedule, device: torch.device) -> None:
        self._schedule, self._device = schedule, device
        self._has_queue = device.type == getattr(torch.accelerator.current_accelerator(), "type", None)
        self._began = self._watching = 0.0
        self.checking = 0.0
        """Seconds spent on checks in this batch."""

    def begin_batch(self) -> None:
        self._began, self.checking, self._watching = time.perf_counter(), 0.0, 0.0

    def end_batch(self) -> None:
        self._schedule.trained(self.running)

    @property
    def running(self) -> float:
        """Seconds of training in this batch so far."""
        return max(time.perf_counter() - self._began - self.checking - self._watching, 1e-9)

    @property
    def overhead(self) -> float:
        """So far, counting the batch that is under way."""
        schedule = self._schedule
        return (schedule.check_seconds + schedule.watch_seconds) / (schedule.training_seconds + self.running)

    @contextmanager
    def charging(self, *, watch: bool = False, synchronised: bool = True) -> Iterator[None]:
        """Work that is queued on the device finishes first, so that it counts as training. Not between checks."""
        synchronised = synchronised and not watch and self._has_queue
        if synchronised:
            torch.accelerator.synchronize(self._device)
        began, counted = time.perf_counter(), self.checking + self._watching
        try:
            yield
        finally:
            if synchronised:
                torch.accelerator.synchronize(self._device)
            seconds = time.perf_counter() - began - (self.checking + self._watching - counted)  # blocks may nest
            if watch:
                self._watching += seconds
                self._schedule.watch_seconds += seconds
            else:
                self.checking += seconds
                self._schedule.check_seconds += seconds
