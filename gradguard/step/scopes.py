"""Follow the user's code to the globals, and the attributes of modules and classes, that it names.

A library's code is not read, and a name that no code spells is not looked at.
"""

import ctypes
import functools
import sys
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from gradguard.step.contents import Native, layout_of
from gradguard.step.names import Names, is_users, names_in
from gradguard.step.reach import ATOMS, Reach
from gradguard.step.variables import Owner, Variable, namespace_of, path_of

Code = tuple[CodeType, dict[str, Any]]
"""With its globals."""
MOST_FUNCTIONS = 500
"""That are read, nearest first. A library in a checkout looks like the user's code, and leads everywhere."""
FUNCTIONS_ON_A_GUESS, OBJECTS_ON_A_GUESS = 100, 2000
_SPECIAL = "call enter exit getattr setattr getitem setitem iter next len iadd torch_function torch_dispatch"
CALLED_UNNAMED = {"forward", "backward", "setup_context", "training_step", *(f"__{n}__" for n in _SPECIAL.split())}
"""The methods that Python, PyTorch or a trainer calls in a step."""
_CONSTRUCTORS = ("__init__", "__new__", "__post_init__")
_CACHED = type(functools.cache(abs))


class Scopes:
    """It must ``meet`` each object that a ``Reach`` finds."""

    def __init__(self, packages: Collection[str] = ()) -> None:
        """``packages`` hold the user's code even if they are installed."""
        self._packages = packages
        self.variables: dict[tuple[int, str], Variable] = {}
        """By the ``id`` of the owner, and the name."""
        self.functions: dict[int, FunctionType] = {}
        self.by_name: defaultdict[str, list[FunctionType]] = defaultdict(list)
        """The functions that modules and classes hold."""
        self.definitions: list[Variable] = []
        """Where they hold them."""
        self.owners: dict[int, Owner] = {}
        """The modules and classes whose attributes the code may name."""
        self._kinds: set[type] = set()
        self._looked_up: set[tuple[int, str]] = set()
        self._attributes, self._assigned, self._new = set(CALLED_UNNAMED), set[str](), set[str]()
        self._guesses: deque[tuple[type, str]] = deque()
        self._most = MOST_FUNCTIONS
        self._found: list[tuple[str, Any]] = []

    def meet(self, value: Any) -> None:
        kind = type(value)
        if kind is FunctionType:
            self._read(value)
        elif kind is MethodType or kind is _CACHED:
            functions = functions_in(value.__func__ if kind is MethodType else value)
            self._found += [(function.__qualname__, function) for function in functions]
        elif issubclass(kind, type):
            self._enter_class(value)
        elif issubclass(kind, ModuleType):
            self._enter_module(value)
        elif kind not in self._kinds:
            self._kinds.add(kind)
            self._guesses += [(base, name) for base in self._enter_class(kind) for name in _methods(base)]

    def extend(self, reach: Reach) -> None:
        """Add what the code that has been met names, and what the code behind that names."""
        while found := self._take_found():
            reach.add(found)

    def guess(self, reach: Reach) -> None:
        """A library may call any method of an object in reach, and so may ``getattr``. Most never run in a step."""
        most_objects = reach.most_objects
        self._most = min(MOST_FUNCTIONS, len(self.functions) + FUNCTIONS_ON_A_GUESS)
        reach.most_objects = min(most_objects, len(reach.objects) + OBJECTS_ON_A_GUESS)
        while self._guesses and len(self.functions) < self._most:
            for _ in range(len(self._guesses)):
                self._look_up(*self._guesses.popleft())
            self.extend(reach)
        self._most, reach.most_objects = MOST_FUNCTIONS, most_objects

    def _take_found(self) -> list[tuple[str, Any]]:
        for owner in list(self.owners.values()):
            named = [name for name in list(namespace_of(owner)) if name in self._attributes or name in self._assigned]
            for name in (*named, *sorted(self._new)):
                self._look_up(owner, name, assigned=name in self._assigned)
        found, self._found = self._found, []
        return found

    def _read(self, function: FunctionType) -> None:
        scope = function.__globals__
        if id(function) in self.functions or len(self.functions) >= self._most or not is_users(scope, self._packages):
            return
        self.functions[id(function)], names = function, names_in(function.__code__)
        self._attributes |= names.attributes
        self._assigned |= {name for name in names.assigned_attributes if not name.startswith("__")}
        self._new |= names.new_attributes & self._assigned
        for name in sorted(names.globals):
            self._look_up(scope, name, assigned=name in names.assigned_globals)
        for module in _imported(names, scope):
            self._enter_module(module)

    def _enter_module(self, module: ModuleType) -> None:
        scope = object.__getattribute__(module, "__dict__")  # a lazy module would load itself
        if is_users(scope, self._packages):
            self.owners[id(scope)] = scope

    def _enter_class(self, kind: type) -> list[type]:
        bases = list(users_classes(kind, self._packages))
        self.owners.update((id(base), base) for base in bases)
        return bases

    def _look_up(self, owner: Owner, name: str, *, assigned: bool = False) -> None:
        key, namespace = (id(owner), name), namespace_of(owner)
        if assigned:
            self._variable(owner, name).is_assigned = True
        if key in self._looked_up or name not in namespace:
            return
        self._looked_up.add(key)
        value = namespace[name]
        if functions := functions_in(value):
            self.by_name[name] += functions
            self.definitions.append(Variable(owner, name))
            for function in functions:
                if name == "backward" and _knows_of_checks(function):
                    self._read(function)
                else:
                    self._found.append((path_of(owner, name), function))
        elif issubclass(type(value), type):
            for base in self._enter_class(value):
                for constructor in _CONSTRUCTORS:
                    self._look_up(base, constructor)
            self._found.append((path_of(owner, name), value))
        elif issubclass(type(value), ModuleType):
            self._found.append((path_of(owner, name), value))
        elif type(value) not in ATOMS and not name.startswith("__") and not _is_machine_code(value):
            self._variable(owner, name)

    def _variable(self, owner: Owner, name: str) -> Variable:
        if (key := (id(owner), name)) not in self.variables:
            self.variables[key] = Variable(owner, name)
            self._found.append((path_of(owner, name), self.variables[key]))
        return self.variables[key]

    def called_by(self, roots: Iterable[Code], methods: Iterable[tuple[str, FunctionType]] = ()) -> Iterator[Code]:
        """The user's code among these, and what it may call by name, also among further ``methods``."""
        others = defaultdict[str, list[FunctionType]](list)
        for name, method in methods:
            others[name].append(method)
        pending, seen = list(roots), set[tuple[int, int]]()
        while pending:
            code, scope = pending.pop()
            if (id(code), id(scope)) not in seen and is_users(scope, self._packages):
                seen.add((id(code), id(scope)))
                yield code, scope
                names = names_in(code)
                called = [f for name in names.globals for f in functions_in(scope.get(name))]
                called += [f for name in names.attributes for by in (self.by_name, others) for f in by.get(name, ())]
                pending += [(function.__code__, function.__globals__) for function in called]

    def methods_of(self, kinds: Iterable[type]) -> list[tuple[str, FunctionType]]:
        bases = {base for kind in set(kinds) for base in users_classes(kind, self._packages)}
        return [(name, f) for base in bases for name in _methods(base) for f in functions_in(vars(base)[name])]


