"""Stand between the script and PyTorch while a check is owed, and nowhere inside a module, a kernel or compiled code.

A function mode would switch off the fast path of attention layers, and Dynamo would trace it.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from gradguard import _patches, _torch
from gradguard.guard.device import is_capturing
from gradguard.guard.patches import Patches
from gradguard.hosts.script.recovery.entries import Entry
from gradguard.hosts.script.recovery.frames import place_of, variables_of
from gradguard.hosts.script.recovery.recording import Recording
from gradguard.progress import log
from gradguard.replay.calls import methods, writes_first_argument
from gradguard.replay.context import is_checking
from gradguard.tensors import EPSILON, tensors_in

_GIVE_NO_TENSOR = frozenset(methods("size dim numel stride item tolist is_floating_point is_contiguous __len__"))
_VIEWS = frozenset({"data", "T", "mT", "H", "mH", "real", "imag"})
"""The attributes of a tensor that are made of its values."""
_MARKS = frozenset({"register_hook", "requires_grad_", "requires_grad"})
"""These change a tensor, and none of its values."""
_WITH_A_FAST_PATH = nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder


class Recorder(TorchFunctionMode):
    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self.recording, self.thread = recording, threading.get_ident()
        self.is_on = self.is_busy = False
        self.error: str | None = None
        self._doors: ExitStack | None = None
        self._pauses: list[object] = []
        self._calls: list[tuple[Any, object]] = []
        """The opaque call that is running, with its pause."""
        self._trainers: set[type] = set()

    def turn(self, *, on: bool) -> None:
        if on != self.is_on:
            self.is_on, self.error = on, None
            self.recording.clear()
            self._update()

    def move_here(self) -> None:
        """Training runs in this thread. The mode that is left in the other passes calls on until it is tidied."""
        self.turn(on=False)
        self.thread, self._pauses, self._calls = threading.get_ident(), [], []

    def tidy(self) -> None:
        """Take off the mode that has been left behind in this thread."""
        if threading.get_ident() != self.thread:
            with _patches.lowest_function_mode(self):
                pass

    def pause(self) -> object:
        if threading.get_ident() != self.thread:
            return None
        self._pauses.append(pause := object())
        self._update()
        return pause

    def resume(self, pause: object) -> None:
        if pause in self._pauses:
            self._pauses.remove(pause)
            self._update()

    @contextmanager
    def paused(self) -> Iterator[None]:
        pause = self.pause()
        try:
            yield
        finally:
            self.resume(pause)

    def enter_the_running_call(self) -> Any:
        """It calls backward, so it is no part of a step. Returns it, if there is one."""
        if not self._calls:
            return None
        callee, pause = self._calls[-1]
        if isinstance(callee, nn.Module) and _torch.compiled_from(callee) is None:
            self._trainers.add(type(callee))
            self._calls.pop()
            self.resume(pause)
        return callee

    def _update(self) -> None:
        if self.is_busy and threading.get_ident() == self.thread:
            return  # PyTorch has taken the mode off, and will put it back
        if self.is_on and not self._pauses:
            self._doors = self._doors or self._install()
        elif self._doors is not None:
            doors, self._doors = self._doors, None
            doors.close()

    def _install(self) -> ExitStack:
        doors, patches = ExitStack(), Patches()
        doors.callback(patches.remove)
        patches.wrap(nn.Module, "__call__", self._call)
        patches.wrap(torch.jit.ScriptFunction, "__call__", self._call)
        for kind in _WITH_A_FAST_PATH:
            patches.wrap(kind, "forward", self._forward)
        doors.enter_context(_patches.intercepting_compiled_code(self._compiled_code_begins))
        doors.enter_context(_patches.intercepting_functions(self._apply))
        doors.enter_context(_patches.lowest_function_mode(self))
        return doors

    def _is_in_the_way(self) -> bool:
        return self._doors is not None and not self.is_busy and threading.get_ident() == self.thread

    def _records(self) -> bool:
        is_traced = torch.jit.is_tracing() or torch.compiler.is_compiling() or _torch.inside_functorch()  # type: ignore[attr-defined]
        return not (is_traced or is_checking() or torch.is_inference_mode_enabled() or is_capturing())

    def _spared(self, work: Callable[..., Any], *args: Any) -> Any:
        """The script must notice no trouble of ours."""
        try:
            with _torch.unobserved():
                return work(*args)
        except Exception as error:
            log.debug("a call could not be recorded", exc_info=True)
            self.error = f"{type(error).__name__}: {error}"
            return None

    # PyTorch's functions.

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _GIVE_NO_TENSOR or not self._is_in_the_way():
            return func(*args, **kwargs)
        self.is_busy = True
        try:
            finish = self._records() and self._spared(self._before_function, func, args, kwargs, sys._getframe(1))
            result = func(*args, **kwargs)
            if finish:
                self._spared(finish, result)
        finally:
            self.is_busy = False
        return result

    def _before_function(self, func: Any, args: Any, kwargs: Any, frame: FrameType) -> Callable[[Any], None] | None:
        recording, name = self.recording, getattr(func, "__name__", "")
        if func is _torch.SET_GRAD_ENABLED and torch.is_grad_enabled() and not args[0]:
            recording.no_grad_at = place_of(frame)
        is_setter = name == "__set__"
        if is_setter or name == "__get__":
            name = getattr(func.__self__, "__name__", "")
            if name not in _VIEWS and not (is_setter and name in _MARKS):
                return None
        tensors = tensors_in((args, kwargs))
        if not any(map(recording.depends_on_a_weight, tensors)):
            return None
        writes = is_setter or name in _MARKS or writes_first_argument(func) or kwargs.get("inplace")
        if not (targets := tensors_in(args[:1] if writes else kwargs.get("out"))):
            entry = recording.begin(func, tensors, opaque=False)
            if kwargs.get("generator") is None and not any(type(value) is torch.Generator for value in args):
                return partial(self._after_function, entry, (args, kwargs), frame)
            recording.describe(entry, (args, kwargs), frame)
            return partial(recording.end, entry)
        if targets[0].dtype not in EPSILON:
            return None
        is_tracked = torch.is_grad_enabled() and name not in _MARKS and any(t.requires_grad for t in tensors)
        if (owner := recording.owner_of(targets[0], frame, is_tracked=is_tracked)) is None:
            if name not in _MARKS:
                recording.new_window()
            return None
        entry = recording.begin(func, tensors, opaque=False)
        recording.describe(entry, (args, kwargs), frame)
        return partial(recording.end, entry, owner=owner)

    def _after_function(self, entry: Entry, arguments: Any, frame: FrameType, result: Any) -> None:
        """An index, a mask or a number is a constant to the calls that take it."""
        if any(tensor.dtype in EPSILON for tensor in tensors_in(result)):
            self.recording.describe(entry, arguments, frame)
            self.recording.end(entry, result)

    # Opaque calls.

    def _call(self, original: Callable[..., Any], callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        kind: Any = type(callee)
        if kind in self._trainers or _has_its_own_call(kind):
            return original(callee, *args, **kwargs)
        return self._apply(callee, partial(original, callee), args, kwargs)

    def _forward(self, original: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return self._apply(bound := partial(original, module), bound, args, kwargs)

    def _apply(self, callee: Any, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._is_in_the_way():
            return call(*args, **kwargs)
        finish, result = self._open(callee, args, kwargs, sys._getframe(1)), None
        try:
            result = call(*args, **kwargs)
        finally:
            finish(result)
        return result

    def _open(self, callee: Any, args: Any, kwargs: Any, frame: FrameType) -> Callable[[Any], None]:
        self._calls.append(call := (callee, self.pause()))
        is_wanted = self._records() and (torch.is_grad_enabled() or not self.recording.is_evaluating)
        entry = self._spared(self._before_opaque, callee, (args, kwargs), frame) if is_wanted else None
        listener = entry and entry.snapshot and entry.snapshot.listener
        if listener:
            listener.turn(on=True)

        def finish(result: Any) -> None:
            if listener:
                listener.turn(on=False)
            if self._calls and self._calls[-1] is call:
                self._calls.pop()
                if entry is not None and self.is_on:
                    self._spared(self.recording.end, entry, result)
                self.resume(call[1])

        return finish

    def _before_opaque(self, callee: Any, arguments: Any, frame: FrameType) -> Entry:
        entry = self.recording.begin(callee, tensors_in(arguments), opaque=True)
        self.recording.describe(entry, arguments, frame)
        self.recording.save_state(entry)
        return entry

    def _compiled_code_begins(self, frame: FrameType) -> Callable[[Any], None] | None:
        if not (_torch.is_compile_wrapper(frame) and self._is_in_the_way() and frame.f_back):
            return None
        variables = variables_of(frame)
        callee = _patches.function_running_in(frame, variables)
        return self._open(callee, variables["args"], variables["kwargs"], frame.f_back)


@lru_cache(maxsize=1024)
def _has_its_own_call(kind: Any) -> bool:
    """What that sets up around the module's call, as Keras does, a replay would lack. So the inside is recorded."""
    return any("__call__" in vars(base) and not base.__module__.startswith("torch.") for base in kind.__mro__)
