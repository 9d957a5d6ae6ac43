"""Run a script or a module as ``python`` does."""

import builtins
import importlib.machinery
import importlib.util
import io
import os
import pkgutil
import runpy
import shutil
import sys
from dataclasses import dataclass
from types import ModuleType, TracebackType
from typing import Any

_ours = sys.modules["__main__"]
"""Its globals would be emptied once nothing refers to it."""


@dataclass(frozen=True)
class Script:
    name: str
    arguments: list[str]
    is_module: bool

    @classmethod
    def named(cls, name: str, arguments: list[str], *, is_module: bool) -> "Script":
        """Raises ``ValueError``. An installed command such as ``trl`` is a script too."""
        if is_module:
            if name.endswith(".py") and os.path.isfile(name):
                raise ValueError(f"{name!r} is a file. Leave out -m")
            if not _is_a_module(name):
                raise ValueError(f"there is no module named {name!r}")
        elif os.path.basename(name).rstrip("0123456789.") == "python":
            raise ValueError(f"leave out {name!r}: the script runs in the Python that gradguard is installed in")
        elif not os.path.exists(name):
            if (command := shutil.which(name)) is None or not _is_python(command):
                raise ValueError(f"there is no file {name!r}")
            name = command
        elif (importer := pkgutil.get_importer(name)) is not None and importer.find_spec("__main__") is None:
            raise ValueError(f"{name!r} is a folder or an archive without a __main__.py")
        elif importer is None and not os.access(name, os.R_OK):
            raise ValueError(f"{name!r} cannot be read")
        return cls(name, arguments, is_module)

    def run(self) -> None:
        main = sys.modules["__main__"] = ModuleType("__main__")
        vars(main).update(__annotations__={}, __builtins__=builtins)
        flags = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv)]
        flags = flags[:-1] if flags[-1:] == ["-m"] else flags
        sys.orig_argv = [sys.orig_argv[0], *flags, *["-m"] * self.is_module, self.name, *self.arguments]
        sys.argv = ["-m" if self.is_module else self.name, *self.arguments]
        path = os.path.join(os.getcwd(), self.name)
        if self.is_module or pkgutil.get_importer(path) is not None:
            _search_first(os.getcwd() if self.is_module else path)
            run_module = vars(runpy)["_run_module_as_main"]  # the public one gives the module a passing __main__
            return run_module(self.name) if self.is_module else run_module("__main__", False)  # type: ignore[no-any-return]
        _search_first(os.path.dirname(os.path.realpath(path)))
        loader = importlib.machinery.SourceFileLoader("__main__", path)
        vars(main).update(__file__=path, __cached__=None, __loader__=loader)
        with io.open_code(path) as file:
            code = compile(file.read(), path, "exec", dont_inherit=True)
        return exec(code, vars(main))


def _search_first(folder: str) -> None:
    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        sys.path[0] = folder


def _is_a_module(name: str) -> bool:
    """Without importing the packages above it."""
    top, *parts = name.split(".")
    find = importlib.machinery.PathFinder.find_spec
    spec = (find(top, [os.getcwd()]) or importlib.util.find_spec(top)) if top else None
    for part in parts:
        spec = spec and find(part, list(spec.submodule_search_locations or ()))
    return spec is not None


def _is_python(command: str) -> bool:
    with open(command, "rb") as file:
        return b"python" in file.read(256).partition(b"\n")[0]


def show_as_python_would() -> None:
    """An error is on its way out. The script may have a hook of its own for that."""
    hook = sys.excepthook

    def show(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> Any:
        sys.excepthook = hook
        remove_our_frames(error, set())
        return hook(kind, error, error.__traceback__)

    sys.excepthook = show


def remove_our_frames(error: BaseException | None, seen: set[int]) -> None:
    if error is None or id(error) in seen:
        return
    seen.add(id(error))
    entries, entry = list[TracebackType](), error.__traceback__
    while entry is not None:
        code, scope = entry.tb_frame.f_code, entry.tb_frame.f_globals
        if scope is vars(_ours) or scope.get("__name__") == __name__:
            entries.clear()
        elif not str(scope.get("__name__")).startswith("gradguard."):
            entries.append(entry)
        elif code.co_name == "__torch_function__" and entries[-1].tb_frame.f_code.co_name == "handle_torch_function":
            del entries[-2:]  # a function that is written in Python calls the mode, which calls it again
        entry = entry.tb_next
    traceback = None
    for entry in reversed(entries):
        traceback = TracebackType(traceback, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    error.__traceback__ = traceback
    for other in (error.__cause__, error.__context__, *getattr(error, "exceptions", ())):
        remove_our_frames(other, seen)
