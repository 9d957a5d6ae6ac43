"""Find what a script trains, and the names that it goes by there."""

import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import count, islice
from types import FrameType
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from gradguard import _torch
from gradguard.hosts.loop.wrappers import layers_of
from gradguard.hosts.script.recovery.frames import frames_from, variables_of
from gradguard.replay.sites import is_users
from gradguard.step.contents import is_written_in_python
from gradguard.step.reach import Role, role_of
from gradguard.tensors import named_tensors

DEEPEST, MOST_ITEMS, MOST_OBJECTS = 3, 200, 20_000
"""Of the search for names: attributes in a row, items of one container, and objects in all."""
MOST_MODELS = 256


class Models(nn.Module):
    """All of them as one module, which keeps none alive. While a script has only one, its names get no prefix."""

    def __init__(self, on_loss: Callable[[], None] = lambda: None) -> None:
        super().__init__()
        self.on_loss = on_loss
        self.roots: dict[str, weakref.ref[nn.Module]] = {}
        self.variable = ""
        """What the script calls the one that has no prefix."""
        self.idle: set[str] = set()
        """Nobody trains these tensors, and nobody has frozen them, as in a target network."""
        self._used: set[str] = set()
        self.wrappers = weakref.WeakSet[nn.Module]()

    def named_modules(self, memo: Any = None, prefix: str = "", remove_duplicate: bool = True) -> Iterator[Any]:
        memo = set() if memo is None else memo
        roots = {name: root for name, reference in list(self.roots.items()) if (root := reference()) is not None}
        yield prefix, self
        for name, root in roots.items():
            yield from root.named_modules(memo, f"{prefix}.{name}".strip("."), remove_duplicate)

    @property
    def is_empty(self) -> bool:
        return not (_torch.parameter_slots(self) or any(reference() for reference in self.roots.values()))

    def uses(self, tensors: Iterable[Tensor]) -> bool:
        return {id(each) for name, each in self.named_parameters() if name not in self.idle}.issuperset(
            map(id, tensors)
        )

    def note_use(self, tensors: Iterable[Tensor], *, has_optimizers: bool) -> None:
        """These are in an optimizer, or have got a gradient."""
        used, named = set(map(id, tensors)), dict(self.named_parameters())
        self._used |= {name for name, tensor in named.items() if id(tensor) in used}
        self.idle.clear()
        self.idle.update(
            name for name in named if has_optimizers and name not in self._used and named[name].requires_grad
        )

    def _known(self) -> set[int]:
        return set(map(id, self.parameters()))

    def find(self, trained: list[Tensor], others: list[Tensor], called: list[nn.Module], frame: FrameType) -> bool:
        """Take in the owners of these tensors, and the modules that were ``called``. Says whether any was new.

        A tensor that no module holds gets a name of its own. The ``others`` may be mere inputs, and get none.
        """
        self.wrappers.update(layer for module in called for layer in layers_of(module)[:-1])
        known = self._known()
        wanted = [*trained, *others, *(parameter for module in called for parameter in module.parameters())]
        missing = {id(tensor): tensor for tensor in wanted if id(tensor) not in known}
        bare = set(map(id, trained))
        if not any(key in bare or isinstance(tensor, nn.Parameter) for key, tensor in missing.items()):
            return False
        names = _variables(frame)
        names |= {id(module): (type(module).__name__, module) for module in called if id(module) not in names}
        modules = [(name, value) for name, value in names.values() if isinstance(value, nn.Module)]
        self.wrappers.update(layer for _, module in modules for layer in layers_of(module)[:-1])
        found: list[tuple[str, Any]] = []
        sized = [(name, inner := layers_of(module)[-1], set(map(id, inner.parameters()))) for name, module in modules]
        for name, module, held in sorted(sized, key=lambda each: -len(each[2])):
            if not held.isdisjoint(missing):
                found.append((name, module))
                missing = {key: tensor for key, tensor in missing.items() if key not in held}
        attributes = {id(t): (owner, n) for owner, module in found for n, t in named_tensors(module).items()}
        loose = [tensor for key, tensor in missing.items() if key in bare or isinstance(tensor, nn.Parameter)]
        is_alone = self.is_empty and len(found) == 1
        for name, module in found[: MOST_MODELS - len(self.roots)]:
            self._add(name, module, is_alone=is_alone)
        for tensor in loose:
            owner, attribute = attributes.get(id(tensor), ("", ""))
            name = f"{'' if is_alone else owner}.{attribute}".strip(".") or names.get(id(tensor), ("",))[0]
            slots = _torch.parameter_slots(self)
            slots[name or f"tensor {len(slots)}"] = tensor
        return bool(found or loose)

    def _add(self, name: str, module: nn.Module, *, is_alone: bool) -> None:
        """A model takes the name of one that had its variable and is gone."""
        self.roots = {key: reference for key, reference in self.roots.items() if reference() is not None}
        if is_alone or (self.variable == name and "" not in self.roots):
            self.variable, name = name, ""
        taken = {key for key, module in self.named_modules() if module is not self}
        name = next(each for number in count(1) if (each := name if number == 1 else f"{name}#{number}") not in taken)
        self.roots[name] = weakref.ref(module, lambda _: self.on_loss())


def optimizers_at_hand(frame: FrameType) -> list[Any]:
    return [value for _, value in _variables(frame).values() if issubclass(type(value), Optimizer)]


def _variables(frame: FrameType) -> dict[int, tuple[str, Any]]:
    """By ``id``, the modules, optimizers and trainable tensors in the running code, each under its shortest name."""
    frames = [each for each in frames_from(frame) if is_users(each.f_code.co_filename)][::-1]
    scopes = [scope for each in frames for scope in (variables_of(each), each.f_globals)]
    pending = deque(
        (name, value, 0) for scope in {id(s): s for s in scopes}.values() for name, value in list(scope.items())
    )
    found: dict[int, tuple[str, Any]] = {}
    seen: dict[int, Any] = {}
    while pending and len(seen) < MOST_OBJECTS:
        name, value, depth = pending.popleft()
        kind: Any = type(value)
        if id(value) in seen or name.startswith("__") or name == "_":
            continue
        seen[id(value)] = value
        if issubclass(kind, nn.Module | Optimizer) or (
            issubclass(kind, Tensor) and value.requires_grad and value.is_leaf
        ):
            found[id(value)] = type(value).__name__ if name == "self" else name.removeprefix("self."), value
        elif depth < DEEPEST and (kind is list or kind is tuple):
            pending += [(f"{name}.{key}", item, depth + 1) for key, item in enumerate(value[:MOST_ITEMS])]
        elif depth < DEEPEST and (kind is dict or (role_of(kind) is Role.HOLDER and is_written_in_python(kind))):
            items = islice((value if kind is dict else getattr(value, "__dict__", {})).items(), MOST_ITEMS)
            pending += [(f"{name}.{key}", item, depth + 1) for key, item in list(items) if type(key) is str]
    return found
