"""Wrap a method on one object or class for a while, from any thread."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

Wrapper = Callable[..., Any]

LOCK = threading.RLock()
"""Held while anything of the whole process is changed. A finalizer may want it in the thread that has it."""
_ABSENT = object()


class _Patch:
    """Stands in for a method once, however many wrappers that has."""

    def __init__(self, owner: Any, name: str) -> None:
        self.owner, self.__name__ = owner, name
        self.previous, self.original = vars(owner).get(name, _ABSENT), getattr(owner, name)
        self.wrappers: dict[object, Wrapper] = {}

    def __eq__(self, other: object) -> bool:
        """PyTorch's functions announce themselves to a function mode by their global name."""
        return bool(unpatched(self) == unpatched(other))

    def __hash__(self) -> int:
        return hash(unpatched(self))

    def __get__(self, instance: Any, kind: type | None = None) -> Any:
        return self if instance is None else partial(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call, wrappers = self.original, self.wrappers
        if not wrappers and isinstance(now := vars(self.owner).get(self.__name__), _Patch):
            wrappers = now.wrappers if now.previous is self.previous else {}  # it was bound before it was set anew
        for wrapper in wrappers.copy().values():
            call = partial(wrapper, call)
        return call(*args, **kwargs)


class _Wrapping:
    def __init__(self, owner: Any, name: str, wrapper: Wrapper) -> None:
        with LOCK:
            found = vars(owner).get(name)
            self._patch = found if isinstance(found, _Patch) and found.owner is owner else _Patch(owner, name)
            self._patch.wrappers[self] = wrapper
            _set(owner, name, self._patch)

    def remove(self) -> None:
        """Under someone else's patch ours has to stay, and only passes calls on."""
        patch = self._patch
        with LOCK:
            patch.wrappers.pop(self, None)
            if not patch.wrappers and vars(patch.owner).get(patch.__name__) is patch:
                _set(patch.owner, patch.__name__, patch.previous)


def _set(owner: Any, name: str, value: Any) -> None:
    """An instance's own ``__setattr__`` is passed by."""
    if isinstance(owner, type):
        delattr(owner, name) if value is _ABSENT else setattr(owner, name, value)
    elif value is _ABSENT:
        del vars(owner)[name]
    else:
        vars(owner)[name] = value


def unpatched(method: Any) -> Any:
    return unpatched(method.original) if isinstance(method, _Patch) else method


class Patches:
    def __init__(self) -> None:
        self._handles: list[Any] = []

    def wrap(self, owner: Any, name: str, wrapper: Wrapper) -> None:
        """``wrapper`` gets the original method, then the call's arguments."""
        self._handles.append(_Wrapping(owner, name, wrapper))

    def wrap_in_this_thread(self, owner: Any, name: str, wrapper: Wrapper) -> None:
        """For a class or a module, which other threads go on using."""
        thread = threading.get_ident()

        def here(original: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs) if threading.get_ident() == thread else original(*args, **kwargs)

        self.wrap(owner, name, here)

    def silence(self, owner: Any, name: str) -> None:
        self.wrap(owner, name, lambda original, *args, **kwargs: None)

    def keep(self, handle: Any) -> None:
        """Also remove this hook handle at the end."""
        self._handles.append(handle)

    def remove(self) -> None:
        with LOCK:
            while self._handles:
                self._handles.pop().remove()
