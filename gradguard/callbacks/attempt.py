"""What is kept of a real step while it runs."""

from dataclasses import dataclass
from math import isclose, isfinite
from typing import Any

import torch
from torch import Tensor

from gradguard.errors import Inconclusive
from gradguard.step.step import Start


@dataclass
class Attempt:
    """A real step, and one of its backward passes."""

    arguments: tuple[Any, ...]
    start: Start | Exception | None = None
    """An exception if the state could not be saved."""
    ordinal: int = 0
    loss: Tensor | None = None
    scale: float = 1.0

    def loss_behind(self, scaled: Tensor) -> float:
        """The loss as a number, if ``scaled``, which went into backward, really is ``scale`` times it."""
        if self.loss is None or self.loss.numel() != 1:
            raise Inconclusive("the loss has more than one element. Reduce it to a scalar before backward.")
        loss, given, form = float(self.loss), float(scaled.detach()), torch.finfo(scaled.dtype)
        as_expected = isclose(given, loss * self.scale, rel_tol=4 * form.eps, abs_tol=form.tiny)
        if isfinite(given) and isfinite(loss) and not as_expected:
            raise Inconclusive(
                "a hook changes the loss between training_step and backward. Make that change in training_step."
            )
        return loss