def _knows_of_checks(backward: FunctionType) -> bool:
    """It decides for itself what a check may do to its closure, and no loss depends on that. Its globals count."""
    names = names_in(backward.__code__)
    return "is_checking" in names.globals or "is_checking" in names.attributes


def _methods(kind: type) -> list[str]:
    return [name for name, value in list(vars(kind).items()) if name not in _CONSTRUCTORS and functions_in(value)]


def users_classes(kind: type, packages: Collection[str]) -> Iterator[type]:
    for base in kind.__mro__:
        module = sys.modules.get(str(base.__module__))
        is_immutable = base.__flags__ & (1 << 8)
        if not is_immutable and (module is None or is_users(vars(module), packages)):
            yield base


def functions_in(value: Any) -> list[FunctionType]:
    """A function, with those that it wraps, or the ones behind a method, a property or a cache."""
    kind = type(value)
    if kind is FunctionType:
        return [value, *functions_in(vars(value).get("__wrapped__"))]
    if kind in (staticmethod, classmethod):
        return functions_in(value.__func__)
    if kind is property:
        return [function for part in (value.fget, value.fset, value.fdel) for function in functions_in(part)]
    if kind in (functools.cached_property, functools.partialmethod):
        return functions_in(value.func)
    return functions_in(value.__wrapped__) if kind is _CACHED else []


def _is_machine_code(value: Any) -> bool:
    """A shared library or a compiler's dispatcher. What Python shows of it must stay in step with what it does not."""
    return issubclass(type(value), ctypes.CDLL) or (callable(value) and isinstance(layout_of(value), Native))


def _imported(names: Names, scope: dict[str, Any]) -> list[ModuleType]:
    """By statements inside a function, relative or not."""
    parts = str(scope.get("__package__") or "").split(".")
    bases = [parts[:depth] for depth in range(len(parts) + 1)]
    paths = [".".join(filter(None, [*base, name])) for name in names.imports for base in bases]
    paths += [name.partition(".")[0] for name in names.imports]
    return [module for path in paths if isinstance(module := sys.modules.get(path), ModuleType)]
