"""Among ranks, add up a sample of the gradients that this rank's own backward passes make, before any reduction."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradguard import _torch
from gradguard.guard.patches import Patches
from gradguard.guard.selection import parameters_of
from gradguard.guard.update.looks import Look
from gradguard.guard.update.samples import can_read, sample
from gradguard.observation import Delivery, Entries, Sketches
from gradguard.parallel.main_grad import main_grad_of
from gradguard.parallel.shards import is_partial, shards_in
from gradguard.step.capture import hook_first
from gradguard.tensors import EPSILON


class Tally:
    def __init__(self, tensors: Mapping[str, Tensor], model: torch.nn.Module) -> None:
        self._tensors, self._shards, self._hooks = tensors, shards_in(model), Patches()
        self._sums: dict[str, Tensor] = {}
        self._main: dict[str, Tensor] = {}
        self._partial: set[str] = set()
        """A ``DTensor`` adds up their gradients whenever it needs to."""

    def backward_begins(self) -> None:
        self._hooks.remove()
        for name, tensor in self._tensors.items():
            if tensor.requires_grad and id(tensor) not in self._shards:
                self._hooks.keep(hook_first(tensor, partial(self._arrive, name)))
                if (main := main_grad_of(tensor)) is not None:
                    self._main[name] = _sampled(main)

    def backward_ends(self) -> None:
        self._hooks.remove()
        for name, tensor in self._tensors.items():
            if (shard := self._shards.get(id(tensor))) and tensor.grad is not None and can_read(tensor.grad):
                self._sums[name] = _sampled(tensor.grad) * shard.divisor

    def look(
        self, device: torch.device, optimizer: Any, rivals: list[Any], line: str, deliver: Callable[[Delivery], None]
    ) -> tuple[Look, Callable[[Sketches, Mapping[str, Entries], float], None]]:
        """At what this optimizer is given, itself or through a master copy."""
        held, others = (set(map(id, parameters_of(each))) for each in ([optimizer], rivals))
        given: dict[str, Tensor] = {}
        for name, tensor in self._tensors.items():
            main = None if id(tensor) in others else main_grad_of(tensor)
            gradient = tensor.grad if id(tensor) in held and tensor.grad is not None else main
            given.update({} if gradient is None else {name: gradient})
        sums = {name: self._sums.pop(name) for name in given if name in self._sums}
        placed = {name for name in given if _torch.is_sharded(self._tensors[name])}
        epsilon = max((EPSILON.get(gradient.dtype, 0.0) for gradient in given.values()), default=0.0)
        seen = partial(Delivery, placed=placed, partial=set(self._partial), epsilon=epsilon, line=line)
        return Look(device, given, sums), lambda sketches, own, _: deliver(seen(own, sketches))

    def remove(self) -> None:
        self._hooks.remove()

    def _arrive(self, name: str, gradient: Tensor | None) -> None:
        with suppress(Exception):  # this runs inside the real backward pass, and a wrong sum only says nothing
            self._add(name, gradient)

    def _add(self, name: str, gradient: Tensor | None) -> None:
        """A kernel that adds to ``main_grad`` itself hands autograd nothing, or a dummy."""
        is_readable = gradient is not None and can_read(gradient)
        part = _sampled(gradient) if gradient is not None and is_readable else None
        if gradient is not None and is_partial(gradient):
            self._partial.add(name)
        if name in self._main and (main := main_grad_of(self._tensors[name])) is not None:
            written = _sampled(main) - self._main[name]
            part = written if part is None else torch.where(written.any(), written, part)
        if part is not None:
            self._sums[name] = self._sums[name] + part if name in self._sums else part

    _torch.never_compile(_arrive)


def _sampled(gradient: Tensor) -> Tensor:
    entries = sample(gradient.detach())
    return entries.to(torch.promote_types(entries.dtype, torch.float32), copy=True)
