"""A loop, as the guard sees it."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from gradguard.errors import Abort, Trouble
from gradguard.guard.device import device_of_step
from gradguard.guard.host import Host
from gradguard.guard.selection import parameters_of
from gradguard.hosts.loop.deepspeed import is_deepspeeds
from gradguard.hosts.loop.wrappers import bypassing, innermost, layers_of
from gradguard.hosts.support import unsupported_model
from gradguard.outputs.writers import open_writer_of
from gradguard.progress import say
from gradguard.step.step import See

_THE_MODEL = "<the model>"
"""Stands for it among the step's arguments, which are stored as evidence."""


def loss_in(result: Any) -> Any:
    if isinstance(result, Mapping):
        return result.get("loss")
    return result[0] if isinstance(result, tuple | list) and result else result


def call(step: Callable[..., Any], arguments: tuple[Any, ...], model: nn.Module) -> Any:
    """The reverse of ``LoopHost.arguments_of``."""
    batch, is_alone = arguments
    if is_alone:
        return step(batch)
    args = [model if isinstance(value, str) and value == _THE_MODEL else value for value in batch["args"]]
    return step(*args, **batch["kwargs"])


class LoopHost(Host):
    usage = "LoopGuard(..., {})"

    def __init__(self, model: nn.Module, optimizers: Sequence[Any], log_dir: str | None) -> None:
        self.layers = layers_of(model)
        self.model, self._given, self._log_dir = self.layers[-1], model, log_dir
        self._optimizers = list({id(inner): inner for inner in map(innermost, optimizers)}.values())
        self.device = device_of_step(self.model)
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            self.rank, self.world_size = torch.distributed.get_rank(), torch.distributed.get_world_size()
        self.unsupported = unsupported_model(self.layers, self.device)
        self._engine = next(filter(is_deepspeeds, self.layers), None)
        has_engine = self._engine is not None or any(map(is_deepspeeds, optimizers))
        own = set(map(id, self.model.parameters()))
        self.has_flat_copies = has_engine and own.isdisjoint(map(id, parameters_of(self._optimizers)))
        if self._engine is not None and not optimizers:
            self.unsupported = "DeepSpeed's engine is checked only by a LoopGuard that is given its optimizer."
        self.updates = 0
        self.step: Callable[..., Any] = print
        self.scale: Tensor | None = None
        """The gradient that reached the loss. None if the backward pass had other terms too."""
        self._autocast: torch.dtype | None = None

    def arguments_of(self, step: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """A step is about to run. The guard takes the first of these for the batch."""
        self.step, kind = step, self.device.type
        self._autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        if len(args) == 1 and not kwargs and not isinstance(args[0], nn.Module):
            return args[0], True
        models = [value for value in args if isinstance(value, nn.Module) and layers_of(value)[-1] is self.model]
        self._given = models[0] if models else self._given
        return {"args": [_THE_MODEL if value is self._given else value for value in args], "kwargs": kwargs}, False

    @property
    def loss_trains_all(self) -> bool:
        return len(self._optimizers) <= 1

    def optimizers(self) -> list[Any]:
        """The list itself, which changes when the loop takes up another."""
        return self._optimizers

    def step_number(self) -> int:
        return self.updates if self._engine is None else int(self._engine.global_steps)  # type: ignore[arg-type]

    def run_again(self, arguments: tuple[Any, ...], backward: int, see: See) -> Tensor:
        loss = self.run_quietly(lambda: loss_in(call(see(self.step), see(arguments), see(self._given))), see)
        if not isinstance(loss, Tensor):
            raise Abort("the step returns no loss when it runs again.", ways_out=True)
        return loss

    def run_quietly(self, compute: Callable[[], Tensor], see: See) -> Tensor:
        with bypassing(self.layers):
            return compute()

    def precision(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, self._autocast, enabled=self._autocast is not None)

    def loss_scale(self) -> float:
        if self.scale is None:
            raise Abort("backward was given more than the step's loss. Add the other terms inside the step.")
        if self.scale.numel() == 1 and not self.scale:
            raise Abort("the loss is multiplied by zero on its way to backward.", Trouble.THIS_BATCH)
        return float(self.scale.sum())

    def surroundings(self) -> Mapping[str, Any]:
        return {"step": self.step, "model": self._given}

    def is_own(self, value: object) -> bool:
        return any(value is writer for writer in vars(self).get("_writers", ()))

    @cached_property
    def _scripts_writers(self) -> list[Any]:
        with _doing_without("opened"):
            return list(filter(None, [open_writer_of(self.log_folder())]))
        return []

    @cached_property
    def _writers(self) -> list[Any]:
        from torch.utils.tensorboard import SummaryWriter  # it takes a second

        if self._log_dir is not None and self.rank == 0:
            with _doing_without("opened"):
                return [SummaryWriter(self._log_dir)]
        return []

    def tensorboard_writers(self) -> list[Any]:
        return [] if self._log_dir is None or self.rank else self._scripts_writers or self._writers

    def loggers(self) -> Sequence[Any]:
        return [EventFile(writer) for writer in self.tensorboard_writers()]

    def log_folder(self) -> str:
        return self._log_dir or os.getcwd()

    def setup(self) -> dict[str, Any]:
        autocast = self._autocast and str(self._autocast).removeprefix("torch.")
        scale = 1.0 if self.scale is None else float(self.scale.sum())
        evaluating = [name for name, part in self.model.named_modules() if not part.training]
        return {"host": "loop", "autocast": autocast, "scale": scale, "evaluating": evaluating}

    def close(self) -> None:
        for writer in vars(self).get("_writers", ()):
            with _doing_without("written"):
                writer.close()


@contextmanager
def _doing_without(done: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # remote file systems have errors of their own
        say(f"the log folder cannot be {done} ({type(error).__name__}: {error})", logging.WARNING)


class EventFile:
    def __init__(self, writer: Any) -> None:
        self._writer = writer

    def log_metrics(self, scalars: Mapping[str, float], step: int) -> None:
        for tag, value in scalars.items():
            self._writer.add_scalar(tag, value, step)

    def save(self) -> None:
        self._writer.flush()
