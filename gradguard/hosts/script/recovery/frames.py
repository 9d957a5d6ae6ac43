"""Where in the script a call was made, and how to make it again from there."""

import builtins
import sys
import weakref
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from types import CodeType, FrameType, FunctionType, SimpleNamespace
from typing import Any, NamedTuple

from torch import nn
from torch.distributions import Distribution

from gradguard.replay.sites import is_users

_FUNCTION = 1
"""The flag of code whose variables are no dictionary."""


class Line(NamedTuple):
    file: str
    number: int
    method: str = "call"
    owner: Callable[[], Any] = type(None)
    """Gives the ``self`` of that method."""


Place = tuple[Line, ...]
"""Innermost first."""


def frames_from(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        if not str(frame.f_globals.get("__name__")).startswith("gradguard."):
            yield frame
        frame = frame.f_back


def variables_of(frame: FrameType) -> dict[str, Any]:
    """Before Python 3.13, a frame keeps what it has shown, even after the function has deleted it."""
    shown = frame.f_locals
    variables = dict(shown)
    is_only_ours = sys.getrefcount(shown) <= 3 and sys.gettrace() is None  # the function may have called locals()
    if type(shown) is dict and frame.f_code.co_flags & _FUNCTION and is_only_ours:
        code = frame.f_code
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            shown.pop(name, None)
    return variables


def place_of(frame: FrameType) -> Place:
    """All that a ``Locator`` reads: the frames up to the user's own, and that of the nearest module."""
    lines, has_users = list[Line](), False
    for each in frames_from(frame):
        code = each.f_code
        owner = variables_of(each).get("self") if code.co_varnames[:1] == ("self",) else None
        where, kind = (code.co_filename, each.f_lineno or 0), type(owner)
        if issubclass(kind, nn.Module):
            return (*lines, Line(*where, owner=weakref.ref(owner)), *(() if has_users else _nearest_users(each)))
        if not has_users and issubclass(kind, Distribution):
            lines.append(Line(*where, code.co_name, partial(SimpleNamespace, has_rsample=kind.has_rsample)))
        elif not has_users:
            lines.append(Line(*where))
        has_users |= is_users(code.co_filename)
    return tuple(lines)


def _nearest_users(frame: FrameType) -> Place:
    found = (each for each in frames_from(frame) if is_users(each.f_code.co_filename))
    return next(((Line(each.f_code.co_filename, each.f_lineno or 0),) for each in found), ())


def call_from(place: Place, call: Callable[[], Any]) -> Any:
    """Under frames that bear those lines, so that a culprit or a cut is placed as in any other step."""
    for line in place:
        call = partial(_frame_at(line.file, line.number, line.method), line.owner(), call)
    return call()


_PASS_ON: CodeType = (lambda self, call: call()).__code__


@lru_cache(maxsize=4096)
def _frame_at(file: str, number: int, method: str) -> Callable[..., Any]:
    scope = {"__name__": file, "__builtins__": builtins}  # native code imports through those
    return FunctionType(_PASS_ON.replace(co_filename=file, co_firstlineno=number, co_name=method), scope)
