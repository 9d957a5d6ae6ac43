"""What the guard needs from whatever runs the training loop."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from gradguard.measurement import Obstacle
from gradguard.step.step import See, Start


class Host(ABC):
    """The defaults are those of one process without loggers, accumulation or a loss scaler."""

    model: nn.Module
    device: torch.device
    usage = "GradGuard({})"
    """How a message shows the call that takes an option."""
    four_batches = "at least four updates"
    """How a message asks for a run of that length."""
    trainer: Any = None
    """The object through which a step reaches the optimizers and the data. What it holds is rewound too."""
    rank, world_size = 0, 1
    one_loss = True
    """False if a step calls backward itself, perhaps several times and with updates in between."""
    asked_for: set[int] | None = None
    """By ``id``, the only tensors that the latest backward pass was to give a gradient, if it named any."""
    has_flat_copies = False
    """The optimizers hold flat copies of the weights, as under ZeRO, and gradients do not stay in ``.grad``."""
    recovers_steps = False
    """It hears of a step only at its backward pass, and takes no ``loss_fn``."""
    unsupported: str | None = None
    """Why this run cannot be checked at all."""

    @abstractmethod
    def optimizers(self) -> Sequence[Any]: ...

    @abstractmethod
    def step_number(self) -> int:
        """The axis of the user's own curves."""

    @abstractmethod
    def run_again(self, arguments: tuple[Any, ...], backward: int, see: See) -> Tensor:
        """The loss of the step's ``backward``-th pass, with logging and updates off. Objects go through ``see``."""

    def recorded_state(self, arguments: tuple[Any, ...]) -> Start | Obstacle | None:
        """The state before the step, from a host that has saved it while the forward pass ran."""
        return None

    def run_quietly(self, compute: Callable[[], Tensor], see: See) -> Tensor:
        """Run other code of the user's with logging off."""
        return compute()

    def precision(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def accumulated(self) -> int:
        """What the loss is divided by on its way to backward."""
        return 1

    def scaler(self) -> Any:
        return None

    def loss_scale(self) -> float:
        """What the loss was multiplied by on its way to the backward pass that has just ended."""
        scaler = self.scaler()
        return float(scaler.get_scale() if scaler else 1.0) / self.accumulated()

    @property
    def loss_trains_all(self) -> bool:
        """Whether each loss owes a gradient to every optimized parameter that it depends on."""
        return self.one_loss

    @property
    def may_sum_losses(self) -> bool:
        """Whether another loss may add its gradient before the update."""
        return self.trainer is None or self.accumulated() > 1

    @property
    def keeps_grad(self) -> bool:
        """Whether ``.grad`` holds, after a backward pass, what this process has added up."""
        return self.world_size == 1 and not self.has_flat_copies

    def surroundings(self) -> Mapping[str, Any]:
        """Objects besides the model whose tensors a step may both read and write, by name."""
        return {}

    def is_own(self, value: object) -> bool:
        """Whether this is one of the host's loggers or the like, which replays leave alone."""
        return False

    def loggers(self) -> Sequence[Any]:
        """Each has ``log_metrics(scalars, step)`` and ``save()``."""
        return ()

    def tensorboard_writers(self) -> list[Any]:
        return []

    def log_folder(self) -> str:
        """Every rank asks at the same time."""
        return os.getcwd()

    def setup(self) -> dict[str, Any]:
        """What ``recheck`` needs to stage this step again."""
        return {}
