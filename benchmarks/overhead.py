"""What a default run pays, timed from outside the guard.

Two whole runs differ by more than 1% on any shared machine. So each part is measured against its own neighbours.
"""

import tempfile
from statistics import median
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.loggers import TensorBoardLogger

from benchmarks.measure import Stopwatch, header, now, row
from benchmarks.models import MODELS, Lit, Model, fit
from gradguard import GradGuard

STEPS, PAIRS = 2000, 200


class _EveryOtherBatch(Stopwatch):
    """Takes the guard out of the trainer for the odd batches."""

    def __init__(self, guard: GradGuard) -> None:
        super().__init__()
        self._guard = guard

    def on_train_batch_start(self, trainer: pl.Trainer, *args: Any) -> None:
        super().on_train_batch_start()
        self._guarded = len(trainer.callbacks) > 1

    def on_train_batch_end(self, trainer: pl.Trainer, *args: Any) -> None:
        trainer.callbacks = [self] if self._guarded else [self, self._guard]


class _Mark(pl.Callback):
    def on_train_end(self, *args: Any) -> None:
        self.time = now()


def _between_checks(model: Model) -> float:
    """The share of a step that the NaN watch and the hooks add."""
    watch = _EveryOtherBatch(guard := GradGuard(every_n_steps=10 * STEPS))
    fit(Lit(model.build()), [model.batch() for _ in range(2 * PAIRS + 2)], [watch, guard])
    seconds = watch.seconds[2:]
    return median(guarded / plain - 1 for guarded, plain in zip(seconds[::2], seconds[1::2], strict=True))


def _bare_read(model: torch.nn.Module, batch: tuple[torch.Tensor, ...]) -> float:
    model.zero_grad()
    model(*batch).backward()
    gradients, began = [parameter.grad for parameter in model.parameters()], now()
    torch.nn.utils.get_total_norm(gradients).item()
    return now() - began


def default_overhead() -> None:
    header("Model", "Step, ms", "Checks", "Checks and pictures", "NaN watch and hooks", "Together", "A bare read")
    for name in ("Transformer", "Llama"):
        torch.manual_seed(0)
        model, guard, watch, before, after = MODELS[name], GradGuard(), Stopwatch(), _Mark(), _Mark()
        with tempfile.TemporaryDirectory() as folder:
            data = [model.batch() for _ in range(STEPS)]
            fit(module := Lit(model.build()), data, [watch, before, guard, after], logger=TensorBoardLogger(folder))
        seconds, checked = watch.seconds, [report.step for report in guard.reports]
        extra = sum(seconds[step] - median(seconds[step + 1 : step + 20] or seconds) for step in checked)
        training = sum(seconds) - extra
        checks, always = (extra + after.time - before.time) / training, _between_checks(model)
        read = median(_bare_read(module.model, model.batch()) for _ in range(20)) * STEPS / training
        shares = (f"{share:.2%}" for share in (checks, always, checks + always, read))
        row(name, f"{1e3 * training / STEPS:.0f}", len(checked), *shares)
