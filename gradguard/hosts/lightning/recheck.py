"""Stage a failed batch once more in a ``Trainer`` of its own."""

from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch

from gradguard.guard.patches import Patches
from gradguard.hosts.lightning import _lightning
from gradguard.hosts.lightning.callback import GradGuard
from gradguard.outputs.evidence import Evidence
from gradguard.tensors import named_tensors, overwrite


class Restaged:
    def __init__(self, module: Any, evidence: Evidence) -> None:
        if (package := _lightning.package_of(module)) is None:
            raise TypeError(f"recheck needs the LightningModule that was training, but got a {type(module).__name__}")
        self._module, self._evidence, self._package = module, evidence, package

    def guard(self, options: dict[str, Any]) -> GradGuard:
        return GradGuard(**options)

    def run(self, guard: GradGuard) -> None:
        _trainer(self._package, self._evidence, guard).fit(self._module, _OneBatch())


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
