"""Extensions with a backward in C++. No mode sees their Python bindings, so those are replaced during a replay."""

import gc
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from types import BuiltinFunctionType, CellType, FunctionType, ModuleType
from typing import Any

from gradguard import _patches
from gradguard.tensors import tensors_in

Binding = tuple[Any, Any]
"""A namespace and a key."""

operators: set[Any] = set()
"""The functions in ``torch.ops`` that have been seen to make a node in C++."""


class _Variable:
    """A closure's variable, as a namespace with one entry."""

    def __init__(self, cell: CellType) -> None:
        self._cell = cell

    def __getitem__(self, key: Any) -> Any:
        return next(iter(gc.get_referents(self._cell)), None)  # it may be empty

    def __setitem__(self, key: Any, value: Any) -> None:
        self._cell.cell_contents = value

    get = __getitem__


def makes_cpp_node(result: Any) -> bool:
    return any(tensor.grad_fn is not None and "CppNode" in tensor.grad_fn.name() for tensor in tensors_in(result))


def is_binding(value: Any) -> bool:
    """Whether this is a function that pybind11 has made for an extension."""
    if type(value) is not BuiltinFunctionType:
        return False
    record = type(value.__self__).__name__
    return record.startswith(("PyCapsule", "pybind11")) and str(value.__module__).partition(".")[0] != "torch"


def bindings_in(containers: Iterable[Any], names: Collection[str]) -> list[Binding]:
    """Every ``op = MyFunction.apply``, and each extension's function under one of these ``names``.

    They are looked for among the globals of all modules, also of those built on the fly, and in the step's own state.
    The closures of the functions there are searched too.
    """
    scopes: list[Any] = [*(getattr(module, "__dict__", None) for module in list(sys.modules.values())), *containers]
    scopes += [scope.get(name) for scope in scopes if type(scope) is dict for name in names]
    scopes += [vars(scope) for scope in scopes if type(scope) is ModuleType and scope.__name__ not in sys.modules]
    items: list[Any] = [(scope, *item) for scope in scopes if type(scope) is dict for item in list(dict.items(scope))]
    functions = (value for value in (*scopes, *(value for _, _, value in items)) if type(value) is FunctionType)
    variables = {id(cell): _Variable(cell) for function in functions for cell in function.__closure__ or ()}
    items += [(variable, None, variable.get(None)) for variable in variables.values()]
    found = ((scope, key) for scope, key, v in items if _patches.is_bound_apply(v) or (is_binding(v) and key in names))
    return list({(id(scope), key): (scope, key) for scope, key in found}.values())


@contextmanager
def intercepting_bindings(handler: Callable[..., Any], bindings: Iterable[Binding]) -> Iterator[None]:
    """Send this thread's calls to ``handler(function, args, kwargs)``."""

    def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return handler(function, args, kwargs) if is_ours() else function(*args, **kwargs)

    bound = [(scope, key, scope[key]) for scope, key in bindings if is_binding(scope.get(key))]
    with _patches.marking_thread("bindings") as is_ours:
        try:
            for scope, key, function in bound:
                scope[key] = partial(call, function)
            yield
        finally:
            for scope, key, function in bound:
                scope[key] = function
