"""Run a LightningModule's ``training_step`` again, with its logging and its optimizers disconnected."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor

from gradguard.errors import Abort
from gradguard.guard.selection import parameters_of
from gradguard.hosts.lightning import _lightning
from gradguard.hosts.patches import Patches
from gradguard.replay.context import current

_MODULES = _lightning.classes("LightningModule")


class _Reached(Abort):
    def __init__(self, loss: Tensor) -> None:
        self.loss = loss


def training_loss(trainer: Any, module: Any, arguments: tuple[Any, ...], ordinal: int) -> Tensor:
    """The loss of the step or, under manual optimization, the one given to its ``ordinal``-th backward."""
    with disconnected(trainer) as patches:
        if not module.automatic_optimization:
            turns = iter(range(ordinal, -1, -1))

            def manual_backward(original: Any, loss: Tensor, *args: Any, **kwargs: Any) -> None:
                if next(turns) == 0:
                    raise _Reached(loss)

            patches.wrap(module, "manual_backward", manual_backward)
        try:
            result = module.training_step(*arguments)
        except _Reached as reached:
            return reached.loss
    loss = loss_in(result)
    if not module.automatic_optimization or not isinstance(loss, Tensor):
        raise Abort("the step does not reach the same backward when it runs again.", ways_out=True)
    return loss


def loss_in(result: Any) -> Any:
    return result.get("loss") if not isinstance(result, Tensor) and isinstance(result, Mapping) else result


@contextmanager
def disconnected(trainer: Any) -> Iterator[Patches]:
    """What else the step does to the trainer is rewound with the rest of its state."""
    patches, loggers = Patches(), trainer.loggers
    try:
        for part in current().locator.modules.values():
            if isinstance(part, _MODULES):
                for name in ("log", "log_dict", "print", "clip_gradients"):
                    patches.silence(part, name)
        patches.silence(trainer, "save_checkpoint")
        for counter, optimizers in ((None, trainer.optimizers), (trainer, _lightning.optimizer_wrappers(trainer))):
            for optimizer in optimizers:
                patches.wrap(optimizer, "step", partial(_pretend_to_step, counter, optimizer))
                patches.silence(optimizer, "zero_grad")
        for config in trainer.lr_scheduler_configs:
            patches.silence(config.scheduler, "step")
        trainer.loggers = [_lightning.classes("loggers.logger.DummyLogger")[0]() for _ in loggers]
        yield patches
    finally:
        trainer.loggers = loggers
        patches.remove()


def _pretend_to_step(counter: Any, optimizer: Any, original: Any, closure: Any = None, **kwargs: Any) -> Any:
    result = closure() if closure else None
    current().standins.advance(parameters_of([optimizer]))
    if counter is not None:
        _lightning.count_manual_step(counter)
    return result
