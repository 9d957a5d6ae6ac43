"""Changes to PyTorch's private state that last for one replay or recording, and are then undone."""

import ctypes
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import copy
from functools import partial
from types import BuiltinMethodType, CellType, FrameType, FunctionType
from typing import Any

import torch
import torch.utils.checkpoint
from torch.autograd import function as _function


@contextmanager
def marking_thread(purpose: str) -> Iterator[Callable[[], bool]]:
    """Yields a test for this thread, and for autograd's own threads while they run a backward pass of this one's."""
    key = f"gradguard {purpose}"
    _stash(key, flag=True)
    try:
        yield lambda: torch._C._is_key_in_tls(key) and torch._C._get_obj_in_tls(key)
    finally:
        _stash(key, flag=False)
        if hasattr(torch._C, "_remove_obj_from_tls"):  # PyTorch 2.8 cannot
            torch._C._remove_obj_from_tls(key)


def _stash(key: str, *, flag: bool) -> None:
    """PyTorch 2.8 later drops a reference that it never took. One too many does a boolean no harm."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(flag))
    torch._C._stash_obj_in_tls(key, flag)


@contextmanager
def outside_cuda_graphs() -> Iterator[None]:
    """Inductor runs its kernels one by one, as it does for a graph that it cannot capture, and starts no new step."""
    trees = sys.modules.get("torch._inductor.cudagraph_trees")
    managers = [trees.get_manager(i, False) for i in range(torch.cuda.device_count())] if trees else []
    with ExitStack() as way_back:
        for manager in filter(None, managers):
            way_back.callback(setattr, trees.GenerationTracker, "generation", trees.GenerationTracker.generation)  # type: ignore[union-attr]
            way_back.callback(_set_attributes, manager, dict(vars(manager)))
            manager._run = partial(_run_uncaptured, manager)
        yield


def _run_uncaptured(manager: Any, inputs: list[Any], function: Any) -> Any:
    return manager.ids_to_funcs[function].model(inputs)


def _set_attributes(owner: Any, attributes: dict[str, Any]) -> None:
    owner.__dict__ = attributes


@contextmanager
def intercepting_functions(
    handler: Callable[[Any, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any],
    aliases: Sequence[tuple[Any, Any]] = (),
) -> Iterator[None]:
    """Send this thread's ``Function.apply`` calls to ``handler(cls, apply, args, kwargs)``.

    Up to PyTorch 2.13 the patch sits below ``Function``, where it also sees ``op = MyFunction.apply`` bound at import.
    Later ``apply`` is native, and such ``aliases``, each a namespace and a key, have to be bound anew.
    """
    native = torch._C._FunctionBase.__dict__["apply"]
    is_native = vars(torch.autograd.Function)["apply"] is native
    base: Any = torch.autograd.Function if is_native else _function._SingleLevelFunction

    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        original = native.__get__(None, cls)
        return handler(cls, original, args, kwargs) if is_ours() else original(*args, **kwargs)

    bound = [(scope, key, scope[key]) for scope, key in aliases if is_bound_apply(scope.get(key))]
    with marking_thread("functions") as is_ours:
        base.apply = classmethod(apply)
        try:
            for scope, key, alias in bound:
                scope[key] = alias.__self__.apply
            yield
        finally:
            for scope, key, alias in bound:
                scope[key] = alias
            del base.apply
            if is_native:
                base.apply = native


@contextmanager
def lowest_function_mode(mode: Any) -> Iterator[None]:
    """The script's own modes come and go above it. Only that of the default device insists on being lower."""

    def change(edit: Callable[[list[Any]], list[Any]]) -> None:
        modes = [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())]
        for each in edit(modes[::-1]):
            torch._C._push_on_torch_function_stack(each)

    def is_default_device(each: Any) -> bool:
        """The mode of ``with torch.device(...)`` is of the same class, but is never entered, and ends from the top."""
        return type(each).__name__ == "DeviceContext" and hasattr(each, "old_device")

    thread = threading.get_ident()
    change(lambda modes: sorted([mode, *modes], key=lambda each: not is_default_device(each)))
    try:
        yield
    finally:
        if threading.get_ident() == thread:
            change(lambda modes: [each for each in modes if each is not mode])


DYNAMO = "torch._dynamo"


@contextmanager
def intercepting_compiled_code(begin: Callable[[FrameType], Callable[[Any], None] | None]) -> Iterator[None]:
    """A compiled function is a closure that nothing can wrap, so it is found out by two helpers that it calls.

    ``begin`` gets the frame that has called the first, and may return what is to be given that frame's result.
    """
    frames: Any = sys.modules.get(f"{DYNAMO}.eval_frame")
    if frames is None:
        yield
        return
    stance, switch = frames._callback_from_stance, frames._maybe_set_eval_frame

    def enter(callback: Any) -> Any:
        door = sys._getframe(1)
        if (end := begin(door)) is None:
            return stance(callback)

        def leave(prior: Any) -> Any:
            if sys._getframe(1) is door:
                frames._maybe_set_eval_frame = switch
                end(None) if sys.getprofile() else sys.setprofile(hear)
            return switch(prior)

        def hear(frame: FrameType, event: str, value: Any) -> None:
            if frame is door and event == "return":
                sys.setprofile(None)
                end(value)

        frames._maybe_set_eval_frame = leave
        return stance(callback)

    frames._callback_from_stance = enter
    try:
        yield
    finally:
        frames._callback_from_stance = stance


def function_running_in(frame: FrameType, variables: dict[str, Any]) -> Any:
    cells = tuple(CellType(variables[name]) if name in variables else CellType() for name in frame.f_code.co_freevars)
    return FunctionType(frame.f_code, frame.f_globals, closure=cells)


def attribute_slots(module: torch.nn.Module) -> list[dict[str, Any]]:
    """Where it keeps its plain attributes, its buffers and its parameters."""
    return [vars(module), module._buffers, module._parameters]


def is_bound_apply(value: Any) -> bool:
    return (
        type(value) is BuiltinMethodType
        and isinstance(value.__self__, _function.FunctionMeta)
        and value.__name__ == "apply"
    )


@contextmanager
def intercepting_recomputation(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> Iterator[None]:
    """Make each of this thread's non-reentrant checkpoints recompute with ``wrap(block)`` in place of its block."""
    module: Any = torch.utils.checkpoint
    stem = "_checkpoint_without_reentrant_generator"
    name = f"{stem}_impl" if hasattr(module, f"{stem}_impl") else stem
    original = getattr(module, name)

    def generator(block: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return original(wrap(block) if is_ours() else block, *args, **kwargs)

    with marking_thread("checkpoints") as is_ours:
        setattr(module, name, generator)
        try:
            yield
        finally:
            setattr(module, name, original)


@contextmanager
def without_autotuning() -> Iterator[None]:
    """Triton would compile and time every configuration for each new dtype, and no time limit can interrupt that."""
    tuner: Any = getattr(sys.modules.get("triton.runtime.autotuner"), "Autotuner", None)
    if tuner is None:
        yield
        return
    original = tuner.run

    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_ours():  # on a copy, so that the run's own launches never meet this choice
            self, latest = copy(self), getattr(self, "best_config", None)
            self.cache, self.cache_results = dict(self.cache), False
            self._bench = lambda *args, config, **kwargs: [float(config is not latest)]
        return original(self, *args, **kwargs)

    with marking_thread("autotuning") as is_ours:
        tuner.run = run
        try:
            yield
        finally:
            tuner.run = original
