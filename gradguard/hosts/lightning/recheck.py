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
from torch.nn.parameter import is_lazy

from gradguard.decide.reporting import inconclusive
from gradguard.hosts.lightning import _lightning
from gradguard.hosts.lightning.callback import GradGuard
from gradguard.hosts.patches import Patches
from gradguard.outputs.evidence import Evidence, read_evidence
from gradguard.report import GRAVITY, Report
from gradguard.step.generators import GlobalGenerators
from gradguard.tensors import named_tensors, overwrite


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
    guard, generators = _Rechecking(**{**options, **fixed}), GlobalGenerators(evidence.generators.devices)
    # Freezing a parameter is one of the fixes.
    trained = [name for name in evidence.report["broken"] if name not in tensors or tensors[name].requires_grad]
    guard.focus_on(trained, evidence.setup["backward"])
    own = {name: tensor.detach().clone() for name, tensor in tensors.items() if not is_lazy(tensor)}
    try:
        with _quietly():
            _trainer(package, evidence, guard).fit(module, _OneBatch())
    finally:
        generators.restore()
        for name, tensor in named_tensors(module).items():
            if name in own:
                tensor.data, tensor.grad = own[name], None
    nothing = inconclusive("the step did not reach the backward pass that failed, or that pass could not be checked.")
    report = max(guard.reports, key=lambda report: GRAVITY[report.verdict], default=nothing)
    return replace(report, step=evidence.report.get("step"), _workings=replace(report._workings, consequence=""))


class _Rechecking(GradGuard):
    def focus_on(self, tensors: list[str], backward: int) -> None:
        self._options = replace(self._options, must_check=tuple(tensors), only_backward=backward)


def _trainer(package: ModuleType, evidence: Evidence, guard: GradGuard) -> Any:
    device = evidence.setup["device"]
    return package.Trainer(
        accelerator=device if torch.get_device_module(device).is_available() else "cpu",
        devices=1,
        precision=evidence.setup["precision"],
        callbacks=[guard, _Stage(evidence)],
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


def _matching_tensors(module: Any, evidence: Evidence) -> dict[str, Tensor]:
    tensors = named_tensors(module)
    for name, saved in evidence.weights.items():
        if name not in tensors or tensors[name].shape != saved.shape:
            found = f"shape {tuple(tensors[name].shape)}" if name in tensors else "no such tensor"
            raise ValueError(f"the evidence has {name} with shape {tuple(saved.shape)}, and this module has {found}")
    return tensors


class _OneBatch:
    def __iter__(self) -> Iterator[int]:
        yield 0


class _Stage(_lightning.Callback):
    """Hands the step its saved arguments, which have already been through the hooks that prepare a batch."""

    def __init__(self, evidence: Evidence) -> None:
        self._evidence, self._patches = evidence, Patches()

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        for hook in ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"):
            self._patches.wrap(pl_module, hook, lambda original, batch, *args, **kwargs: batch)
        for hook in ("on_train_batch_start", "on_train_batch_end", "on_train_epoch_end", "on_train_end"):
            self._patches.silence(pl_module, hook)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        setup = self._evidence.setup  # early folders lack the counters
        _lightning.set_progress(trainer, setup.get("epoch", 0), setup.get("global_step", 0))

        def training_step(original: Callable[..., Any], *placeholder: Any) -> Any:
            tensors = named_tensors(pl_module)
            for name, saved in self._evidence.weights.items():
                overwrite(tensors[name], saved)
            batch, *rest = self._evidence.arguments
            moved = type(pl_module).transfer_batch_to_device(pl_module, batch, pl_module.device, 0)
            self._evidence.generators.restore()
            return original(moved, *rest)

        self._patches.wrap(trainer.strategy, "training_step", training_step)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._patches.remove()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._patches.remove()
