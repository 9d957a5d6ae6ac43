"""Act when the script imports a package, and never sooner: it may first set the environment that the package reads."""

import importlib.util
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Around = Callable[[], AbstractContextManager[Any]]


class ImportHooks:
    def __init__(self) -> None:
        self._hooks: dict[str, list[Around]] = {}
        self._searching = threading.local()
        sys.meta_path.insert(0, self)

    def around(self, name: str, hook: Around) -> None:
        """The module's code runs inside ``hook()``. If it has already run, nothing does."""
        if name in sys.modules:
            with hook():
                return
        self._hooks.setdefault(name, []).append(hook)

    def remove(self) -> None:
        self._hooks.clear()
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._hooks or getattr(self._searching, "name", None) == name:
            return None
        self._searching.name = name
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching.name = None
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, self._hooks)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any, hooks: dict[str, list[Around]]) -> None:
        self._loader, self._hooks = loader, hooks

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        with ExitStack() as hooks:
            for hook in self._hooks.pop(module.__name__, ()):
                hooks.enter_context(hook())
            self._loader.exec_module(module)
