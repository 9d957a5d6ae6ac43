"""What is kept of a real step while it runs."""

from dataclasses import dataclass
from math import isclose, isfinite
from typing import Any

import torch
from torch import Tensor

from gradguard.constants import MARGIN
from gradguard.errors import Abort
from gradguard.measurement import Obstacle
from gradguard.step.step import Start


@dataclass
class RealStep:
    """A real step, and one of its backward passes."""

    arguments: tuple[Any, ...]
    start: Start | Obstacle | None = None
    """An obstacle if the state could not be saved."""
    ordinal: int = 0
    loss: Tensor | None = None
    scale: float = 1.0
    updated: bool = False
    """Weights were seen to move inside the backward pass."""

    def listen(self, *, on: bool) -> None:
        if isinstance(self.start, Start):
            self.start.listener.turn(on=on)

    def loss_behind(self, scaled: Tensor | None) -> float:
        """The loss as a number, if ``scaled``, which went into backward, really is ``scale`` times it."""
        if self.loss is None or self.loss.numel() != 1:
            raise Abort("the loss has more than one element. Reduce it to a scalar before backward.")
        if scaled is None:
            return float(self.loss)
        loss, given, form = float(self.loss), float(scaled.detach()), torch.finfo(scaled.dtype)
        as_expected = isclose(given, loss * self.scale, rel_tol=MARGIN * form.eps, abs_tol=form.tiny)
        if isfinite(given) and isfinite(loss) and not as_expected:
            raise Abort(
                f"backward was given {given:.7g}, where the step's loss makes {loss * self.scale:.7g}. "
                "If a hook changes the loss, make that change in the step."
            )
        return loss
