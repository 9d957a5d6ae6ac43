"""Keep the saved tensors of one block at a time, and compute the others again when the backward pass asks for them.

A block is one of the user's checkpoints, or a call of a module. Autograd's graph stays whole, so values may enter and
leave a block by any way.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any
from weakref import ReferenceType, ref

import torch
from torch import Tensor, nn

from gradguard import _torch
from gradguard.errors import Abort
from gradguard.step.reach import ATOMS
from gradguard.tensors import is_plain, is_strided, map_tensors, storage_address, tensors_in

LARGEST_SHARE = 1 / 4
"""Of the model's weights, in a module that is a block. Its saved tensors are twice as wide as the real step's."""
WORTH_PARKING = 1 << 20
_OTHER_COURSE = "a block takes another course when it runs again"

Moment = Callable[[], AbstractContextManager[None]]
"""Makes a replay's own state what it was, for a while."""


@dataclass(eq=False)
class Saved:
    tensor: Tensor | None
    block: "Block | None" = None
    """What brings it back."""


@dataclass(eq=False)
class Block:
    run: Callable[..., Any]
    arguments: Any
    moment: Moment
    is_module: bool
    versions: list[int]
    saved: list[ReferenceType[Saved]] = field(default_factory=list)
    has_met_module: bool = False
    parked: dict[int, torch.device] = field(default_factory=dict)
    """By ``id``, the arguments that wait on the host, and where they belong."""


