"""Copies that take the place of parameters and batch tensors, so that the real ones are never moved."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from gradguard import _torch
from gradguard.replay.headroom import Headroom
from gradguard.replay.plan import Plan
from gradguard.replay.sources import Source
from gradguard.tensors import storage_address, widening

CACHE_BYTES = 32 << 20
"""How many bytes of stand-ins that have been built twice are kept for reuse within one replay."""


class OwnFunction(torch.autograd.Function):
    """Not the user's, so no replay intercepts it."""


class _Widen(OwnFunction):
    """A wide copy of a weight for one use. Its gradient goes to ``take``, and not through the narrow dtype."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, dtype: torch.dtype, take: Callable[[Tensor], None]) -> Tensor:
        ctx.take = take
        ctx.set_materialize_grads(False)
        return weight.to(dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[None, None, None]:
        ctx.take(gradient)
        return None, None, None


class StandIns:
    def __init__(self, sources: Iterable[Source], plan: Plan, headroom: Headroom, hooks: ExitStack) -> None:
        self.sources = {id(source.tensor): source for source in sources}
        self._plan, self._wider, self._headroom = plan, widening(plan.dtype), headroom
        self._hooks, self._folded = hooks, dict[str | None, Tensor]()
        self._kept: dict[int, Tensor] = {}
        self._cached: dict[int, Tensor] = {}
        self._built: set[int] = set()
        self._cached_bytes = 0
        self._installed: list[tuple[Any, str, Tensor]] = []
        self.by_storage: dict[int, Source] = {}
        """The parameters whose stand-ins last for the whole replay."""
        self.is_past_backward = False
        """The step has been through an earlier backward pass, whose gradients the replay does not have."""
        self.any_frozen = any(source.name and not source.requires_grad for source in self.sources.values())

    def install(self, modules: Iterable[nn.Module]) -> None:
        """Put stand-ins into the modules, for code that function modes cannot see."""
        for module in modules:
            slots = _torch.parameter_slots(module)
            for key, parameter in list(slots.items()):
                if id(parameter) in self.sources and not _torch.is_sharded(parameter):
                    self._installed.append((slots, key, parameter))
                    slots[key] = self.leaf(parameter)

    def uninstall(self) -> None:
        """Rewinding would do this too, but not for TorchScript modules, whose slots live in C++."""
        while self._installed:
            slots, key, parameter = self._installed.pop()
            slots[key] = parameter

    def peek(self, tensor: Tensor) -> Tensor:
        """The stand-in if there already is a lasting one. Enough to answer questions about shapes."""
        return tensor if _torch.is_sharded(tensor) else self._kept.get(id(tensor), tensor)

    def is_real(self, tensor: Tensor) -> bool:
        """Whether this has a stand-in, or is a second ``Parameter`` on the memory of one that has."""
        return id(tensor) in self.sources or storage_address(tensor) in self._real_addresses

    @cached_property
    def _real_addresses(self) -> set[int]:
        return {storage_address(s.values) for s in self.sources.values() if s.name and not s.stays_narrow} - {0}

    def redirect(self, tensor: Tensor) -> Tensor:
        standin = self.leaf(tensor) if id(tensor) in self.sources else tensor
        return self.widened(standin) if self._plan.lean else standin

    def widened(self, standin: Tensor) -> Tensor:
        """A wide copy, if this is a stand-in that was left narrow."""
        if (source := source_of(standin)) is None:
            return standin
        with _torch.unobserved():
            if standin.dtype not in self._wider:
                return standin
            wide: Tensor = _Widen.apply(standin, self._wider[standin.dtype], partial(self._fold, source.name))
        vars(wide).update(vars(standin))
        return wide

    def _fold(self, name: str | None, gradient: Tensor | None) -> None:
        if gradient is not None and self._plan.fold is not None and name in (self._plan.wanted or ()):
            with _torch.unobserved():
                self._folded[name] = self._plan.fold(gradient) + self._folded.get(name, 0)

    def _fold_grad(self, leaf: Tensor) -> None:
        with _torch.unobserved():
            self._fold(name_of(leaf), leaf.grad)
            leaf.grad = None

    def leaf(self, tensor: Tensor) -> Tensor:
        key = id(tensor)
        standin = self._kept.get(key)
        if standin is None:
            standin = self._cached.get(key)
        if standin is not None:
            return standin
        source = self.sources[key]
        with _torch.unobserved():
            standin = self._build(source)
            if self._plan.resident or source.written or source.name is None:
                self._keep(source, standin)
            elif key in self._built:  # most are used once
                self._cache(key, standin)
        self._built.add(key)
        return standin

    def unshifted(self, standin: Tensor) -> Tensor | None:
        """The value of a parameter's stand-in before any shift, unless the step has written to it."""
        source = source_of(standin)
        if source is None or source.written:
            return None
        return source.values.to(standin.dtype, copy=True)

    def pin(self, tensor: Tensor) -> None:
        """The step freezes or thaws this tensor, so its stand-in has to last."""
        if (source := self.sources.get(id(tensor)) or source_of(tensor)) and source.name:
            self.any_frozen = True
            self._keep(source, self.leaf(source.tensor))

    def unless_frozen(self, tensor: Tensor) -> Tensor:
        """While a parameter is frozen it is a constant, which no shift moves."""
        if source_of(tensor) is None or self._plan.shift is None:
            return tensor
        with _torch.unobserved():
            constant = None if tensor.requires_grad else self.unshifted(tensor)
        return tensor if constant is None else constant

    def advance(self, parameters: Iterable[Tensor]) -> None:
        """The step has reached an optimizer update that really happened: go on from today's weights."""
        for parameter in parameters:
            if (source := self.sources.get(id(parameter))) is not None:
                with _torch.unobserved():
                    values = _torch.local_part(parameter).detach()
                    self.sources[id(parameter)] = replace(source, values=values, written=True)
                    standin = self.leaf(parameter)
                    standin.data = self._values(self.sources[id(parameter)])
                    self._keep(source, standin)

    def catch_up(self, source: Source) -> None:
        """The step moves this weight by what it makes of a gradient, as SAM does. Today's value is the result."""
        with _torch.unobserved():
            today = replace(source, values=_torch.local_part(source.tensor).detach(), written=True)
            self.leaf(source.tensor).data.copy_(self._values(today))

    def gradients(self, names: Iterable[str]) -> dict[str, Tensor | None]:
        for standin in self.leaves() if self._plan.lean else ():
            self._fold_grad(standin)  # a backward may have written it directly
        found = {self.sources[key].name: standin.grad for key, standin in self._kept.items()} | self._folded
        return {name: found.get(name) for name in names}

    def leaves(self) -> list[Tensor]:
        return [leaf for leaf in self._kept.values() if leaf.requires_grad and leaf.is_leaf]

    def _values(self, source: Source) -> Tensor:
        shift = self._plan.shift
        moves = shift is not None and source.name is not None and shift.moves(source.name)
        dtype = self._wider.get(source.values.dtype, source.values.dtype)
        if source.name is not None and (self._plan.lean or source.stays_narrow) and not (source.written or moves):
            dtype = source.values.dtype
        if moves or source.written or dtype != source.values.dtype:
            self._headroom.spend(source.values, dtype.itemsize // source.values.element_size())
        values = source.values.to(dtype, copy=moves or source.written).data
        if shift is not None and source.name is not None and moves:
            shift.apply(source.name, values)
        return values

    def _build(self, source: Source) -> Tensor:
        values = self._values(source)
        if not isinstance(source.tensor, nn.Parameter):
            with torch.enable_grad():
                standin = values.requires_grad_(source.requires_grad)
                standin = standin.clone() if source.has_history else standin
        else:
            standin = nn.Parameter(values, source.requires_grad)
        if source.name is not None:
            if not _torch.is_sharded(source.tensor):
                vars(standin).update(vars(source.tensor))
            standin._gradguard_source = source  # type: ignore[attr-defined]
            if self._plan.lean and source.requires_grad:
                self._hooks.enter_context(standin.register_post_accumulate_grad_hook(self._fold_grad))
        return standin

    def _keep(self, source: Source, standin: Tensor) -> None:
        self._kept[id(source.tensor)] = standin
        if source.name is not None and (address := storage_address(standin)):
            self.by_storage[address] = source

    def _cache(self, key: int, standin: Tensor) -> None:
        self._cached[key] = standin
        self._cached_bytes += standin.nbytes
        while self._cached_bytes > CACHE_BYTES:
            self._cached_bytes -= self._cached.pop(next(iter(self._cached))).nbytes


def source_of(standin: Tensor) -> Source | None:
    """None unless this is a parameter's stand-in."""
    return getattr(standin, "_gradguard_source", None)


def attributes_of(tensor: Tensor) -> dict[str, Any]:
    """What the user has hung on it."""
    return {name: value for name, value in vars(tensor).items() if name != "_gradguard_source"}


def name_of(leaf: Tensor) -> str | None:
    source = source_of(leaf)
    return None if source is None else source.name
