"""Find the places where values leave the autograd graph, and hold those values constant on request."""

from typing import Any
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from gradguard import _torch
from gradguard.replay.context import Context
from gradguard.replay.plan import Run
from gradguard.replay.recording import CutSource
from gradguard.replay.sites import SAMPLE
from gradguard.replay.standins import source_of
from gradguard.report import Site
from gradguard.tensors import EPSILON, map_tensors, tensors_in

_DATA, SET_DATA = Tensor.data.__get__, Tensor.data.__set__  # type: ignore[attr-defined]
_ALIASING = {Tensor.detach: "detach", torch.detach: "detach", _DATA: ".data"}
_EXPORTING = {
    Tensor.item: ".item()",
    Tensor.__float__: "float()",
    Tensor.tolist: ".tolist()",
    Tensor.numpy: ".numpy()",
    Tensor.__deepcopy__: "deepcopy",
    Tensor.new_tensor: "new_tensor",
    torch.tensor: "torch.tensor",
    torch.as_tensor: "torch.as_tensor",
    torch.full: "torch.full",
    torch.autograd.grad: "autograd.grad without create_graph",
}
_COLLECTIVES = {
    getattr(dist, name): name
    for name in ("all_reduce", "all_gather", "all_gather_into_tensor", "broadcast", "reduce")
    if hasattr(dist, name)
}
GRAD = Tensor.grad.__get__  # type: ignore[union-attr]
_VIEWS = frozenset({"__getitem__", "__get__", "view", "reshape", "flatten", "t", "transpose", "narrow", "diagonal"})
_WATCHED = frozenset({*_ALIASING, *_EXPORTING, *_COLLECTIVES, GRAD, Tensor.detach_, F.gumbel_softmax})


def writes_first_argument(function: Any) -> bool:
    name = getattr(function, "__name__", "")
    return name == "__setitem__" or (name.endswith("_") and not name.endswith("__")) or name in _AUGMENTED


_AUGMENTED = frozenset({"__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__", "__ipow__"})


