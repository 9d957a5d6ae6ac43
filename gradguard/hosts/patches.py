"""Wrap a method on one object for a while."""

from collections.abc import Callable
from typing import Any

_ABSENT = object()


class _Patch:
    def __init__(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        self.owner, self.name, self.wrapper, self.active = owner, name, wrapper, True
        self.previous, self.original = vars(owner).get(name, _ABSENT), getattr(owner, name)
        vars(owner)[name] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.wrapper(self.original, *args, **kwargs) if self.active else self.original(*args, **kwargs)

    def remove(self) -> None:
        """Two guards may wrap one method and finish in either order, so the last one to finish clears up."""
        self.active, attributes = False, vars(self.owner)
        while isinstance(top := attributes.get(self.name), _Patch) and not top.active:
            if top.previous is _ABSENT:
                del attributes[self.name]
            else:
                attributes[self.name] = top.previous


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
