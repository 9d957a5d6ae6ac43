"""Run a LightningModule's ``training_step`` again, with its logging and its optimizers disconnected."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor

from gradguard.callbacks import _lightning
from gradguard.callbacks.selection import parameters_of
from gradguard.callbacks.shadows import Shadows
from gradguard.errors import WAYS_OUT, Abort
from gradguard.replay.context import current
from gradguard.step.step import Start

_MODULES = _lightning.classes("LightningModule")
_LIGHTNINGS_OWN = (
    *_lightning.classes("loggers.Logger"),
    *_lightning.classes("profilers.Profiler"),
)


class _Reached(Abort):
    def __init__(self, loss: Tensor) -> None:
        self.loss = loss


def start_of(trainer: Any, module: Any, arguments: Any, always_copy: Any = (), whole: Any = None) -> Start:
    others = {"trainer.datamodule": trainer.datamodule}
    return Start(
        module,
        arguments,
        others=others,
        skip=lambda value: isinstance(value, _LIGHTNINGS_OWN),
        always_copy=always_copy,
        host=trainer,
        whole=whole,
    )


def training_loss(trainer: Any, module: Any, arguments: tuple[Any, ...], ordinal: int, see: Any) -> Tensor:
    """The loss of the step or, under manual optimization, the one given to its ``ordinal``-th backward."""
    trainer, module, arguments = see(trainer), see(module), see(arguments)
    with disconnected(trainer, module) as shadows:
        if not module.automatic_optimization:
            turns = iter(range(ordinal, -1, -1))

            def manual_backward(original: Any, loss: Tensor, *args: Any, **kwargs: Any) -> None:
                if next(turns) == 0:
                    raise _Reached(loss)

            shadows.wrap(module, "manual_backward", manual_backward)
        try:
            result = module.training_step(*arguments)
        except _Reached as reached:
            return reached.loss
    loss = loss_in(result)
    if not module.automatic_optimization or not isinstance(loss, Tensor):
        raise Abort(f"the step does not reach the same backward when it runs again. {WAYS_OUT}")
    return loss


def loss_in(result: Any) -> Any:
    return result.get("loss") if not isinstance(result, Tensor) and isinstance(result, Mapping) else result


def supplied_loss(trainer: Any, module: Any, batch: Any, loss_fn: Callable[[Any, Any], Tensor], see: Any) -> Tensor:
    trainer, module, batch = see(trainer), see(module), see(batch)
    with disconnected(trainer, module):
        loss = loss_fn(module, batch)
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise Abort(
            f"loss_fn must return a tensor with one element, but returned {getattr(loss, 'shape', type(loss))}."
        )
    return loss


@contextmanager
def disconnected(trainer: Any, module: Any) -> Iterator[Shadows]:
    shadows, loggers, should_stop = Shadows(), trainer.loggers, trainer.should_stop
    try:
        for part in current().locator.modules.values():
            if isinstance(part, _MODULES):
                for name in ("log", "log_dict", "print", "clip_gradients"):
                    shadows.silence(part, name)
        shadows.silence(trainer, "save_checkpoint")
        for optimizer in [*trainer.optimizers, *_lightning.optimizer_wrappers(trainer)]:
            shadows.wrap(optimizer, "step", partial(_pretend_to_step, optimizer))
            shadows.silence(optimizer, "zero_grad")
        for config in trainer.lr_scheduler_configs:
            shadows.silence(config.scheduler, "step")
        groups = [(group, dict(group)) for optimizer in trainer.optimizers for group in optimizer.param_groups]
        trainer.loggers = [_lightning.classes("loggers.logger.DummyLogger")[0]() for _ in loggers]
        try:
            yield shadows
        finally:
            for group, settings in groups:  # a step may set its own learning rate
                group.update(settings)
    finally:
        trainer.loggers, trainer.should_stop = loggers, should_stop
        shadows.remove()


def _pretend_to_step(optimizer: Any, original: Any, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
    result = closure() if closure else None
    current().standins.advance(parameters_of([optimizer]))
    return result
