"""Which tensors a run trains, which of its backward passes are checked, and which tensors answer for each."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gradguard.guard.host import Host
from gradguard.guard.options import Options
from gradguard.parallel.main_grad import main_grad_of
from gradguard.parallel.shards import trained_forms
from gradguard.step.capture import Backprop
from gradguard.tensors import is_quantised, named_tensors

MOST_BACKWARDS = 4
"""Backward passes checked in one batch of manual optimization. The next check takes the next ones."""


class Selection:
    def __init__(self, host: Host, options: Options) -> None:
        self._host, self._options = host, options
        self._first, self._per_batch = 0, 0
        self._left_out: set[int] = set()
        """Under manual optimization, the parameters that had no gradient when their optimizer last stepped."""
        self.updated_in_backward: set[str] = set()
        self.look_around()

    def look_around(self) -> None:
        """Find the parameters, and whatever else an optimizer trains. A lazy one counts once it has been built."""
        shards = trained_forms(self._host.model)
        tensors: dict[str, Tensor] = {name: shards.get(id(p), p) for name, p in self._host.model.named_parameters()}
        known = set(map(id, tensors.values()))
        if others := [tensor for tensor in self._held(self._host.optimizers()) if id(tensor) not in known]:
            names = {id(tensor): name for name, tensor in named_tensors(self._host.model).items()}
            tensors |= {names.get(id(t), f"the optimizers' own tensor {i}"): t for i, t in enumerate(others)}
        self.lazy = [tensor for tensor in tensors.values() if torch.nn.parameter.is_lazy(tensor)]
        self.tensors: dict[str, Tensor] = {n: t for n, t in tensors.items() if not torch.nn.parameter.is_lazy(t)}
        self._known = {id(tensor): tensor for tensor in tensors.values()}

    def is_outdated_by(self, optimizer: Any) -> bool:
        return not all(id(tensor) in self._known for tensor in self._held([optimizer]))

    def _held(self, optimizers: Iterable[Any]) -> list[Tensor]:
        """Themselves, or through flat copies."""
        if self._host.has_flat_copies:
            return [parameter for parameter in self._host.model.parameters() if parameter.requires_grad]
        return parameters_of(optimizers)

    def with_gradients_for(self, optimizer: Any) -> Mapping[str, Tensor]:
        if not self._host.has_flat_copies:
            return self.tensors
        return {f"the optimizer's flat partition {i}": flat for i, flat in enumerate(parameters_of([optimizer]))}

    def wanted(self) -> dict[str, Tensor]:
        return {name: t for name, t in self.tensors.items() if t.requires_grad and self._options.selects(name)}

    def eligible(self) -> dict[str, Tensor]:
        """A ``main_grad`` that cannot be read may stand for a gradient that autograd never gets."""
        return {
            name: tensor
            for name, tensor in self.wanted().items()
            if not (is_quantised(tensor) or (hasattr(tensor, "main_grad") and main_grad_of(tensor) is None))
        }

    @property
    def spans_updates(self) -> bool:
        """Whether a checked loss may follow an update within its own batch."""
        return not self._host.one_loss and self._per_batch != 1

    def wants(self, ordinal: int) -> bool:
        if self._options.only_backward is not None:
            return ordinal == self._options.only_backward
        if self._host.one_loss or any(
            isinstance(optimizer, torch.optim.LBFGS) for optimizer in self._host.optimizers()
        ):
            return ordinal == 0
        return self._first <= ordinal < self._first + MOST_BACKWARDS

    def end_batch(self, backwards: int, *, checked: bool) -> None:
        self._per_batch = max(self._per_batch, backwards)
        self._first += MOST_BACKWARDS if checked else 0
        if self._first >= backwards:
            self._first = 0

    def before_update(self, optimizer: Any) -> None:
        if not self._host.loss_trains_all:
            for parameter in parameters_of([optimizer]):
                missing = parameter.requires_grad and parameter.grad is None
                (self._left_out.add if missing else self._left_out.discard)(id(parameter))

    def optimized(self) -> set[str]:
        known = {id(parameter) for parameter in self._held(self._host.optimizers())}
        return {name for name, tensor in self.tensors.items() if id(tensor) in known} | self.updated_in_backward

    def answerable(self, backprop: Backprop, sample: Mapping[str, Tensor]) -> Backprop:
        """No gradient is due to a parameter that nothing optimizes, or that another of the step's losses trains."""
        due = {
            name
            for name in self.optimized() & sample.keys()
            if self._host.loss_trains_all or id(sample[name]) in self._left_out
        }
        asked = self._host.asked_for
        due = {name for name in due if asked is None or id(sample[name]) in asked}
        return replace(backprop, gradients={n: g for n, g in backprop.gradients.items() if g is not None or n in due})


def parameters_of(optimizers: Iterable[Any]) -> list[Tensor]:
    return [parameter for optimizer in optimizers for group in optimizer.param_groups for parameter in group["params"]]
