"""The state that a script's step starts from. Which modules that step will call is not known beforehand."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from gradguard import _patches, _torch
from gradguard.step.generators import GlobalGenerators
from gradguard.step.iterators import Listener
from gradguard.step.reach import ATOMS, COPY_BUDGET, LARGE, global_generators
from gradguard.step.recurrent import note_recurrent_dropout
from gradguard.step.snapshot import TensorState, changed_among, tensor_states
from gradguard.step.step import Start
from gradguard.tensors import is_plain


class Snapshot(Start):
    """Each object is saved when it is first added: a module just before its first call."""

    program: Any = None
    """The step that has been recovered, which lasts as long as its state does."""

    def __init__(self, whole: set[str]) -> None:
        super().__init__(nn.Module(), whole=whole)
        self.additions = self._copied = 0

    def add(self, objects: Iterable[Any]) -> None:
        reach, seen = self.reach, len(self.reach.tensors)
        if not (new := [value for value in objects if id(value) not in reach.objects]):
            return
        self.additions += 1
        for value in new:
            if issubclass(type(value), nn.Module):
                parts = dict(value.named_modules(prefix=type(value).__name__))
                reach.add([*parts.items(), *(("a global", g) for g in global_generators(map(type, parts.values())))])
                note_recurrent_dropout(parts.values())
            else:
                reach.add([(getattr(value, "__name__", "an argument"), value)], whole=True)
        self.scopes.extend(reach)
        self.scopes.guess(reach)
        tensors = reach.tensors[seen:]
        known = {id(tensor) for tensor in tensors if reach.is_known(id(tensor))}
        states = tensor_states(tensors, tensors if self._copied < COPY_BUDGET else (), known)
        self._copied += sum(state.values.nbytes for state in states.values() if state.values is not None)
        self.tensors |= states
        self.near |= set(map(id, tensors))
        if not self.devices.issuperset(devices := {tensor.device for tensor in tensors}):
            self.devices |= devices
            self.generators = GlobalGenerators(self.devices)
        if not self.listener.items:
            self.listener = Listener(reach, self.devices)


class Settings:
    """What a script may change in a module between two calls of one step: ``eval()``, a temperature, a hidden state.

    It also undoes what a call that is no part of the step has done to small buffers, as a spectral norm's does.
    """

    def __init__(self, module: nn.Module, result_of: Callable[[Tensor], Any]) -> None:
        self._values: list[dict[str, Any]] = []
        self._states: list[TensorState] = []
        room = LARGE
        for slots in _slots_of(module):
            self._values.append(values := {})
            for name, value in slots.items():
                if type(value) in ATOMS:
                    values[name] = value
                elif not issubclass(type(value), Tensor) or issubclass(type(value), nn.Parameter):
                    continue
                elif value.grad_fn is not None:
                    if (result := result_of(value)) is not None:
                        values[name] = weakref.ref(result.entry), result.index
                elif is_plain(value) and not value.requires_grad and value.nbytes <= room:
                    values[name], room = value, room - value.nbytes
                    self._states.append(TensorState(value, copy=True))

    def entries(self) -> list[Any]:
        """Those whose results the module holds."""
        return [value[0]() for values in self._values for value in values.values() if type(value) is tuple]

    def apply(self, module: nn.Module, results: dict[Any, list[Tensor]]) -> None:
        """In a replay, which rewinds the module and undoes writes."""
        for slots, values in zip(_slots_of(module), self._values, strict=False):
            for name, value in values.items():
                if type(value) is not tuple:
                    slots[name] = value
                elif (entry := value[0]()) in results:
                    slots[name] = results[entry][value[1]]
        with _torch.unobserved():
            changed = [state for state in changed_among(self._states) if not state.moved()]
        for state in changed:
            with torch.inference_mode(state.tensor.is_inference()):
                state.tensor.data.copy_(state.values)  # type: ignore[arg-type]


def _slots_of(module: nn.Module) -> list[dict[str, Any]]:
    """TorchScript keeps its own in C++."""
    parts = (part for part in module.modules() if not isinstance(part, torch.jit.ScriptModule))
    return [slots for part in parts for slots in _patches.attribute_slots(part)]
