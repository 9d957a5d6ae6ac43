"""The user's declarations of gradients that differ on purpose."""

import os
import pkgutil
import re
from collections.abc import Iterable, Mapping
from typing import Any, get_args

import torch
from torch import nn

from gradguard.arguments import matches, require_choice, require_match
from gradguard.report import Kind, Site

AllowEntry = str | type[nn.Module] | type[torch.autograd.Function]
_CALL_SITE = re.compile(r".+:\d+")
_PROBLEM = "problem:"


class Allowances:
    def __init__(self, entries: Iterable[Any] = ()) -> None:
        entries = self.entries = list(entries)
        for entry in entries:
            if not (isinstance(entry, str) or _is_allowable(entry)):
                raise TypeError(
                    "allow takes module-name globs, 'file.py:line' call sites, "
                    "and Module or autograd.Function classes, "
                    f"but got {entry!r}"
                )
        texts = [entry for entry in entries if isinstance(entry, str) and not entry.startswith(_PROBLEM)]
        self.problems = [entry.removeprefix(_PROBLEM).strip() for entry in entries if str(entry).startswith(_PROBLEM)]
        for kind in self.problems:
            require_choice(f"in allow, what follows {_PROBLEM!r}", kind, get_args(Kind))
        self._globs = [text for text in texts if not _CALL_SITE.fullmatch(text)]
        self._lines = [os.path.normpath(text) for text in texts if _CALL_SITE.fullmatch(text)]
        self._classes = tuple(entry for entry in entries if isinstance(entry, type))

    @property
    def names_code(self) -> bool:
        return bool(self._globs or self._lines or self._classes)

    def require_matches(self, root: nn.Module) -> None:
        """A text that names no module may be the dotted path of a class."""
        names = [name for name, _ in root.named_modules()]
        for glob in (glob for glob in self._globs if not any(matches(name, glob) for name in names)):
            found, hint = _class_at(glob)
            if found is None:
                require_match("allow", glob, names, "module", hint)
            elif found not in self._classes:
                self._classes += (found,)

    def cover(self, site: Site, modules: Mapping[str, nn.Module], function: Any = None, applied_at: str = "") -> bool:
        if isinstance(function, type) and issubclass(function, self._classes):
            return True
        for location in (site.location, applied_at):
            if any(location == line or location.endswith(os.sep + line) for line in self._lines):
                return True
        parts = site.module.split(".")
        enclosing = [".".join(parts[: depth + 1]) for depth in range(len(parts))]
        return isinstance(modules.get(""), self._classes) or any(
            isinstance(modules.get(name), self._classes) or any(matches(name, glob) for glob in self._globs)
            for name in enclosing
        )


def _is_allowable(entry: Any) -> bool:
    return isinstance(entry, type) and issubclass(entry, nn.Module | torch.autograd.Function)


def _class_at(path: str) -> tuple[type | None, str]:
    """The class, or what to say about it."""
    if not re.fullmatch(r"\w+([.:]\w+)+", path):
        return None, ""
    try:
        found = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        return None, f" Nor is it the path of a class ({error})."
    return (found, "") if _is_allowable(found) else (None, " Nor is it a Module or autograd.Function class.")


def entry_for(site: Site, function: Any = None) -> str:
    """The source text of the narrowest entry that would cover ``site``."""
    if isinstance(function, type) and site.operation == f"{function.__name__}.backward":
        return function.__name__
    return f'"{os.path.basename(site.location)}"'


def entry_for_problem(kind: Kind) -> str:
    return f'"{_PROBLEM}{kind}"'
