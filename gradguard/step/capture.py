"""Read the gradient that one real backward pass produces, before accumulation, averaging and clipping."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradguard import _torch
from gradguard.errors import Abort, Trouble
from gradguard.parallel import _private
from gradguard.parallel.main_grad import MainGrad, main_grad_of
from gradguard.parallel.shards import Shard, Unreduced, as_placed
from gradguard.tensors import real_entries, same_bits

Gradients = Mapping[str, Tensor | None]


@dataclass(frozen=True)
class Backprop:
    """The result under test."""

    loss: float
    gradients: Gradients
    """Of the sampled parameters, each ``scale`` times the derivative of ``loss``, before the user's hooks on them."""
    scale: float = 1.0
    hooked: Mapping[str, list[Tensor | None]] = field(default_factory=dict)
    """For parameters with hooks, what each of those passed on. A hook that communicates is a reduction, and no more."""
    unreduced: Mapping[str, Unreduced] = field(default_factory=dict)
    """Until the ranks have finished these, ``gradients`` holds this rank's whole part."""


class Capture:
    """Watches the backward pass that runs inside its ``with`` block.

    Where ``.grad`` will hold exactly this pass's gradient it is read afterwards, which costs no memory.
    """

    def __init__(
        self, parameters: Mapping[str, Tensor], shards: Mapping[int, Shard], *, grad_is_local: bool, parks: bool = False
    ) -> None:
        """If it ``parks`` its copies, they wait on the host until the pass has given back its memory."""
        self.parameters, self._grad_is_local, self._parks = parameters, grad_is_local, parks
        self.updated: set[str] = set()
        """The parameters that moved during the pass, as they do where an optimizer steps inside it."""
        self._stages: dict[str, list[Tensor | None]] = {}
        self._shards, self._earlier = shards, dict[str, Tensor]()
        self._main_grads: dict[str, MainGrad] = {}
        self._collectives, self._reducing = 0, set[str]()
        self._marks: dict[str, Tensor] = {}
        self._weights: dict[str, Tensor] = {}
        self._handles: list[Any] = []
        self._error: BaseException | None = None

    def __enter__(self) -> "Capture":
        try:
            for name, parameter in self.parameters.items():
                if id(parameter) not in self._shards:
                    self._watch(name, parameter)
                elif parameter.grad is not None:
                    self._earlier[name] = self._copy(_torch.local_part(parameter.grad))
        except Exception as error:
            self._give_up(error)
        return self

    def _watch(self, name: str, parameter: Tensor) -> None:
        theirs = dict(_torch.tensor_hooks(parameter))
        if may_update := _torch.post_accumulate_hooks(parameter):
            self._weights[name] = _fingerprint(parameter)
        if parameter.grad is not None:
            self._marks[name] = _fingerprint(parameter.grad)
        if (main := main_grad_of(parameter)) is not None:
            self._main_grads[name] = MainGrad(main, self._copy)
        if theirs or may_update or main is not None or not self._grad_is_local or parameter.grad is not None:
            self._listen(name, parameter)
        for key, hook in theirs.items():  # each goes in again, between two of ours
            del _torch.tensor_hooks(parameter)[key]
            _torch.tensor_hooks(parameter)[key] = hook
            self._listen(name, parameter)

    def _listen(self, name: str, parameter: Tensor) -> None:
        stages = self._stages.setdefault(name, [])
        self._handles.append(parameter.register_hook(partial(self._add, name, len(stages))))
        stages.append(None)

    def __exit__(self, *exception: object) -> None:
        for handle in self._handles:
            handle.remove()
        self.updated = {n for n, mark in self._weights.items() if not same_bits(mark, _fingerprint(self.parameters[n]))}

    def result(self, loss: float, scale: float) -> Backprop:
        if self._error is not None:
            raise self._error
        for name, stages in self._stages.items():
            stages[:] = [stage if stage is None else stage.to(self.parameters[name].device) for stage in stages]
        found = {name: self._gradient(name, parameter) for name, parameter in self.parameters.items()}
        unreduced = {name: each for name, each in found.items() if isinstance(each, Unreduced)}
        gradients = {name: each.gradient if isinstance(each, Unreduced) else each for name, each in found.items()}
        unchanged = self._reducing.union(
            unreduced, (name for name, main in self._main_grads.items() if main.is_written)
        )
        hooked = {name: stages[1:] for name, stages in self._stages.items() if stages[1:] and name not in unchanged}
        return Backprop(loss, gradients, scale, hooked, unreduced)

    def _gradient(self, name: str, parameter: Tensor) -> Tensor | Unreduced | None:
        if (shard := self._shards.get(id(parameter))) is not None:
            return shard.gradient(self._earlier.get(name))
        gradient = self._stages[name][0] if name in self._stages else parameter.grad
        if name in self._main_grads:
            return self._main_grads[name].together_with(gradient)
        return None if gradient is None else as_placed(gradient.detach(), parameter)

    def _add(self, name: str, stage: int, gradient: Tensor | None) -> None:
        """Reentrant checkpoints deliver one parameter's gradient in several parts."""
        try:
            if self._stages.get(name, [])[1:] and not self._grad_is_local:
                before, self._collectives = self._collectives, _private.collectives_so_far()
                self._reducing.update([name] * (stage > 0 and before != self._collectives))
            if name in self._main_grads and stage == 0:
                self._main_grads[name].look()
            gradient = self._written_directly(name) if gradient is None and self._error is None else gradient
            if gradient is not None and self._error is None:
                earlier = self._stages[name][stage]
                self._stages[name][stage] = self._copy(gradient) if earlier is None else earlier + self._copy(gradient)
        except (Exception, Abort) as error:  # this runs inside the real backward, which must not notice
            self._give_up(error)

    def _copy(self, gradient: Tensor) -> Tensor:
        return gradient.detach().to("cpu" if self._parks else gradient.device, copy=True)

    def _written_directly(self, name: str) -> Tensor | None:
        """A backward that returns None has either forgotten the parameter, or has added to its ``.grad`` itself."""
        grad, mark = self.parameters[name].grad, self._marks.get(name)
        if grad is None or (mark is not None and same_bits(mark, _fingerprint(grad))):
            return None
        if self._stages[name][0] is not None or (mark is not None and mark.any()):
            reason = f"a backward adds to the .grad of {name} itself, where its part cannot be told from earlier ones."
            raise Abort(reason, Trouble.THIS_BATCH)
        return grad

    def _give_up(self, error: BaseException) -> None:
        self._error = error.with_traceback(None)
        self._stages.clear()
        self._earlier.clear()


def hook_first(parameter: Tensor, hook: Callable[[Tensor], None]) -> Any:
    """Before the hooks that it has. Returns the handle."""
    theirs, handle = dict(_torch.tensor_hooks(parameter)), parameter.register_hook(hook)
    for key in theirs:
        _torch.tensor_hooks(parameter)[key] = _torch.tensor_hooks(parameter).pop(key)
    return handle


def _fingerprint(tensor: Tensor) -> Tensor:
    """Two numbers that a write changes, also one through ``.data``, which no version counter sees."""
    entries = real_entries(_torch.local_values(tensor.detach()))
    return torch.stack([entries.sum(), torch.linalg.vector_norm(entries)])
