"""In a replay, each sharded weight is made whole for the operation that is about to use it."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, ExitStack
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from gradguard import _torch
from gradguard.parallel.shards import FsdpShard, Shard
from gradguard.replay.standins import StandIns
from gradguard.tensors import is_strided, plain_part

_origins: WeakKeyDictionary[torch.UntypedStorage, tuple[Tensor, Shard]] = WeakKeyDictionary()
"""What each gathered weight was made from."""


class GatherShards(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, shard: Shard, name: str | None) -> Tensor:
        ctx.shard, whole = shard, shard.gather(part)
        with _torch.without_function_modes():
            _origins[whole.untyped_storage()] = part.detach(), shard
        return whole

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.shard.scatter(grad), None, None


class Gatherer:
    """The modules hold placeholders, which have no values and look like the weights that the real step saw."""

    def __init__(self, standins: StandIns) -> None:
        self._standins = standins
        self._shards = {key: source.shard for key, source in standins.sources.items() if source.shard is not None}
        self._shards |= {id(s.gathered): s for s in self._shards.values() if isinstance(s, FsdpShard)}
        self._shards.pop(id(None), None)
        self.is_needed = any(_torch.is_sharded(source.tensor) for source in standins.sources.values())

    def install(self, modules: Iterable[nn.Module], way_back: ExitStack) -> None:
        placeholders: dict[Shard, Tensor] = {}
        for slots in map(_torch.parameter_slots, modules):
            for key, parameter in list(slots.items()):
                if (shard := self._shards.get(id(parameter))) is not None:
                    slots[key] = placeholder = placeholders.setdefault(shard, _placeholder(shard))
                    self._shards[id(placeholder)] = shard
                    way_back.callback(slots.__setitem__, key, parameter)
        way_back.callback(placeholders.clear)  # until then no other tensor may get one's id

    def redirect(self, tensor: Tensor) -> Tensor:
        if (shard := self._shards.get(id(tensor))) is None:
            standin = self._standins.redirect(tensor)
            return _distributed(standin, tensor) if standin is not tensor and _torch.is_sharded(tensor) else standin
        part = self._standins.redirect(shard.parameter).to(shard.device, shard.dtype)
        name = self._standins.sources[id(shard.parameter)].name
        return _distributed(GatherShards.apply(part, shard, name), shard.spec)


def _placeholder(shard: Shard) -> Tensor:
    hollow = torch.zeros((), dtype=shard.dtype, device=shard.device).expand(shard.shape)
    return nn.Parameter(_distributed(hollow, shard.spec), shard.parameter.requires_grad)


def _distributed(local: Tensor, like: Any) -> Tensor:
    """``like`` is a ``DTensor``, its spec, or None."""
    if like is None:
        return local
    from torch.distributed.tensor import DTensor

    stride = like.stride() if isinstance(like, Tensor) else like.stride
    return DTensor.from_local(local, like.device_mesh, like.placements, shape=like.shape, stride=stride)


class _Dropped(NamedTuple):
    part: Tensor
    shard: Shard
    layout: tuple[Any, ...]
    spec: Any


def _pack(tensor: Tensor) -> Tensor | _Dropped:
    with _torch.without_function_modes():
        local = plain_part(tensor)
        if (origin := _origins.get(local.untyped_storage()) if is_strided(local) else None) is None:
            return tensor.detach()
        spec = _torch.spec_of(tensor) if _torch.is_sharded(tensor) else None
        return _Dropped(*origin, (local.shape, local.stride(), local.storage_offset()), spec)


def _unpack(saved: Tensor | _Dropped) -> Tensor:
    with _torch.without_function_modes():
        if isinstance(saved, Tensor):
            return saved
        local = saved.shard.gather(saved.part).as_strided(*saved.layout)
        return local if saved.spec is None else _torch.with_spec(local, saved.spec)


def gathering_again() -> AbstractContextManager[None]:
    """Autograd saves the shard in place of a gathered weight, as under FSDP itself."""
    return torch.autograd.graph.saved_tensors_hooks(_pack, _unpack)
