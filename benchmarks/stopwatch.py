"""Time batches from outside the guard, without emptying the device's queue."""

import time
from itertools import pairwise
from typing import Any

import pytorch_lightning as pl
import torch


class Stopwatch(pl.Callback):
    """The time from the start of each batch to the start of the next, which includes every hook of the guard.

    On a CPU that is processor time. On a GPU the marks are events: a wait at each batch would hide the guard's own.
    """

    def __init__(self) -> None:
        self._marks: list[Any] = []

    def on_train_batch_start(self, trainer: pl.Trainer, *args: Any) -> None:
        if trainer.strategy.root_device.type == "cuda":
            self._marks.append(event := torch.Event("cuda", enable_timing=True))
            event.record(torch.accelerator.current_stream())
        else:
            self._marks.append(time.process_time())

    on_train_epoch_end = on_train_batch_start

    @property
    def seconds(self) -> list[float]:
        if isinstance(self._marks[-1], float):
            return [later - earlier for earlier, later in pairwise(self._marks)]
        self._marks[-1].synchronize()
        return [earlier.elapsed_time(later) / 1e3 for earlier, later in pairwise(self._marks)]
