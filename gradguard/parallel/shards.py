"""Parameters that are stored in shards and gathered for each use, by FSDP2 or ZeRO-3, and where their gradients are."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from gradguard import _torch
from gradguard.errors import Abort
from gradguard.parallel import _private


class Unreduced(NamedTuple):
    """A gradient that all ranks have to finish together."""

    gradient: Tensor | None
    finish: Callable[[Tensor | None], Tensor]


class Shard(ABC):
    """A check takes a shard's gradient to be the sum over the ranks that gather it, averaged over its replicas."""

    parameter: Tensor
    group: Any
    """That gathers it."""
    replicas: Any = None
    """The group that holds this same shard."""
    shape: torch.Size
    """Once it is gathered."""
    dim: int | None
    """None if it is split as one flat row."""
    dtype: torch.dtype
    device: torch.device
    """Those in which it is used."""
    spec: Any = None
    """Of the ``DTensor`` that it still is when gathered."""
    divisor: float
    """Of the sum over all ranks, in the run's own reduction."""

    @property
    @abstractmethod
    def is_midway(self) -> bool:
        """The next pass's gradient could not be told from earlier ones."""

    @abstractmethod
    def gradient(self, before: Tensor | None) -> Tensor | Unreduced | None:
        """Of the pass that has just ended. ``before`` is the local part that ``.grad`` had before it."""

    @property
    def copies(self) -> int:
        return _size(self.replicas)

    @property
    def replica_ranks(self) -> tuple[int, ...]:
        return tuple(dist.get_process_group_ranks(self.replicas))

    def gather(self, part: Tensor) -> Tensor:
        part = part.flatten() if self.dim is None else part.movedim(self.dim, 0)
        rows, size = self._rows, _size(self.group)
        if len(part) < (chunk := -(-rows // size)):
            part = torch.cat([part, part.new_zeros(chunk - len(part), *part.shape[1:])])
        whole = part.new_empty(chunk * size, *part.shape[1:])
        dist.all_gather_into_tensor(whole, part.contiguous(), self.group) if size > 1 else whole.copy_(part)
        return whole[:rows].view(self.shape) if self.dim is None else whole[:rows].movedim(0, self.dim).contiguous()

    def scatter(self, whole: Tensor) -> Tensor:
        """The transpose of ``gather``."""
        whole = whole.flatten() if self.dim is None else whole.movedim(self.dim, 0)
        size, own = _size(self.group), _torch.local_part(self.parameter)
        if padding := -len(whole) % size:
            whole = torch.cat([whole, whole.new_zeros(padding, *whole.shape[1:])])
        part = whole.new_empty(len(whole) // size, *whole.shape[1:])
        dist.reduce_scatter_tensor(part, whole.contiguous(), group=self.group) if size > 1 else part.copy_(whole)
        return self._over_replicas(part)[: own.shape[self.dim or 0]].movedim(0, self.dim or 0).contiguous()

    @property
    def _rows(self) -> int:
        return self.shape.numel() if self.dim is None else self.shape[self.dim]

    def _over_replicas(self, part: Tensor) -> Tensor:
        if self.copies > 1:
            dist.all_reduce(part := part / self.copies, group=self.replicas)
        return part


class FsdpShard(Shard):
    def __init__(self, unit: Any, own: Any) -> None:
        self._unit, self._own, mesh = unit, own, own.mesh_info
        self.parameter, self.dim, self.device = own.sharded_param, own.fsdp_placement.dim, own.device
        self.group, self.replicas = (getattr(mesh, f"{kind}_process_group", None) for kind in ("shard", "replicate"))
        self.shape, self.spec = _private.gathered_form(own)
        wanted = own.mp_policy.param_dtype
        self.dtype = wanted if wanted and self.parameter.is_floating_point() else self.parameter.dtype
        self.divisor = getattr(unit, "gradient_divide_factor", None) or _size(self.group) * self.copies

    @property
    def gathered(self) -> Tensor | None:
        """It stays in its module after a forward pass without a backward pass, or where resharding is off."""
        return _private.gathered_parameter(self._own)  # type: ignore[no-any-return]

    @property
    def is_midway(self) -> bool:
        return self._unsynchronised() is not None or _private.partly_reduced(self._unit) is not None

    def gradient(self, before: Tensor | None) -> Tensor | Unreduced | None:
        if not self._unit.reduce_grads:
            return Unreduced(self._unsynchronised(), self._synchronise)
        if (flat := _private.partly_reduced(self._unit)) is not None:
            return Unreduced(flat, self._finish_reduction)
        if self.parameter.grad is None:
            return None
        now = _torch.local_part(self.parameter.grad).detach()
        return (now if before is None else now - before.to(now.device)) * (self.divisor / self.copies)

    def _unsynchronised(self) -> Tensor | None:
        kept, gathered = self._own.unsharded_accumulated_grad, self.gathered
        return kept if kept is not None or gathered is None else gathered.grad

    def _synchronise(self, whole: Tensor | None) -> Tensor:
        own = _torch.local_part(self.parameter)
        whole = torch.zeros(self.shape, device=self.device) if whole is None else settled(whole, self.spec)
        return self.scatter(whole.to(torch.promote_types(own.dtype, torch.float32))).to(own)

    def _finish_reduction(self, flat: Tensor | None) -> Tensor:
        trained = [each for each in self._unit.fsdp_params if each.sharded_param.requires_grad]
        lengths, own = [each.padded_sharded_param_size.numel() for each in trained], _torch.local_part(self.parameter)
        if flat is None or sum(lengths) != len(flat) or flat.dtype == torch.float16:
            raise Abort("FSDP2 holds a partly reduced gradient that cannot be read. Use set_requires_gradient_sync.")
        has_divided = not getattr(self._unit, "force_sum_reduction_for_comms", False)
        factor = (getattr(self._unit, "gradient_divide_factor", None) or _size(self.group)) if has_divided else 1
        part = flat.split(lengths)[next(i for i, each in enumerate(trained) if each is self._own)]
        return self._over_replicas(part.float() * factor)[: own.numel()].view(own.shape).to(own)


class ZeroShard(Shard):
    def __init__(self, parameter: Any) -> None:
        self.parameter, self.shape, self.dim = parameter, torch.Size(parameter.ds_shape), None
        self.group = parameter.ds_process_group or dist.group.WORLD
        self.dtype, self.device, self.divisor = parameter.dtype, parameter.device, _size(self.group)

    @property
    def is_midway(self) -> bool:
        return _private.zero_passes(self.parameter) > 0

    def gradient(self, before: Tensor | None) -> Tensor | None:
        """The first pass of an update overwrites it, and what lies past the parameter's end is never written."""
        if _private.zero_passes(self.parameter) != 1:
            raise Abort("ZeRO-3's gradient is not that of one whole backward pass.")
        now, own = _private.zero_partition(self.parameter), _torch.local_part(self.parameter)
        gradient = now.to(own.device) * self.divisor
        gradient[max(0, self._rows - dist.get_rank(self.group) * len(own)) :] = 0
        return gradient


def shards_in(model: nn.Module) -> dict[int, Shard]:
    """By the ``id`` of each parameter."""
    if not (dist.is_available() and dist.is_initialized()):
        return {}
    units = (unit for module in model.modules() for unit in _private.fsdp_groups(module))
    shards: list[Shard] = [FsdpShard(unit, each) for unit in units for each in unit.fsdp_params]
    shards += [ZeroShard(parameter) for parameter in model.parameters() if hasattr(parameter, "ds_tensor")]
    return {id(shard.parameter): shard for shard in shards}


def trained_forms(model: nn.Module) -> dict[int, Tensor]:
    """By the ``id`` of a gathered parameter, the shard that an optimizer trains in its place."""
    shards = (shard for shard in shards_in(model).values() if isinstance(shard, FsdpShard))
    return {id(shard.gathered): shard.parameter for shard in shards if shard.gathered is not None}


def as_placed(gradient: Tensor, parameter: Tensor) -> Tensor | Unreduced:
    """The local part of a gradient. That of a ``DTensor`` may be placed otherwise than its parameter."""
    if getattr(gradient, "placements", None) == getattr(parameter, "placements", None):
        return _torch.local_part(gradient)
    return Unreduced(gradient, partial(settled, like=parameter))


def settled(gradient: Any, like: Any) -> Tensor:
    """Its local part once it is placed ``like`` that, which is a ``DTensor``, its spec, or None."""
    placed = gradient if like is None else gradient.redistribute(placements=like.placements)
    return _torch.local_part(placed).clone()


def is_partial(gradient: Tensor) -> bool:
    return any(placement.is_partial() for placement in getattr(gradient, "placements", ()))


def place_of(tensor: Any) -> tuple[Hashable, set[int]]:
    """Which shard of it this rank has, and the ranks for which that tells whether they have the same."""
    if hasattr(tensor, "ds_tensor"):
        group = tensor.ds_process_group or dist.group.WORLD
        return dist.get_rank(group), set(dist.get_process_group_ranks(group))
    if not _torch.is_sharded(tensor):
        return None, set()
    pairs = zip(tensor.placements, tensor.device_mesh.get_coordinate() or (), strict=False)
    place = tuple(index for placement, index in pairs if not placement.is_replicate())
    return place, set(tensor.device_mesh.mesh.flatten().tolist())


def _size(group: Any) -> int:
    return 1 if group is None else int(group.size())
