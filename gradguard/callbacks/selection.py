"""Which backward passes of a batch are checked, and which parameters answer for each."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gradguard import _torch
from gradguard.step.capture import Backprop

MOST_BACKWARDS = 4
"""Backward passes checked in one batch of manual optimization. The next check takes the next ones."""


class Selection:
    def __init__(self, trainer: Any, module: Any) -> None:
        self._trainer, self._module = trainer, module
        self._first, self._per_batch = 0, 0
        self._left_out: set[int] = set()
        """Under manual optimization, the parameters that had no gradient when their optimizer last stepped."""

    @property
    def spans_updates(self) -> bool:
        """Whether a checked loss may follow an update within its own batch."""
        return not self._module.automatic_optimization and self._per_batch != 1

    def wants(self, ordinal: int) -> bool:
        repeats = any(isinstance(optimizer, torch.optim.LBFGS) for optimizer in self._trainer.optimizers)
        if self._module.automatic_optimization or repeats:
            return ordinal == 0
        return self._first <= ordinal < self._first + MOST_BACKWARDS

    def end_batch(self, backwards: int, *, checked: bool) -> None:
        self._per_batch = backwards
        self._first += MOST_BACKWARDS if checked else 0
        if self._first >= backwards:
            self._first = 0

    def before_update(self, optimizer: Any) -> None:
        if not self._module.automatic_optimization:
            for parameter in parameters_of([optimizer]):
                missing = parameter.requires_grad and parameter.grad is None
                (self._left_out.add if missing else self._left_out.discard)(id(parameter))

    def optimized(self, parameters: Mapping[str, Tensor]) -> set[str]:
        known = {id(parameter) for parameter in parameters_of(self._trainer.optimizers)}
        return {name for name, p in parameters.items() if id(p) in known or _torch.post_accumulate_hooks(p)}

    def answerable(self, backprop: Backprop, parameters: Mapping[str, Tensor]) -> Backprop:
        """No gradient is due to a parameter that nothing optimizes, or that another of the step's losses trains."""
        due = self.optimized(parameters)
        if not self._module.automatic_optimization:
            due = {name for name in due if id(parameters[name]) in self._left_out}
        return replace(backprop, gradients={n: g for n, g in backprop.gradients.items() if g is not None or n in due})


def parameters_of(optimizers: list[Any]) -> list[Tensor]:
    return [parameter for optimizer in optimizers for group in optimizer.param_groups for parameter in group["params"]]
