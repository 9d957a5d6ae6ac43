"""Hear of every backward pass, optimizer and loss scaler in the process."""

import logging
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from gradguard import _patches, _torch
from gradguard.errors import BrokenGradientError
from gradguard.guard.device import is_capturing
from gradguard.guard.guard import Guard
from gradguard.guard.patches import Patches
from gradguard.hosts.script.imports import ImportHooks
from gradguard.hosts.script.lasting import LastingPatches
from gradguard.hosts.script.ledger import Ledger
from gradguard.hosts.script.outputs import Outputs, silence
from gradguard.hosts.script.preflight import Preflight
from gradguard.hosts.script.recovery.recorder import Recorder
from gradguard.hosts.script.recovery.recording import Recording
from gradguard.hosts.script.recovery.snapshot import Snapshot
from gradguard.hosts.script.request import Request
from gradguard.hosts.script.runs import Runs
from gradguard.hosts.script.trainers import Trainers
from gradguard.progress import say
from gradguard.replay.context import is_checking
from gradguard.step.step import Start
from gradguard.tensors import tensors_in


class ScriptGuard(Guard):
    def begin(self, request: Request, ledger: Ledger, imports: ImportHooks, preflight: Preflight | None) -> None:
        if self._options.loss_fn is not None:
            raise TypeError("watch takes no loss_fn, as it recovers the step from the loss. LoopGuard takes one.")
        self._ledger, self._preflight, self._is_inside = ledger, preflight, False
        self._outputs, self._recorder = Outputs(request), Recorder(Recording(set()))
        self._runs = Runs(self._options, ledger, self._outputs, self._recorder)
        self._patches, self._outermost, self._lasting = Patches(), Patches(), LastingPatches()
        self._trainers = Trainers(self._options, ledger, self._outputs, self._another_guard_comes_or_goes)
        self._trainers.attach_to_any(imports)
        if preflight is not None:
            preflight.is_ours = lambda: self._runs.is_busy or is_checking() or _is_called_by_us()
        self._patches.wrap(Tensor, "backward", self._tensors_backward)
        self._lasting.wrap(torch.optim.Optimizer, "__init__", self._new_optimizer)
        self._lasting.wrap(Start, "rewinding", self._during_a_check)
        self._lasting.wrap(threading.Thread, "join", self._join)
        if torch.distributed.is_available():
            self._lasting.wrap(torch.distributed, "destroy_process_group", self._ranks_part)
        _torch.never_compile(type(Tensor.backward).__call__)
        self._come_first()
        imports.around(_patches.DYNAMO, self._recorder.paused)  # it keeps PyTorch's own methods, to know them by
        self._recorder.turn(on=True)

    def end(self, error: BaseException | None, *, finished: bool) -> None:
        try:
            self._runs.end(finished=finished)
        finally:
            self.leave()
            self._outputs.close()
        for row in self._ledger.rows.values() if finished and len(self._ledger.rows) > 1 else ():
            if not row.verdicts and self._ledger.is_first_rank:
                say(f"the loss at {row.loss} has not been checked: {row.obstacle or 'it had no gradient to check.'}")
        last = self._ledger[-1] if self._ledger else None
        is_unseen = not isinstance(error, BrokenGradientError) and self._options.on_failure == "raise"
        if last is not None and last.verdict == "fail" and is_unseen and self._ledger.is_first_rank:
            say(f"the script has caught a BrokenGradientError: {last}", logging.WARNING)

    def leave(self) -> None:
        self._runs.leave()
        self._recorder.tidy()
        for patches in (self._patches, self._outermost, self._lasting, self._trainers.patches):
            patches.remove()

    def _come_first(self) -> None:
        """Of all the wrappers, of which a batch that begins may add more."""
        earlier, self._outermost = self._outermost, Patches()
        self._outermost.wrap(torch.autograd, "backward", self._backward)
        self._outermost.wrap(GradScaler, "scale", self._scale)
        earlier.remove()

    def _tensors_backward(self, original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        """A function mode that is handling a call cannot be taken off, or put on."""
        pause = self._recorder.pause()
        try:
            original(*args, **kwargs)
        finally:
            self._recorder.resume(pause)

    def _listens(self) -> bool:
        if self._is_inside or _torch.running_node() is not None or is_checking() or _torch.inside_function_forward():
            return False
        recorder = self._recorder
        if threading.get_ident() != recorder.thread:
            if self._runs.events is not None and any(each.ident == recorder.thread for each in threading.enumerate()):
                return False
            recorder.move_here()
        return True

    @property
    def _is_anothers(self) -> bool:
        return self._runs.has_left or self._trainers.are_training

    def _scale(self, original: Callable[..., Any], scaler: GradScaler, outputs: Any) -> Any:
        """A batch that follows its update has to know the scaler."""
        roots = [tensor for tensor in tensors_in(outputs) if tensor.requires_grad]
        if not (roots and self._runs.where is None and self._listens()) or self._is_anothers or is_capturing():
            return original(scaler, outputs)
        is_followed = self._at_work(self._begin_batch, roots, sys._getframe(1))
        return GradScaler.scale(scaler, outputs) if is_followed else original(scaler, outputs)

    def _backward(self, original: Callable[..., None], tensors: Any, *args: Any, **kwargs: Any) -> None:
        if self._listens():
            if self._is_anothers:
                self._before_anothers_backward()
            elif self._at_work(self._follow, original, tensors, args, kwargs, sys._getframe(1)):
                return None
        return original(tensors, *args, **kwargs)

    def _at_work(self, work: Callable[..., bool], *args: Any) -> bool:
        pause, self._runs.is_busy = self._recorder.pause(), True
        try:
            return work(*args)
        finally:
            self._runs.is_busy = False
            self._recorder.resume(pause)

    def _before_anothers_backward(self) -> None:
        self._trainers.note_cost()
        self._runs.after_an_event()
        if self._preflight is not None:
            self._preflight.before_backward()

    def _begin_batch(self, roots: list[Tensor], frame: FrameType) -> bool:
        """Says whether the update is being followed, by wrappers that a call under way does not go through."""
        self._runs.end_batch()
        if self._preflight is not None:
            self._preflight.before_backward()
        self._runs.begin_batch(roots, frame)
        if is_followed := self._runs.events is not None and self._runs.events.is_followed:
            self._come_first()
        return is_followed

    def _follow(self, original: Callable[..., None], tensors: Any, args: Any, kwargs: Any, frame: FrameType) -> bool:
        """Says whether it has run the backward pass. A call that PyTorch will refuse is left to that."""
        runs, roots = self._runs, tensors_in(tensors)
        cotangents = _cotangents_of(roots, args[0] if args else kwargs.get("grad_tensors"))
        if cotangents is None or (runs.events.yields_to_capture() if runs.events else is_capturing()):
            return False
        is_followed = runs.where is None and self._begin_batch(roots, frame)
        if runs.events is None:
            self._recorder.recording.new_window()
            return False
        inputs, keeps_graph = kwargs.get("inputs"), (*args[1:3], kwargs.get("retain_graph"), kwargs.get("create_graph"))
        runs.events.host.asked_for = None if inputs is None else set(map(id, tensors_in(inputs)))
        run = partial(self._inside, torch.autograd.backward if is_followed else original, tensors, args, kwargs)
        runs.backward(run, roots, cotangents, frees=not any(keeps_graph))
        return True

    def _inside(self, backward: Callable[..., None], tensors: Any, args: Any, kwargs: Any) -> None:
        self._is_inside = True
        try:
            backward(tensors, *args, **kwargs)
        finally:
            self._is_inside = False

    def _new_optimizer(self, original: Callable[..., None], optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        if not (self._is_anothers or self._runs.is_busy or is_checking() or _is_called_by_us()):
            self._runs.meet(optimizer)

    def _join(self, original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        self._recorder.tidy()

    def _ranks_part(self, original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        if not any(group is not None for group in (*args, *kwargs.values())) and not _is_called_by_us():
            self._runs.end(finished=sys.exc_info()[1] is None)
        original(*args, **kwargs)

    @contextmanager
    def _during_a_check(self, original: Callable[..., Any], *args: Any) -> Iterator[Any]:
        """One that the script makes itself prints what it would without us."""
        is_ours = self._trainers.have_our_guard or isinstance(args[0], Snapshot)
        with self._recorder.paused(), silence() if is_ours else nullcontext(), original(*args) as rewinder:
            yield rewinder

    def _another_guard_comes_or_goes(self) -> None:
        self._runs.end(finished=True)
        self._recorder.turn(on=not self._is_anothers)


def _cotangents_of(roots: list[Tensor], given: Any) -> list[Tensor | None] | None:
    cotangents = list(given) if isinstance(given, list | tuple) else [given] * len(roots)
    fit = (r.numel() == 1 if c is None else c.shape == r.shape for r, c in zip(roots, cotangents, strict=True))
    is_valid = roots and len(cotangents) == len(roots) and all(fit) and all(root.requires_grad for root in roots)
    return cotangents if is_valid else None


def _is_called_by_us() -> bool:
    """Beyond the wrappers, as when the guard repeats an optimizer's step, or writes its evidence."""
    frame: FrameType | None = sys._getframe(1)
    while frame := frame and frame.f_back:
        name = str(frame.f_globals.get("__name__"))
        if name.startswith(("gradguard.guard.", "gradguard.outputs.")) and name != "gradguard.guard.patches":
            return name != "gradguard.guard.optimizer_steps"
    return False
