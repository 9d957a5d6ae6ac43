"""Errors for wrong options, shared by the callback and the stand-alone checks."""

import functools
import inspect
from collections.abc import Callable, Collection, Iterable
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Any, ParamSpec

from torch import nn

P = ParamSpec("P")


def listed(value: Any) -> tuple[Any, ...]:
    """One item may be given without a list around it."""
    if value is None:
        return ()
    return tuple(value) if isinstance(value, Iterable) and not isinstance(value, str | nn.Module) else (value,)


def matches(name: str, glob: str) -> bool:
    return name == glob or fnmatchcase(name, glob)


def suggesting_options(function: Callable[P, None]) -> Callable[P, None]:
    """Answer a misspelt keyword with the closest one."""
    known = list(inspect.signature(function).parameters)

    @functools.wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> None:
        for name in kwargs.keys() - known:
            raise TypeError(
                f"there is no option {name!r}. Did you mean {get_close_matches(name, known[1:], 1, 0)[0]!r}?"
            )
        function(*args, **kwargs)

    return checked


def require_choice(option: str, value: Any, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        close = get_close_matches(str(value).lower(), choices, n=1)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        raise ValueError(f"{option} must be one of {', '.join(map(repr, choices))}, but got {value!r}.{hint}")


def require_match(option: str, glob: str, names: Collection[str], noun: str, hint: str = "") -> None:
    if not any(matches(name, glob) for name in names):
        if any(name.startswith(glob + ".") for name in names):
            hint += f" For everything inside that module, write {glob + '.*'!r}."
        close = ", ".join(map(repr, get_close_matches(glob.replace("*", ""), names, n=3, cutoff=0)))
        raise ValueError(f"{option}: {glob!r} matches no {noun}.{hint} The closest names are {close or 'none'}.")
