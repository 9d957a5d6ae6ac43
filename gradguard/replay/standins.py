"""Tensors that take the place of parameters and batch tensors, so that no gradient or hook reaches the real ones."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from gradguard import _torch
from gradguard.parallel.main_grad import hollow_like, main_grad_of
from gradguard.replay.plan import Shift
from gradguard.replay.sources import Source
from gradguard.tensors import is_strided, plain_part

_OURS = "_gradguard"


class StandIns:
    """Each shares the memory of its source's values, unless it is shifted. The journal undoes writes to that."""

    def __init__(self, sources: Iterable[Source], shift: Shift | None, *, keeps_shifted: bool) -> None:
        """Unless it ``keeps_shifted`` ones, each lasts for one use, so that no second copy of the model exists."""
        self.sources = {id(source.tensor): source for source in sources}
        self._shift, self._keeps_shifted = shift, keeps_shifted
        self._attributes = [(s.tensor, dict(vars(s.tensor))) for s in self.sources.values() if s.name is not None]
        for parameter, _ in self._attributes:
            if (main := main_grad_of(parameter)) is not None:
                vars(parameter)["main_grad"] = hollow_like(main)
        self._kept: dict[int, Tensor] = {}
        self._installed: list[tuple[Any, str, Tensor]] = []
        self.by_storage: WeakKeyDictionary[torch.UntypedStorage, Source] = WeakKeyDictionary()
        """The memory of the stand-ins for parameters, and for tensors with a history."""
        self.is_past_backward = False
        """The step has been through an earlier backward pass, whose gradients the replay does not have."""

    def install(self, modules: Iterable[nn.Module]) -> None:
        """Put stand-ins into the modules, for code that function modes cannot see."""
        for module in modules:
            slots = _torch.parameter_slots(module)
            for key, parameter in list(slots.items()):
                if id(parameter) in self.sources and not _torch.is_sharded(parameter):
                    self._installed.append((slots, key, parameter))
                    slots[key] = self.redirect(parameter)

    def uninstall(self) -> None:
        """Rewinding would do this too, but not for TorchScript modules, whose slots live in C++."""
        while self._installed:
            slots, key, parameter = self._installed.pop()
            slots[key] = parameter
        for parameter, attributes in self._attributes:  # a hook may have hung something on a weight
            vars(parameter).update(attributes)
            for name in vars(parameter).keys() - attributes.keys():
                del vars(parameter)[name]

    def peek(self, tensor: Tensor) -> Tensor:
        """The stand-in if there already is a lasting one. Enough to answer questions about shapes."""
        return tensor if _torch.is_sharded(tensor) else self._kept.get(id(tensor), tensor)

    def redirect(self, tensor: Tensor) -> Tensor:
        source = self.sources.get(id(tensor))
        if source is None:
            return tensor
        standin = self._kept.get(id(tensor))
        if standin is None:
            with _torch.unobserved():
                standin = self._build(source)
            if self._keeps_shifted or not self._moves(source):
                self._kept[id(tensor)] = standin
        return standin

    def pin(self, standin: Tensor) -> None:
        """Make it last, since the step changes it or takes its address."""
        if (source := source_of(standin)) is not None:
            self._kept[id(source.tensor)] = standin

    def advance(self, parameters: Iterable[Tensor]) -> None:
        """The step has reached a change of these weights that really happened: go on from today's."""
        for parameter in parameters:
            if (source := self.sources.get(id(parameter))) is not None:
                with _torch.unobserved():
                    standin, today = self.redirect(parameter), _torch.local_part(parameter).detach()
                    self.sources[id(parameter)] = source = replace(source, values=today)
                    standin.data = self._values(source)
                    self.pin(standin)

    def leaves(self, names: Iterable[str]) -> dict[str, Tensor]:
        kept = {self.sources[key].name: standin for key, standin in self._kept.items()}
        return {name: kept[name] for name in names if name in kept}

    def _moves(self, source: Source) -> bool:
        return self._shift is not None and source.name is not None and self._shift.moves(source.name)

    def _values(self, source: Source) -> Tensor:
        if source.name is None:
            return source.values.data
        owner = self.by_storage.get(source.values.untyped_storage()) if is_strided(source.values) else None
        values = _with_own_storage(source.values, is_shared=owner is not None and owner.name != source.name)
        if self._shift is not None and self._moves(source):
            values = values.clone()
            self._shift.apply(source.name, plain_part(values))
        if is_strided(inner := plain_part(values)):
            self.by_storage[inner.untyped_storage()] = source
        return values

    def _build(self, source: Source) -> Tensor:
        values = self._values(source)
        if isinstance(source.tensor, nn.Parameter):
            standin: Tensor = nn.Parameter(values, source.requires_grad)
        else:
            with torch.enable_grad():
                standin = values.requires_grad_(source.requires_grad)
                standin = standin.clone() if source.history is not None else standin  # which the step may overwrite
        if source.name is not None:
            if not _torch.is_sharded(source.tensor) and is_strided(standin):
                vars(standin).update(vars(source.tensor))
            standin._gradguard_source = source  # type: ignore[attr-defined]
        elif source.history is not None:
            self.by_storage[standin.untyped_storage()] = source
        return standin


def _with_own_storage(values: Tensor, *, is_shared: bool) -> Tensor:
    """The same memory under a storage that holds no other weight, where several lie in one buffer."""
    if (
        not is_strided(values)
        or not values.numel()
        or (values.untyped_storage().nbytes() == values.nbytes and not is_shared)
    ):
        return values.data
    width, first = values.element_size(), int(values.storage_offset())
    span = 1 + sum((size - 1) * stride for size, stride in zip(values.shape, values.stride(), strict=True))
    storage = values.untyped_storage()[first * width : (first + span) * width]
    return values.new_empty(0).set_(storage, 0, values.shape, values.stride())


def source_of(standin: Tensor) -> Source | None:
    """None unless this is a parameter's stand-in."""
    return getattr(standin, "_gradguard_source", None)


def attributes_of(tensor: Tensor) -> dict[str, Any]:
    """What the user has hung on it."""
    return {name: value for name, value in vars(tensor).items() if not name.startswith(_OURS)}


def name_of(leaf: Tensor) -> str | None:
    source = source_of(leaf)
    return None if source is None else source.name
