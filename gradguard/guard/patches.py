"""Wrap a method on one object or class for a while."""

from collections.abc import Callable
from functools import partial
from typing import Any

_ABSENT = object()


class _Patch:
    def __init__(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        self.owner, self.name, self.wrapper, self.active = owner, name, wrapper, True
        self.previous, self.original = vars(owner).get(name, _ABSENT), getattr(owner, name)
        self.__name__ = name
        _set(owner, name, self)

    def __eq__(self, other: object) -> bool:
        """PyTorch's functions announce themselves to a function mode by their global name."""
        return bool(unpatched(self) == unpatched(other))

    def __hash__(self) -> int:
        return hash(unpatched(self))

    def __get__(self, instance: Any, kind: type | None = None) -> Any:
        return self if instance is None else partial(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.wrapper(self.original, *args, **kwargs) if self.active else self.original(*args, **kwargs)

    def remove(self) -> None:
        """Two guards may wrap one method and finish in either order, so the last one to finish clears up."""
        self.active, attributes = False, vars(self.owner)
        while isinstance(top := attributes.get(self.name), _Patch) and not top.active:
            _set(self.owner, self.name, top.previous)


def _set(owner: Any, name: str, value: Any) -> None:
    """An instance's own ``__setattr__`` is passed by. On a class, only a method of its own can be wrapped."""
    if isinstance(owner, type):
        setattr(owner, name, value)
    elif value is _ABSENT:
        del vars(owner)[name]
    else:
        vars(owner)[name] = value


def unpatched(method: Any) -> Any:
    return unpatched(method.original) if isinstance(method, _Patch) else method


class Patches:
    def __init__(self) -> None:
        self._handles: list[Any] = []

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """``wrapper`` gets the original method, then the call's arguments."""
        self._handles.append(_Patch(owner, name, wrapper))

    def silence(self, owner: Any, name: str) -> None:
        self.wrap(owner, name, lambda original, *args, **kwargs: None)

    def keep(self, handle: Any) -> None:
        """Also remove this hook handle at the end."""
        self._handles.append(handle)

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()
