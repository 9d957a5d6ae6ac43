"""Small helpers for tensors and for the nested arguments that hold them."""

from collections.abc import Callable, Iterable
from itertools import islice
from math import hypot
from typing import Any

import torch
from torch import Tensor

from gradguard import _torch

_WITHOUT_FLOAT64 = {"mps", "xla"}
_NESTING = (list, tuple, dict)
_SCALARS = frozenset({int, float, bool, type(None)})
_MOST_LOOSE = 1000
"""Items of one list or dict that are searched for a name. A longer one is a data store."""
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_COMPLEX = {torch.float64: torch.complex128, torch.float32: torch.complex64}
_INEXACT = (torch.half, torch.bfloat16, torch.float32, torch.float64, torch.chalf, torch.complex64, torch.complex128)
EPSILON = {dtype: torch.finfo(dtype).eps for dtype in _INEXACT}
"""Machine epsilon of each dtype that can carry a gradient. Packed and 8-bit dtypes are absent, and so left alone."""


def is_coarse(epsilon: float) -> bool:
    """Whether this is the rounding of 16 bits or TF32."""
    return epsilon > EPSILON[torch.float32]


def rms(values: Iterable[float]) -> float:
    listed = list(values)
    return float(hypot(*listed) / len(listed) ** 0.5) if listed else 0.0


def widening(dtype: torch.dtype | None) -> dict[torch.dtype, torch.dtype]:
    """Map each dtype that is coarser than ``dtype`` to the one that replaces it."""
    if dtype is None:
        return {}
    return {d: _COMPLEX[dtype] if d.is_complex else dtype for d in _INEXACT if EPSILON[d] > EPSILON[dtype]}


def widest_dtype(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type in _WITHOUT_FLOAT64 else torch.float64


def tensors_in(value: Any) -> list[Tensor]:
    """The tensors in nested lists, tuples and dicts. Faster than a pytree, which matters once per operation."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, dict):
        value = value.values()
    elif not isinstance(value, _NESTING):
        return []
    found = []
    for item in value:
        if type(item) in _SCALARS:  # asking whether something else is a tensor is slow
            continue
        if isinstance(item, Tensor):
            found.append(item)
        elif isinstance(item, _NESTING):
            found += tensors_in(item)
    return found


def named_tensors(root: torch.nn.Module) -> dict[str, Tensor]:
    """Parameters, buffers, and the leaves that require a gradient among the modules' plain attributes."""
    named: dict[str, Tensor] = dict([*root.named_parameters(), *root.named_buffers()])
    known = set(map(id, named.values()))
    for prefix, module in root.named_modules():
        for name, value in vars(module).items():
            items = value.items() if type(value) is dict else enumerate(value) if type(value) in (list, tuple) else ()
            for key, item in [(name, value), *((f"{name}.{key}", item) for key, item in islice(items, _MOST_LOOSE))]:
                if isinstance(item, Tensor) and item.requires_grad and item.is_leaf and id(item) not in known:
                    known.add(id(item))
                    named[f"{prefix}.{key}".lstrip(".")] = item
    return named


def map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    kind = type(value)
    if kind is tuple or kind is list:
        return kind([item if type(item) in _SCALARS else map_tensors(change, item) for item in value])
    if kind is dict:
        return {key: map_tensors(change, item) for key, item in value.items()}
    if isinstance(value, tuple) and tensors_in(value):
        items = [map_tensors(change, item) for item in value]
        return kind(*items) if hasattr(value, "_fields") else kind(items)
    return value


def at_least_float32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def real_entries(tensor: Tensor) -> Tensor:
    """A flat, dense, real form of ``tensor``, in at least float32."""
    tensor = plain_part(tensor)
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    tensor = tensor if tensor.element_size() >= 4 else tensor.float()
    return tensor if tensor.dim() == 1 else tensor.reshape(-1)


def is_strided(tensor: Tensor) -> bool:
    """Whether ``tensor`` is one block of memory, and not sparse, nested or a wrapper around others."""
    wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return tensor.layout == torch.strided and not (wrapper or tensor.is_nested)


def is_plain(tensor: Tensor) -> bool:
    """Whether ``tensor`` is dense and has values of its own: not lazy, sharded, nested or a quantised wrapper."""
    return not torch.nn.parameter.is_lazy(tensor) and is_strided(tensor) and not (tensor.is_meta or tensor.is_quantized)


def plain_part(tensor: Tensor) -> Tensor:
    """The tensor in which a wrapper subclass keeps its values as they are. Any other tensor is its own."""
    if type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__:
        return tensor
    if type(tensor).__name__ == "DTensor":
        return plain_part(_torch.local_part(tensor))
    alike = (t for t in tensors_in(vars(tensor)) if (t.shape, t.dtype) == (tensor.shape, tensor.dtype))
    return tensor if (inner := next(alike, None)) is None else plain_part(inner)


def is_freed(tensor: Tensor) -> bool:
    """Reversible networks give back the memory of a tensor that still exists. Reading it would crash the process."""
    return is_strided(tensor) and tensor.numel() > 0 and not tensor.untyped_storage().nbytes()


def is_dense(tensor: Tensor) -> bool:
    """Whether it is plain, and of a dtype that can carry a gradient."""
    return tensor.dtype in EPSILON and is_plain(tensor)


def is_quantised(tensor: Tensor) -> bool:
    """Whether this is a wrapper that keeps its values as integers or 8-bit floats, where no small shift shows."""
    inner = [] if is_strided(tensor) else tensors_in(vars(tensor))
    return bool(inner) and max(inner, key=Tensor.numel).dtype not in EPSILON


def storage_address(tensor: Tensor) -> int:
    """Zero for tensors that have no plain storage."""
    try:
        return tensor.untyped_storage().data_ptr()
    except (RuntimeError, NotImplementedError):
        return 0


def to_floats(scalars: Iterable[Tensor]) -> list[float]:
    """Read many scalars with one transfer from each device."""
    values = list(scalars)
    devices = [value.device for value in values]
    read = {
        device: iter(torch.stack([v for v, on in zip(values, devices, strict=True) if on == device]).tolist())
        for device in set(devices)
    }
    return [next(read[device]) for device in devices]


def norms(tensors: Iterable[Tensor]) -> list[float]:
    return to_floats(torch.linalg.vector_norm(real_entries(tensor)) for tensor in tensors)


def same_bits(first: Tensor, second: Tensor) -> bool:
    if (first.shape, first.dtype, first.device) != (second.shape, second.dtype, second.device):
        return False
    return torch.equal(_bits(first), _bits(second))


def differ_in_bits(first: Tensor, second: Tensor) -> Tensor:
    """For tensors of one shape and dtype. The answer stays on their device."""
    return (_bits(first) != _bits(second)).any()


def _bits(tensor: Tensor) -> Tensor:
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    return tensor.resolve_neg().view(_INTEGERS[tensor.element_size()]) if tensor.is_floating_point() else tensor


def cast_as_laid_out(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A copy with the same strides: misreading them is one of the faults that we look for."""
    if tensor.layout != torch.strided or tensor.is_conj():
        return tensor.to(dtype, copy=True)
    whole = tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.element_size(),), (1,), 0)
    return whole.to(dtype, copy=True).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def overwrite(target: Tensor, source: Tensor) -> None:
    """Copy values without autograd's knowledge, also into an expanded tensor."""
    target = target.data
    for dim, stride in enumerate(target.stride()):
        if stride == 0 and target.shape[dim] > 1:
            target, source = target.narrow(dim, 0, 1), source.narrow(dim, 0, 1)
    target.copy_(source)
