"""Read the gradient that one real backward pass produces, before accumulation, averaging and clipping."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor

from gradguard import _torch

Gradients = Mapping[str, Tensor | None]


@dataclass(frozen=True)
class Backprop:
    """The result under test."""

    loss: float
    gradients: Gradients
    """Of the sampled parameters, each ``scale`` times the derivative of ``loss``, before the user's hooks on them."""
    scale: float = 1.0
    hooked: Gradients = field(default_factory=dict)
    """For parameters with hooks, what those hooks passed on."""


class Capture:
    """Watches the backward pass that runs inside its ``with`` block.

    Where ``.grad`` will hold exactly this pass's gradient it is read afterwards, which costs no memory.
    """

    def __init__(self, parameters: Mapping[str, Tensor], *, grad_is_local: bool) -> None:
        self._parameters, self._grad_is_local = parameters, grad_is_local
        self._before_hooks: dict[str, Tensor | None] = {}
        self._after_hooks: dict[str, Tensor | None] = {}
        self._earlier: dict[str, Tensor] = {}
        self._handles: list[Any] = []
        self._bypassed: set[str] = set()
        self._error: Exception | None = None

    def __enter__(self) -> "Capture":
        try:
            for name, parameter in self._parameters.items():
                if not _torch.is_sharded(parameter):
                    self._watch(name, parameter)
                elif parameter.grad is not None:
                    self._earlier[name] = _torch.local_part(parameter.grad).clone()
        except Exception as error:
            self._give_up(error)
        return self

    def _watch(self, name: str, parameter: Tensor) -> None:
        hooks = _torch.tensor_hooks(parameter)
        if hooks:
            theirs = dict(hooks)
            self._listen(name, parameter, self._before_hooks)
            for key, hook in theirs.items():  # re-insert them behind ours
                del hooks[key]
                hooks[key] = hook
            self._listen(name, parameter, self._after_hooks)
        elif not self._grad_is_local or parameter.grad is not None or _torch.post_accumulate_hooks(parameter):
            self._listen(name, parameter, self._before_hooks)

    def _listen(self, name: str, parameter: Tensor, into: dict[str, Tensor | None]) -> None:
        into[name] = None
        self._handles.append(parameter.register_hook(partial(self._add, into, name)))

    def __exit__(self, *exception: object) -> None:
        for handle in self._handles:
            handle.remove()

    def result(self, loss: float, scale: float) -> Backprop:
        if self._error is not None:
            raise self._error
        # A backward that returns None and adds to .grad itself leaves no way to tell this pass's part.
        readable = {n: p for n, p in self._parameters.items() if n not in self._bypassed or p.grad is None}
        gradients = {name: self._gradient(name, parameter) for name, parameter in readable.items()}
        return Backprop(loss, gradients, scale, self._after_hooks)

    def _gradient(self, name: str, parameter: Tensor) -> Tensor | None:
        if name in self._before_hooks:
            return self._before_hooks[name]
        if parameter.grad is None:
            return None
        gradient = _torch.local_part(parameter.grad).detach()
        if not _torch.is_sharded(parameter):
            return gradient
        # FSDP has averaged over ranks, and the check differentiates the sum of their losses.
        return (gradient - self._earlier.get(name, 0)) * parameter.device_mesh.size()  # type: ignore[attr-defined,no-any-return]

    def _add(self, into: dict[str, Tensor | None], name: str, gradient: Tensor | None) -> None:
        """Reentrant checkpoints deliver one parameter's gradient in several parts."""
        if gradient is None:
            self._bypassed.add(name)
        if gradient is None or self._error is not None:
            return
        try:
            earlier = into[name]
            into[name] = gradient.detach().clone() if earlier is None else earlier + gradient.detach()
        except Exception as error:  # this runs inside the real backward, which must not notice
            self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        self._error = error.with_traceback(None)
        for copies in (self._before_hooks, self._after_hooks, self._earlier):
            copies.clear()