class Cuts:
    def __init__(self, context: Context) -> None:
        self._context, self._held = context, context.plan.held
        self._finding = context.native.recording
        samples = any(site.operation == SAMPLE for site in context.recording.cuts)
        self.active = context.plan.grad and (self._finding or bool(self._held) or samples)
        self._region: tuple[Site, bool] | None = None
        self._data: WeakValueDictionary[int, Tensor] = WeakValueDictionary()

    def grad_mode_changes(self, enabled: bool) -> None:
        if self.active and enabled != torch.is_grad_enabled() and not self._context.kernels:
            self._region = None if enabled else self._context.locator.cut("no_grad")

    def call(self, function: Any, run: Run, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        watched = function in _WATCHED or self._writes_unseen(function, args)
        if (not watched and torch.is_grad_enabled()) or self._context.kernels or self._context.in_backward:
            return run(*args, **kwargs)
        if function is torch.normal and self._region and self._region[0].operation == SAMPLE:
            return self._reparameterised(self._region[0], run(*args, **kwargs), args[0], args[1])
        tracked = [tensor for tensor in tensors_in((args, kwargs)) if tensor.requires_grad]
        if not tracked:
            result = run(*args, **kwargs)
            if function == _DATA:
                self._data[id(result)] = result
            return result
        if function in _ALIASING:
            return self._alias(_ALIASING[function], args[0])
        if function in _COLLECTIVES:
            return self._collective(_COLLECTIVES[function], tracked, run, args, kwargs)
        if not torch.is_grad_enabled():
            return self._without_grad(function, tracked, run, args, kwargs)
        if function not in _WATCHED:
            return self._write_through_data(tracked, run, args, kwargs)
        if function is F.gumbel_softmax:
            return self._gumbel_softmax(*args, **kwargs)
        if function is Tensor.detach_:
            return self._detach_in_place(args[0])
        return self._export(_EXPORTING.get(function, ".grad"), tracked, run(*args, **kwargs))

    def _writes_unseen(self, function: Any, args: tuple[Any, ...]) -> bool:
        if function == SET_DATA:
            return not args[0].requires_grad
        return bool(self._data and args) and id(args[0]) in self._data and writes_first_argument(function)

    def _write_through_data(self, tracked: list[Tensor], run: Run, args: tuple[Any, ...], kwargs: Any) -> Any:
        """``buffer.data.copy_(x)`` leaves the graph with an alias that nobody keeps."""
        where, read = self._context.locator.cut("a write through .data"), [t for t in tracked if t is not args[0]]
        if read and self._meet(where, read):
            constants = {id(t): self._constant(where[0], t) + (t - t.data) for t in read}
            args, kwargs = map_tensors(lambda tensor: constants.get(id(tensor), tensor), (args, kwargs))
        return run(*args, **kwargs)

    def _meet(self, where: tuple[Site, bool], tracked: list[Tensor]) -> bool:
        """Note a cut, and say whether it is held."""
        site, own = where
        if self._finding:
            source = self._context.recording.cuts.setdefault(site, CutSource(own))
            source.origins += map(_torch.lasting_origin, tracked)
        return site in self._held

    def _constant(self, site: Site, value: Any) -> Any:
        with _torch.unobserved():
            unshifted = self._context.standins.unshifted(value) if isinstance(value, Tensor) else None
            if unshifted is not None:
                return unshifted
            return self._context.base.hold(site, lambda: map_tensors(lambda tensor: tensor.detach().clone(), value))

    def _alias(self, operation: str, tensor: Tensor) -> Any:
        where = self._context.locator.cut(operation)
        if self._meet(where, [tensor]):
            return self._constant(where[0], tensor)
        alias = tensor.data  # its own version counter tells afterwards whether the step wrote through it
        if self._finding:
            self._context.recording.cuts[where[0]].aliases.append(alias)
        return alias

    def _detach_in_place(self, tensor: Tensor) -> Tensor:
        where = self._context.locator.cut("detach_")
        if self._meet(where, [tensor]):
            tensor.data = self._constant(where[0], tensor)
        return tensor.detach_()

    def _export(self, operation: str, tracked: list[Tensor], result: Any) -> Any:
        if result is None or any(tensor.requires_grad for tensor in tensors_in(result)):
            return result
        where = self._context.locator.cut(operation)
        is_held = self._meet(where, tracked)
        if self._finding and isinstance(result, float):
            self._context.numbers.follow(result, self._context.recording.cuts[where[0]], self._context.hooks)
        return self._constant(where[0], result) if is_held else result

    def _without_grad(self, function: Any, tracked: list[Tensor], run: Run, args: tuple[Any, ...], kwargs: Any) -> Any:
        target = args[0] if args and writes_first_argument(function) else None
        read = [tensor for tensor in tracked if tensor is not target]
        if getattr(function, "__name__", "") in _VIEWS:  # a view that the step may write a weight through
            read = [tensor for tensor in read if not ((source := source_of(tensor)) and source.written)]
        where = self._region or (self._context.locator.here("no_grad"), False)
        if read and self._meet(where, read):
            constants = {id(tensor): self._constant(where[0], tensor) for tensor in read}
            args, kwargs = map_tensors(lambda tensor: constants.get(id(tensor), tensor), (args, kwargs))
        return run(*args, **kwargs)

    def _collective(self, operation: str, tracked: list[Tensor], run: Run, args: tuple[Any, ...], kwargs: Any) -> Any:
        """Autograd does not follow a raw collective, so to backprop the other ranks' parts are constants."""
        where = self._context.locator.cut(operation)
        if not self._meet(where, tracked):
            return run(*args, **kwargs)
        targets = [tensor for tensor in tensors_in(args[0]) if tensor.dtype in EPSILON]
        with _torch.unobserved():
            own = [target.detach().clone() if target.requires_grad else 0 for target in targets]
        work = run(*args, **kwargs)
        if work is not None:
            work.wait()
        with _torch.unobserved():
            for target, part in zip(targets, own, strict=True):
                target.data.copy_(part + self._constant(where[0], target.detach() - part))
        return work

    def _reparameterised(self, site: Site, drawn: Tensor, mean: Tensor, spread: Tensor) -> Tensor:
        """The draw itself is held. This moves it with its distribution, as far as the cut lets that move."""
        if self._finding:
            return drawn
        old_mean, old_spread = self._context.base.hold((site, "normal"), lambda: (mean.clone(), spread.clone()))
        return drawn + (mean - old_mean) + (drawn - old_mean) * (spread / old_spread - 1)  # type: ignore[no-any-return]

    def _gumbel_softmax(
        self, logits: Tensor, tau: float = 1, hard: bool = False, eps: Any = None, dim: int = -1
    ) -> Any:
        """PyTorch's straight-through estimator, spelt out because function modes cannot see inside it."""
        soft = F.gumbel_softmax(logits, tau, dim=dim)
        if not hard:
            return soft
        site = self._context.locator.here("gumbel_softmax")
        constant = self._constant(site, soft) if self._meet((site, True), [soft]) else soft.detach()
        return torch.zeros_like(logits).scatter_(dim, soft.argmax(dim, keepdim=True), 1.0) - constant + soft


def drop_written_aliases(cuts: dict[Site, CutSource]) -> None:
    """``weight.data.clamp_()`` is a write, not a cut."""
    for site, source in list(cuts.items()):
        if any(_torch.version(alias) for alias in source.aliases):
            del cuts[site]
        source.aliases.clear()
