"""Hear of every backward pass in the process, and keep a run going on whatever is being trained."""

import logging
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler

from gradguard import _patches, _torch
from gradguard.errors import Abort, BrokenGradientError, Trouble
from gradguard.guard.device import is_capturing
from gradguard.guard.guard import Guard
from gradguard.guard.patches import Patches
from gradguard.guard.selection import parameters_of
from gradguard.guard.state import State
from gradguard.hosts.loop.wrappers import innermost
from gradguard.hosts.script.events import ScriptEvents, nodes_behind
from gradguard.hosts.script.host import ScriptHost, ScriptRun
from gradguard.hosts.script.imports import ImportHooks
from gradguard.hosts.script.lasting import LastingPatches
from gradguard.hosts.script.ledger import Ledger
from gradguard.hosts.script.models import Models, optimizers_at_hand
from gradguard.hosts.script.names import resolved
from gradguard.hosts.script.outputs import Outputs, silence
from gradguard.hosts.script.places import Places, caller_of_backward, name_of
from gradguard.hosts.script.preflight import Preflight
from gradguard.hosts.script.recovery.program import Program
from gradguard.hosts.script.recovery.recorder import Recorder
from gradguard.hosts.script.recovery.recording import Recording
from gradguard.hosts.script.recovery.snapshot import Snapshot
from gradguard.hosts.script.request import Request, WrongOption
from gradguard.hosts.script.trainers import Trainers
from gradguard.progress import log, say
from gradguard.replay.context import is_checking
from gradguard.step.step import Start
from gradguard.tensors import tensors_in

MOST_RUNS = 16
"""Models in turn that get early checks of their own. A script may make one for each sample."""
INSIDE = (
    "backward is called inside compiled code or a custom Function, where the guard cannot record. "
    "Compile the model, or the function that computes the loss, and call backward outside."
)


