"""Lightning under both of its names, and every private Lightning name that gradguard depends on.

``tests/test_private_names.py`` fails when one moves.
"""

import importlib
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

import pytorch_lightning


def _packages() -> list[ModuleType]:
    try:
        return [pytorch_lightning, importlib.import_module("lightning.pytorch")]
    except ImportError:
        return [pytorch_lightning]


PACKAGES = _packages()
SIGNALS = "trainer.connectors.signal_connector._SignalConnector"

if TYPE_CHECKING:
    Callback = pytorch_lightning.Callback
else:

    class Callback(*(package.Callback for package in PACKAGES)):
        """Each package's Trainer and CLI accept only subclasses of its own ``Callback``."""


def classes(path: str) -> tuple[type, ...]:
    """The class at, say, ``"loggers.logger.DummyLogger"``, in each package."""
    module, _, name = path.rpartition(".")
    return tuple(
        getattr(importlib.import_module(f"{package.__name__}.{module}".rstrip(".")), name) for package in PACKAGES
    )


def package_of(module: Any) -> ModuleType | None:
    return next((package for package in PACKAGES if isinstance(module, package.LightningModule)), None)


def tensorboard_writers(trainer: Any) -> list[Any]:
    loggers: list[Any] = [
        logger for logger in trainer.loggers if isinstance(logger, classes("loggers.TensorBoardLogger"))
    ]
    return [logger.experiment for logger in loggers]


def batch_number(trainer: Any) -> int:
    """Training batches before this one, across epochs and resumes."""
    return int(trainer.fit_loop.epoch_loop.total_batch_idx)


def logger_step(trainer: Any) -> int:
    """The axis of the user's own curves."""
    return int(trainer.fit_loop.epoch_loop._batches_that_stepped)


def set_progress(trainer: Any, epoch: int, global_step: int) -> None:
    trainer.fit_loop.epoch_progress.current.completed = epoch
    loop = optimization_loop(trainer)
    automatic = trainer.lightning_module.automatic_optimization
    (loop.optim_progress.optimizer.step if automatic else loop.optim_step_progress).total.completed = global_step


def count_manual_step(trainer: Any) -> None:
    trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress.increment_completed()


def optimization_loop(trainer: Any) -> Any:
    """Its ``run`` is one batch's forward, backward and update."""
    loop = trainer.fit_loop.epoch_loop
    return loop.automatic_optimization if trainer.lightning_module.automatic_optimization else loop.manual_optimization


def optimizer_wrappers(trainer: Any) -> list[Any]:
    return list(trainer.strategy._lightning_optimizers)


def takes_iterator(module: Any) -> bool:
    return "dataloader_iter" in inspect.signature(module.training_step).parameters


def untoggle(module: Any) -> None:
    for parameter, requires_grad in module._param_requires_grad_state.items():
        parameter.requires_grad = requires_grad
    module._param_requires_grad_state = {}


def stop_now(trainer: Any) -> Callable[[], None]:
    """``should_stop`` yields to ``min_epochs`` and ``min_steps``, so lift them. Returns what puts them back."""
    fit_loop = trainer.fit_loop
    minimums = fit_loop.min_epochs, fit_loop.epoch_loop.min_steps
    fit_loop.min_epochs, fit_loop.epoch_loop.min_steps, trainer.should_stop = 0, None, True

    def restore() -> None:
        fit_loop.min_epochs, fit_loop.epoch_loop.min_steps = minimums

    return restore
