"""Wrap a function for a whole script, which may read its signature, as a parser of command lines does."""

import functools
from collections.abc import Callable
from typing import Any

from gradguard.guard.patches import Patches


class _Wrapping:
    def __init__(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        self._owner, self._name, self._original = owner, name, getattr(owner, name)
        self._wrapper: Callable[..., Any] | None = wrapper

        @functools.wraps(self._original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            if self._wrapper is None:
                return self._original(*args, **kwargs)
            return self._wrapper(self._original, *args, **kwargs)

        self._wrapped = wrapped
        setattr(owner, name, wrapped)

    def remove(self) -> None:
        self._wrapper = None
        if vars(self._owner).get(self._name) is self._wrapped:
            setattr(self._owner, self._name, self._original)


class LastingPatches(Patches):
    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        self.keep(_Wrapping(owner, name, wrapper))