class ScriptGuard(Guard):
    def begin(self, request: Request, ledger: Ledger, imports: ImportHooks, preflight: Preflight | None) -> None:
        if self._options.loss_fn is not None:
            raise TypeError("watch takes no loss_fn, as it recovers the step from the loss. LoopGuard takes one.")
        self._request, self._ledger, self._preflight, self._asked = request, ledger, preflight, self._options
        self._outputs, self._recorder = Outputs(request), Recorder(Recording(set()))
        self._models, self._places = Models(self._model_is_gone), Places(scheduled=False)
        self._events: ScriptEvents | None = None
        self._optimizers = weakref.WeakValueDictionary[int, Any]()
        self._adopted = weakref.WeakValueDictionary[int, Any]()
        self._where: tuple[str, int] | None = None
        """Of the batch that has begun, until its backward pass."""
        self._runs = self._hurries = self._updates = self._busy = 0
        self._is_inside = self._has_left = False
        self._patches, self._outermost, self._lasting = Patches(), Patches(), LastingPatches()
        self._trainers = Trainers(self._asked, ledger, self._outputs, self._another_guard_comes_or_goes)
        self._trainers.attach_to_any(imports)
        if preflight is not None:
            preflight.is_ours = lambda: bool(self._busy) or is_checking() or _is_called_by_us()
        self._patches.wrap(Tensor, "backward", self._tensors_backward)
        self._lasting.wrap(torch.optim.Optimizer, "__init__", self._new_optimizer)
        self._lasting.wrap(Start, "rewinding", self._during_a_check)
        if torch.distributed.is_available():
            self._lasting.wrap(torch.distributed, "destroy_process_group", self._ranks_part)
        _torch.never_compile(type(torch.Tensor.backward).__call__)
        self._come_first()
        imports.around(_patches.DYNAMO, self._recorder.paused)  # it keeps PyTorch's own methods, to know them by
        self._recorder.turn(on=True)

    def end(self, error: BaseException | None, *, finished: bool) -> None:
        try:
            self._end_run(finished=finished)
        finally:
            self.leave()
            self._outputs.close()
        for row in self._ledger.rows.values() if finished and len(self._ledger.rows) > 1 else ():
            if not row.verdicts and self._ledger.is_first_rank:
                say(f"the loss at {row.loss} has not been checked: {row.obstacle or 'it had no gradient to check.'}")
        last = self._ledger[-1] if self._ledger else None
        is_unseen = not isinstance(error, BrokenGradientError) and self._asked.on_failure == "raise"
        if last is not None and last.verdict == "fail" and is_unseen and self._ledger.is_first_rank:
            say(f"the script has caught a BrokenGradientError: {last}", logging.WARNING)

    def leave(self) -> None:
        self._recorder.turn(on=False)
        self._models.on_loss, self._has_left = lambda: None, True
        if self._events is not None:
            self._events.stand_aside()
        for patches in (self._patches, self._outermost, self._lasting, self._trainers.patches):
            patches.remove()

    # What the script calls.

    def _come_first(self) -> None:
        """Of all the wrappers, of which a batch that begins may add more."""
        earlier, self._outermost = self._outermost, Patches()
        self._outermost.wrap(torch.autograd, "backward", self._backward)
        self._outermost.wrap(GradScaler, "scale", self._scale)
        earlier.remove()

    def _tensors_backward(self, original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        """A function mode that is handling a call cannot be taken off."""
        with self._recorder.paused():
            original(*args, **kwargs)

    def _listens(self) -> bool:
        if self._is_inside or _torch.running_node() is not None or is_checking() or _torch.inside_function_forward():
            return False
        recorder = self._recorder
        if threading.get_ident() != recorder.thread:
            if self._events is not None and any(each.ident == recorder.thread for each in threading.enumerate()):
                return False
            recorder.move_here()
        return True

    @property
    def _is_anothers(self) -> bool:
        return self._has_left or self._trainers.are_training

    def _scale(self, original: Callable[..., Any], scaler: GradScaler, outputs: Any) -> Any:
        """A batch that follows its update has to know the scaler."""
        roots = [tensor for tensor in tensors_in(outputs) if tensor.requires_grad]
        if not (roots and self._where is None and self._listens()) or self._is_anothers or is_capturing():
            return original(scaler, outputs)
        with self._recorder.paused():
            self._begin_batch(roots, sys._getframe(1))
        return GradScaler.scale(scaler, outputs) if self._where else original(scaler, outputs)

    def _backward(self, original: Callable[..., None], tensors: Any, *args: Any, **kwargs: Any) -> None:
        if not self._listens():
            return original(tensors, *args, **kwargs)
        roots = tensors_in(tensors)
        with self._recorder.paused():
            if self._is_anothers:
                self._trainers.note_cost()
                self._after_an_event()
                if self._preflight is not None:
                    self._preflight.before_backward()
                return original(tensors, *args, **kwargs)
            is_captured = self._events.yields_to_capture() if self._events else is_capturing()
            if is_captured or not (roots and all(root.requires_grad for root in roots)):
                return original(tensors, *args, **kwargs)
            given = args[0] if args else kwargs.get("grad_tensors")
            cotangents = list(given) if isinstance(given, list | tuple) else [given] * len(roots)
            fits = all(
                r.numel() == 1 if c is None else c.shape == r.shape for r, c in zip(roots, cotangents, strict=False)
            )
            if len(cotangents) != len(roots) or not fits:
                return original(tensors, *args, **kwargs)
            if self._where is None:
                self._begin_batch(roots, sys._getframe(1))
            if self._events is None:
                self._recorder.recording.new_window()
                return original(tensors, *args, **kwargs)
            keeps_graph = any((*args[1:3], kwargs.get("retain_graph"), kwargs.get("create_graph")))
            inputs = kwargs.get("inputs")
            self._events.host.asked_for = None if inputs is None else set(map(id, tensors_in(inputs)))
            return self._follow(partial(self._again, tensors, args, kwargs), roots, cotangents, keeps_graph=keeps_graph)

    def _again(self, tensors: Any, args: Any, kwargs: Any) -> None:
        """Through the wrappers that the batch has added."""
        self._is_inside, self._busy = True, self._busy - 1
        try:
            torch.autograd.backward(tensors, *args, **kwargs)
        finally:
            self._is_inside, self._busy = False, self._busy + 1

    def _new_optimizer(self, original: Callable[..., None], optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        if self._is_anothers or self._busy or is_checking() or _is_called_by_us():
            return
        self._optimizers[id(optimizer)] = optimizer
        if self._hurries < MOST_RUNS and threading.get_ident() == self._recorder.thread:
            with self._recorder.paused():
                if not self._models.uses(p for p in parameters_of([optimizer]) if p.requires_grad):
                    self._places.expect_another(self._events.batches if self._events else 0)
                    self._recorder.turn(on=True)

    def _ranks_part(self, original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        if not any(group is not None for group in (*args, *kwargs.values())) and not _is_called_by_us():
            self._end_run(finished=sys.exc_info()[1] is None)
        original(*args, **kwargs)

    @contextmanager
    def _during_a_check(self, original: Callable[..., Any], *args: Any) -> Iterator[Any]:
        """One that the script makes itself prints what it would without us."""
        is_ours = self._trainers.have_our_guard or isinstance(args[0], Snapshot)
        with self._recorder.paused(), silence() if is_ours else nullcontext(), original(*args) as rewinder:
            yield rewinder

    def _another_guard_comes_or_goes(self) -> None:
        self._end_run(finished=True)
        self._recorder.turn(on=not self._is_anothers)

    # The run.

    @contextmanager
    def _working(self) -> Iterator[None]:
        self._busy += 1
        try:
            yield
        finally:
            self._busy -= 1
            self._after_an_event()

    def _after_an_event(self) -> None:
        self._busy += 1
        with suppress(OSError):  # it is said at the end
            self._ledger.save()
        self._busy -= 1
        if self._events is not None and self._events.should_stop:
            raise SystemExit(1)

    def _begin_batch(self, roots: list[Tensor], frame: FrameType) -> None:
        where = caller_of_backward(frame)
        with self._working():
            if self._events is not None:
                self._events.end_batch()
                self._note_cost()
        if self._preflight is not None:
            self._preflight.before_backward()
        with self._working():
            if self._models.is_empty and self._runs < MOST_RUNS:
                self._end_run(finished=True)
            if self._events is None or self._recorder.is_on or self._places.is_new(where):
                with self._sparing_the_script():
                    self._look_around(roots, frame)
            if self._events is not None:
                self._where = where
                self._ledger.turn_to(name_of(*where))
                self._events.begin_batch(where, roots)
                self._come_first()

    @contextmanager
    def _sparing_the_script(self) -> Iterator[None]:
        try:
            yield
        except WrongOption:
            raise
        except Exception as error:
            log.debug("the script's models could not be found", exc_info=True)
            say(f"the guard stops here, as it cannot find what is trained ({type(error).__name__}: {error})")
            self.leave()
            self._events = None

    def _look_around(self, roots: list[Tensor], frame: FrameType) -> None:
        """Where no optimizer says what is trained, any tensor that gets a gradient is."""
        leaves = [node.variable for node in nodes_behind(roots) if hasattr(node, "variable")]
        if not self._runs:  # they may be older than the guard, or have come from another process
            self._optimizers.update((id(each), each) for each in optimizers_at_hand(frame))
        optimizers = [each for key, each in self._optimizers.items() if key not in self._adopted]
        optimizers = [each for each in optimizers if hasattr(each, "param_groups") and innermost(each) is each]
        self._adopted.update((id(each), each) for each in optimizers)
        trained = [tensor for tensor in parameters_of(optimizers) if tensor.requires_grad]
        is_by_hand = not self._optimizers and not any(isinstance(leaf, nn.Parameter) for leaf in leaves)
        callees = {id(e.callee): e.callee for e in self._recorder.recording.entries() if e.opaque}.values()
        called = [callee for callee in callees if isinstance(callee, nn.Module)]
        is_new = self._models.find([*trained, *leaves * is_by_hand], leaves, called, frame)
        self._models.note_use([*trained, *leaves], has_optimizers=bool(self._optimizers))
        if self._events is None and not self._models.is_empty:
            self._begin_run()
        elif is_new and self._hurries < MOST_RUNS:
            self._hurries += 1
            self._state.schedule.hurry()
        if self._events is not None:
            self._events.adopt(optimizers, frame)

    def _begin_run(self) -> None:
        self._options = resolved(self._asked, self._models, is_strict=not self._runs)
        host = ScriptHost(self._models, self._recorder.recording.whole)
        self._outputs.take_over(host)
        self._state, host.updates, self._runs = State(self._options), self._updates, self._runs + 1
        self._ledger.is_first_rank = host.rank == 0
        self._places = Places(scheduled=self._options.every_n_steps is not None)
        self._events = ScriptEvents(host, ScriptRun(host, self._options, self._state, self._ledger), 0, self._recorder)
        self._events.after_update = self._after_an_event

    def _follow(
        self, run: Callable[[], None], roots: list[Tensor], cotangents: list[Any], *, keeps_graph: bool
    ) -> None:
        events, recorder, where, self._where = self._events, self._recorder, self._where, None
        assert events is not None and where is not None
        inside, reports = recorder.enter_the_running_call(), self._ledger.added
        recover = partial(self._recover, roots, cotangents, inside) if recorder.is_on else None
        try:
            with self._working():
                events.backward(run, roots, cotangents, recover)
        finally:
            if recorder.is_on:
                recorder.recording.backward_has_run(() if keeps_graph else nodes_behind(roots))
            is_owed = events.host.was_asked and self._ledger.added == reports
            self._places.had_its_turn(where, events.batches - 1, is_owed=is_owed)
            recorder.turn(on=not events.host.unsupported and self._expects_a_check(events, events.host.was_asked))

    def _expects_a_check(self, events: ScriptEvents, was_due: bool) -> bool:
        """After a batch that was due, the schedule has yet to be planned anew."""
        schedule, coming = self._state.schedule, range(events.batches, events.batches + self._places.lead())
        is_scheduled = any(map(schedule.may_claim, coming)) and not (was_due and self._options.every_n_steps is None)
        is_early = was_due and self._options.every_n_steps is None and schedule.after(coming[0] - 1) in coming
        return is_scheduled or is_early or self._places.expects_a_check(events.batches)

    def _recover(self, roots: list[Tensor], cotangents: list[Any], inside: Any) -> Program:
        if inside is not None:
            is_module = isinstance(inside, nn.Module) and _torch.compiled_from(inside) is None
            raise Abort(INSIDE, Trouble.THIS_BATCH if is_module else Trouble.OTHER)
        trained, error = set(map(id, self._models.parameters())), self._recorder.error
        program = Program(self._recorder.recording, roots, cotangents, nodes_behind(roots), trained)
        if error is not None and any(getattr(value, "grad_fn", None) for value in tensors_in(program.batch)):
            raise Abort(f"the step could not be recorded ({error}).")
        return program

    def _note_cost(self) -> None:
        schedule, row = self._state.schedule, self._ledger.row
        if row is not None and self._events is not None and self._events.host.was_asked:
            row.obstacle = self._events.host.obstacle or row.obstacle
            if row.verdicts and not self._events.host.obstacle:
                row.seconds, row.step_seconds = schedule.costs()

    def _end_run(self, *, finished: bool) -> None:
        if (events := self._events) is None:
            return
        self._busy += 1
        try:
            with self._recorder.paused():
                events.close(finished=finished)
        finally:
            self._note_cost()
            self._busy, self._events, self._where, self._updates = self._busy - 1, None, None, events.host.updates
            self._models.on_loss = lambda: None
            self._models = Models(self._model_is_gone)

    def _model_is_gone(self) -> None:
        """Its weights and gradients go with the run. Ranks may not lose theirs at the same moment."""
        is_quiet = not (self._busy or self._is_inside or is_checking() or is_capturing() or sys.is_finalizing())
        is_here = threading.get_ident() == self._recorder.thread and _torch.running_node() is None
        is_quiet &= not self._recorder.is_busy
        is_alone = self._events is not None and self._events.host.world_size == 1
        if is_quiet and is_here and is_alone and self._models.is_empty and self._runs < MOST_RUNS:
            with suppress(BrokenGradientError):  # it is said at the end
                self._end_run(finished=True)


def _is_called_by_us() -> bool:
    """Beyond the wrappers, as when the guard repeats an optimizer's step, or writes its evidence."""
    frame: FrameType | None = sys._getframe(1)
    while frame := frame and frame.f_back:
        name = str(frame.f_globals.get("__name__"))
        if name.startswith(("gradguard.guard.", "gradguard.outputs.")) and name != "gradguard.guard.patches":
            return name != "gradguard.guard.optimizer_steps"
    return False
