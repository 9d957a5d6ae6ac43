"""Batches of any structure, as the plain containers and tensors that ``torch.load(weights_only=True)`` accepts."""

import sys
from collections import OrderedDict
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

_SEQUENCES = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
_DEEPEST = 32


def encode(value: Any, depth: int = 0) -> Any:
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if isinstance(value, Tensor):  # a clone, or a slice would bring its whole data set along
        return value.detach().to("cpu", copy=True).requires_grad_(value.requires_grad)
    if kind is bytes:
        return {"kind": "bytes", "hex": value.hex()}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcUS":
        array = np.asarray(value)
        raw = torch.from_numpy(np.frombuffer(bytearray(array.tobytes()), np.uint8))
        return {
            "kind": "array",
            "dtype": array.dtype.str,
            "shape": list(array.shape),
            "bytes": raw,
            "scalar": array is not value and not array.shape,
        }
    node: dict[str, Any] = {"kind": "object", "type": [kind.__module__, kind.__qualname__]}
    if depth >= _DEEPEST or callable(value):
        return {**node, "kind": "omitted"}
    if isinstance(value, dict):
        node["pairs"] = [[encode(key, depth + 1), encode(item, depth + 1)] for key, item in value.items()]
    elif isinstance(value, list | tuple | set | frozenset):
        node["items"] = [encode(item, depth + 1) for item in value]
    slots = [name for base in kind.__mro__ for name in vars(base).get("__slots__", ()) if not name.startswith("__")]
    fields = {
        **getattr(value, "__dict__", {}),
        **{name: getattr(value, name) for name in slots if hasattr(value, name)},
    }
    if not fields and len(node) == 2:
        return {**node, "kind": "omitted"}
    return {**node, "fields": {name: encode(item, depth + 1) for name, item in fields.items()}}


def decode(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    if node["kind"] == "bytes":
        return bytes.fromhex(node["hex"])
    if node["kind"] == "array":
        array = node["bytes"].numpy().view(node["dtype"]).reshape(node["shape"])
        return array[()] if node["scalar"] else array
    if node["kind"] == "omitted":
        return None
    value = _rebuild(node)
    for name, item in node["fields"].items():
        if hasattr(value, "__dict__"):
            vars(value)[name] = decode(item)
        elif hasattr(type(value), name):
            object.__setattr__(value, name, decode(item))
    return value


def _rebuild(node: dict[str, Any]) -> Any:
    cls = _loaded_class(*node["type"])
    if "pairs" in node:
        cls = cls if cls and issubclass(cls, dict) else dict
        mapping = cls.__new__(cls)
        for key, item in node["pairs"]:
            (OrderedDict if isinstance(mapping, OrderedDict) else dict).__setitem__(mapping, decode(key), decode(item))
        return mapping
    if "items" in node:
        items = [decode(item) for item in node["items"]]
        if cls and issubclass(cls, tuple):
            return tuple.__new__(cls, items)
        return _SEQUENCES.get(node["type"][1], list)(items)
    return object.__new__(cls) if cls else SimpleNamespace()


def _loaded_class(module: str, name: str) -> Any:
    """Nothing is imported and no constructor runs, so a folder cannot make us execute code of its choice."""
    if module.partition(".")[0] in sys.stdlib_module_names and name not in ("OrderedDict", "UserDict"):
        return None
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = vars(found).get(part) if hasattr(found, "__dict__") else None
    return found if isinstance(found, type) and not hasattr(found, "__del__") else None