class Blocks:
    def __init__(self, now: Callable[[], Moment], is_in_forward: Callable[[], bool], *, parks: bool) -> None:
        """If it ``parks`` them, the inputs of the outermost blocks leave the device to the one that is running."""
        self._now, self.is_in_forward, self._parks = now, is_in_forward, parks
        self._open: list[Block] = []
        self._calls: list[Block | None] = []
        """For each watched module that is running, its block if it is one."""
        self._refilling: Iterator[ReferenceType[Saved]] | None = None
        self._weights: set[int] = set()

    @contextmanager
    def watching(self, root: nn.Module | None) -> Iterator[None]:
        """Without a ``root``, only checkpoints are blocks."""
        with ExitStack() as stack:
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(self.keep, self.fetch))
            if root is not None:
                with _torch.unobserved():
                    self._weights = {storage_address(tensor) for tensor in (*root.parameters(), *root.buffers())}
                    modules = list(_small_modules(root))
                for module in modules:
                    stack.enter_context(module.register_forward_pre_hook(self._module_begins, with_kwargs=True))
                    stack.enter_context(module.register_forward_hook(self._module_ends, prepend=True, always_call=True))
            yield

    def keep(self, tensor: Tensor) -> Saved:
        earlier = None if self._refilling is None else next(self._refilling, None)
        if self._refilling is not None and earlier is None:
            raise Abort(_OTHER_COURSE)
        saved = (earlier() if earlier else None) or Saved(None)
        with _torch.unobserved():
            saved.tensor, saved.block = tensor.detach(), None
        for block in self._open:
            block.saved.append(ref(saved))
        return saved

    def fetch(self, saved: Saved) -> Tensor:
        while saved.tensor is None:
            if saved.block is None or not saved.block.saved:
                raise Abort(_OTHER_COURSE)
            self._run_again(saved.block)
        return saved.tensor

    @contextmanager
    def checkpoint(self, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[None]:
        """The user's own choice of a block takes the place of any module around it."""
        self._open, self._calls = [block for block in self._open if not block.is_module], [None] * len(self._calls)
        block = self._begin(run, (args, kwargs), is_module=False)
        try:
            yield
        finally:
            self._open.pop()
        self._drop(block)

    def _module_begins(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        outer = self._open[-1] if self._open else None
        is_block = self.is_in_forward() and _is_only_data((args, kwargs)) and not (outer and outer.is_module)
        if outer is not None:
            is_the_checkpoint = not (outer.saved or outer.has_met_module) and any(True for _ in module.children())
            is_block, outer.has_met_module = is_block and not is_the_checkpoint, True
        self._calls.append(self._begin(module.forward, (args, kwargs), is_module=True) if is_block else None)

    def _module_ends(self, module: nn.Module, args: Any, result: Any) -> None:
        if self._calls and (block := self._calls.pop()) is not None:
            self._open.pop()
            with _torch.unobserved():
                is_worth_it = _is_intact(block) and self._saves_memory(block)
            if is_worth_it:
                self._drop(block)

    def _begin(self, run: Callable[..., Any], arguments: Any, *, is_module: bool) -> Block:
        with _torch.unobserved():
            block = Block(run, _copied(arguments), self._now(), is_module, _versions(arguments))
        self._open.append(block)
        return block

    def _saves_memory(self, block: Block) -> bool:
        given = _sizes(tensors_in(block.arguments))
        held = _sizes(saved.tensor for saved in _alive(block) if saved.tensor is not None)
        return sum(held[address] for address in held.keys() - given.keys() - self._weights) > sum(given.values())

    def _drop(self, block: Block) -> None:
        for saved in _alive(block):
            saved.tensor, saved.block = None, block
        if self._parks and not self._open:
            with _torch.unobserved():
                _park(block)

    def _run_again(self, block: Block) -> None:
        with _torch.unobserved():
            if not _is_intact(block):
                raise Abort("the step overwrites an input of a block before the backward pass")
        outside = self._open, self._refilling
        self._refilling, block.saved, block.has_met_module = iter(block.saved), [], False
        self._open = [block]
        try:
            hooks = torch.autograd.graph.saved_tensors_hooks(self.keep, self.fetch)
            with block.moment(), torch.enable_grad(), hooks:
                with _torch.unobserved():
                    args, kwargs = _arguments_of(block)
                block.run(*args, **kwargs)
        finally:
            (self._open, self._refilling), block.saved = outside, []


def keeping_everything() -> AbstractContextManager[None]:
    """For a graph of our own inside a block."""
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)


def _small_modules(root: nn.Module) -> Iterator[nn.Module]:
    entries: dict[nn.Module, int] = {}

    def count(module: nn.Module) -> int:
        if module not in entries:
            entries[module] = 0  # a module may hold its parent
            own = (p.numel() for p in module.parameters(recurse=False) if not nn.parameter.is_lazy(p))
            entries[module] = sum(own) + sum(map(count, module.children()))
        return entries[module]

    limit = LARGEST_SHARE * count(root)
    return (m for m, size in entries.items() if size <= limit and not isinstance(m, torch.jit.ScriptModule))


def _is_only_data(value: Any) -> bool:
    """Any other object, such as a cache of keys and values, may be changed by the call."""
    if type(value) in (list, tuple, dict):
        return all(map(_is_only_data, value.values() if isinstance(value, dict) else value))
    return type(value) in ATOMS or isinstance(value, Tensor)


def _copied(arguments: Any) -> Any:
    """The same tensors in new containers."""
    return map_tensors(lambda tensor: tensor, arguments)


def _park(block: Block) -> None:
    activations = (t for t in tensors_in(block.arguments) if t.grad_fn is not None and t.is_cuda and is_plain(t))
    large = {id(tensor): tensor for tensor in activations if tensor.nbytes >= WORTH_PARKING}
    copies = {key: tensor.detach().to("cpu", non_blocking=True).requires_grad_() for key, tensor in large.items()}
    block.parked = {id(copies[key]): tensor.device for key, tensor in large.items()}
    block.arguments = map_tensors(lambda tensor: copies.get(id(tensor), tensor), block.arguments)
    block.versions = _versions(block.arguments)


def _arguments_of(block: Block) -> Any:
    given = {id(tensor): tensor for tensor in tensors_in(block.arguments)}
    back = {key: given[key].to(device, non_blocking=True) for key, device in block.parked.items()}
    return map_tensors(lambda tensor: back.get(id(tensor), tensor), block.arguments)


def _versions(arguments: Any) -> list[int]:
    return [_torch.version(tensor) for tensor in tensors_in(arguments)]


def _is_intact(block: Block) -> bool:
    return not block.is_module or _versions(block.arguments) == block.versions


def _alive(block: Block) -> list[Saved]:
    return [saved for reference in block.saved if (saved := reference()) is not None]


def _sizes(tensors: Iterable[Tensor]) -> dict[int, int]:
    return {storage_address(tensor): tensor.untyped_storage().nbytes() for tensor in tensors if is_strided(tensor)}
