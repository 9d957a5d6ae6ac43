"""Repeat a failed check from its evidence folder, to confirm a fix."""

import logging
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from gradguard.callbacks import _lightning
from gradguard.callbacks.guard import GradGuard
from gradguard.callbacks.shadows import Shadows
from gradguard.outputs.evidence import Evidence, read_evidence
from gradguard.report import GRAVITY, Report
from gradguard.step.generators import GlobalGenerators
from gradguard.tensors import overwrite


def recheck(folder: str | os.PathLike[str], module: Any, **options: Any) -> Report:
    """Check ``module``'s code on the batch, weights and random state that an evidence folder holds.

    ``options`` are ``GradGuard``'s, such as ``allow``. The module gets its own weights back afterwards.
    """
    evidence, package = read_evidence(folder), _lightning.package_of(module)
    if package is None:
        raise TypeError(f"recheck needs the LightningModule that was training, but got a {type(module).__name__}")
    if evidence.setup["sharded"]:
        raise ValueError(f"{folder} holds one rank's shards. Load a checkpoint and its batch with check_model instead.")
    tensors = _matching_tensors(module, evidence)
    fixed = {"every_n_steps": 1, "on_failure": "warn", "evidence": False, "alerts": ()}
    guard, generators = GradGuard(**{**options, **fixed}), GlobalGenerators(evidence.generators.devices)
    own = {name: tensor.detach().clone() for name, tensor in tensors.items()}
    try:
        with _quietly():
            _trainer(package, evidence, guard).fit(module, _OneBatch())
    finally:
        generators.restore()
        for name, tensor in _named_tensors(module).items():
            if name in own:
                tensor.data, tensor.grad = own[name], None
    nothing = Report("inconclusive", reason="the step made no backward pass that could be checked.")
    report = max(guard.reports, key=lambda report: GRAVITY[report.verdict], default=nothing)
    return replace(report, step=evidence.report.get("step"), _workings=replace(report._workings, consequence=""))


def _trainer(package: ModuleType, evidence: Evidence, guard: GradGuard) -> Any:
    device = evidence.setup["device"]
    return package.Trainer(
        accelerator=device if torch.get_device_module(device).is_available() else "cpu",
        devices=1,
        precision=evidence.setup["precision"],
        callbacks=[guard, _Restage(evidence)],
        max_epochs=1,
        limit_val_batches=0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )


@contextmanager
def _quietly() -> Iterator[None]:
    """The report says it all, and remarks on this one-batch fit would only mislead."""
    disabled = logging.root.manager.disable
    logging.disable(max(disabled, logging.INFO))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(disabled)


def _named_tensors(module: Any) -> dict[str, Tensor]:
    return dict([*module.named_parameters(), *module.named_buffers()])


def _matching_tensors(module: Any, evidence: Evidence) -> dict[str, Tensor]:
    tensors = _named_tensors(module)
    for name, saved in evidence.weights.items():
        if name not in tensors or tensors[name].shape != saved.shape:
            found = f"shape {tuple(tensors[name].shape)}" if name in tensors else "no such tensor"
            raise ValueError(f"the evidence has {name} with shape {tuple(saved.shape)}, and this module has {found}")
    return tensors


class _OneBatch:
    def __iter__(self) -> Iterator[int]:
        yield 0


class _Restage(_lightning.Callback):
    """Hands the step its saved arguments, which have already been through the hooks that prepare a batch."""

    def __init__(self, evidence: Evidence) -> None:
        self._evidence, self._shadows = evidence, Shadows()

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        for hook in ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"):
            self._shadows.wrap(pl_module, hook, lambda original, batch, *args, **kwargs: batch)
        for hook in ("on_train_batch_start", "on_train_batch_end", "on_train_epoch_end", "on_train_end"):
            self._shadows.silence(pl_module, hook)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        setup = self._evidence.setup  # early folders lack the counters
        _lightning.set_progress(trainer, setup.get("epoch", 0), setup.get("global_step", 0))

        def training_step(original: Callable[..., Any], *placeholder: Any) -> Any:
            tensors = _named_tensors(pl_module)
            for name, saved in self._evidence.weights.items():
                overwrite(tensors[name], saved)
            batch, *rest = self._evidence.arguments
            moved = type(pl_module).transfer_batch_to_device(pl_module, batch, pl_module.device, 0)
            self._evidence.generators.restore()
            return original(moved, *rest)

        self._shadows.wrap(trainer.strategy, "training_step", training_step)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._shadows.remove()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._shadows.remove()
