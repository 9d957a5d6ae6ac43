"""Keep a run going on whatever a script is training, and record the steps that it may check."""

import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import FrameType
from typing import Any

from torch import Tensor, nn

from gradguard import _torch
from gradguard.errors import Abort, BrokenGradientError, Trouble
from gradguard.guard.device import is_capturing
from gradguard.guard.options import Options
from gradguard.guard.selection import parameters_of
from gradguard.guard.state import State
from gradguard.hosts.loop.wrappers import innermost
from gradguard.hosts.script.events import ScriptEvents, nodes_behind
from gradguard.hosts.script.host import ScriptHost, ScriptRun
from gradguard.hosts.script.ledger import Ledger
from gradguard.hosts.script.models import Models, optimizers_at_hand
from gradguard.hosts.script.names import resolved
from gradguard.hosts.script.outputs import Outputs
from gradguard.hosts.script.places import Places, caller_of_backward, name_of
from gradguard.hosts.script.recovery.program import Program
from gradguard.hosts.script.recovery.recorder import Recorder
from gradguard.hosts.script.request import WrongOption
from gradguard.progress import log, say
from gradguard.replay.context import is_checking
from gradguard.tensors import tensors_in

MOST_RUNS = 16
"""Models in turn that get early checks of their own. A script may make one for each sample."""
DISCONNECTED = (
    "the loss at {} is not computed from any weight by PyTorch's operations, so it trains nothing. "
    "Look for .item(), NumPy, or a new tensor made of the model's output."
)
INSIDE = (
    "backward is called inside compiled code or a custom Function, where the guard cannot record. "
    "Compile the model, or the function that computes the loss, and call backward outside."
)


class Runs:
    """One at a time. It ends when the script has dropped all its models, and the next begins with their successors."""

    def __init__(self, options: Options, ledger: Ledger, outputs: Outputs, recorder: Recorder) -> None:
        self._asked, self._ledger, self._outputs, self._recorder = options, ledger, outputs, recorder
        self._models, self._places = Models(self._model_is_gone), Places(scheduled=False)
        self.events: ScriptEvents | None = None
        self._optimizers = weakref.WeakValueDictionary[int, Any]()
        self._adopted = weakref.WeakValueDictionary[int, Any]()
        self.where: tuple[str, int] | None = None
        """Of the batch that has begun, until its backward pass."""
        self._runs = self._hurries = self._updates = 0
        self.is_busy = self.has_left = False

    def meet(self, optimizer: Any) -> None:
        """It has just been made."""
        self._optimizers[id(optimizer)] = optimizer
        if self._hurries < MOST_RUNS and threading.get_ident() == self._recorder.thread:
            with self._recorder.paused():
                if not self._models.uses(p for p in parameters_of([optimizer]) if p.requires_grad):
                    self._places.expect_another(self.events.batches if self.events else 0)
                    self._recorder.turn(on=True)

    def end_batch(self) -> None:
        if self.events is not None:
            self.events.end_batch()
            self._note_cost()
            self.after_an_event()

    def begin_batch(self, roots: list[Tensor], frame: FrameType) -> None:
        where = caller_of_backward(frame)
        if self._models.is_empty and self._runs < MOST_RUNS:
            self.end(finished=True)
        if self.events is None or self._recorder.is_on or self._places.is_new(where):
            try:
                self._look_around(roots, frame)
            except WrongOption:
                raise
            except Exception as error:
                log.debug("the script's models could not be found", exc_info=True)
                say(f"the guard stops here, as it cannot find what is trained ({type(error).__name__}: {error})")
                self.leave()
        if self.events is not None:
            self.where = where
            self._ledger.turn_to(name_of(*where))
            self.events.begin_batch(where, roots)

    def backward(self, run: Callable[[], None], roots: list[Tensor], cotangents: list[Any], *, frees: bool) -> None:
        events, recorder, where, self.where = self.events, self._recorder, self.where, None
        assert events is not None and where is not None
        inside, reports = recorder.enter_the_running_call(), self._ledger.added
        recover = partial(self._recover, roots, cotangents, inside) if recorder.is_on else None
        try:
            events.backward(run, roots, cotangents, recover)
        finally:
            if recorder.is_on:
                recorder.recording.backward_has_run(nodes_behind(roots) if frees else ())
            is_owed = events.host.was_asked and self._ledger.added == reports
            self._places.had_its_turn(where, events.batches - 1, is_owed=is_owed)
            recorder.turn(on=not events.host.unsupported and self._expects_a_check(events.batches))
            self.after_an_event()

    def after_an_event(self) -> None:
        if self._ledger.has_news:
            with suppress(OSError):  # it is said at the end
                self._ledger.save()
        if self.events is not None and self.events.should_stop:
            raise SystemExit(1)

    def end(self, *, finished: bool) -> None:
        if (events := self.events) is None:
            return
        was_busy, self.is_busy = self.is_busy, True
        try:
            with self._recorder.paused():
                events.close(finished=finished)
        finally:
            self._note_cost()
            self.is_busy, self.events, self.where, self._updates = was_busy, None, None, events.host.updates
            self._models.on_loss = lambda: None
            self._models = Models(self._model_is_gone)

    def leave(self) -> None:
        """Without a word, as in a forked process."""
        self._recorder.turn(on=False)
        if self.events is not None:
            self.events.stand_aside()
        self.events, self.has_left = None, True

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
        if self.events is None and not self._models.is_empty:
            self._begin_run()
        elif is_new and self._hurries < MOST_RUNS:
            self._hurries += 1
            self._state.schedule.hurry()
        if self.events is not None:
            self.events.adopt(optimizers, frame)

    def _begin_run(self) -> None:
        self._options = resolved(self._asked, self._models, is_strict=not self._runs)
        host = ScriptHost(self._models, self._recorder.recording.whole)
        self._outputs.take_over(host)
        self._state, host.updates, self._runs = State(self._options), self._updates, self._runs + 1
        self._ledger.is_first_rank = host.rank == 0
        self._places = Places(scheduled=self._options.every_n_steps is not None)
        self.events = ScriptEvents(host, ScriptRun(host, self._options, self._state, self._ledger), 0, self._recorder)
        self.events.after_update = self.after_an_event

    def _expects_a_check(self, batch: int) -> bool:
        """After a batch that was due, the default schedule has yet to be planned anew."""
        assert self.events is not None
        schedule, coming = self._state.schedule, range(batch, batch + self._places.lead())
        if self.events.host.was_asked and self._options.every_n_steps is None:
            return schedule.after(batch - 1) in coming or self._places.expects_a_check(batch)
        return any(map(schedule.may_claim, coming)) or self._places.expects_a_check(batch)

    def _recover(self, roots: list[Tensor], cotangents: list[Any], inside: Any) -> Program:
        if inside is not None:
            is_module = isinstance(inside, nn.Module) and _torch.compiled_from(inside) is None
            raise Abort(INSIDE, Trouble.THIS_BATCH if is_module else Trouble.OTHER)
        trained, error = set(map(id, self._models.parameters())), self._recorder.error
        program = Program(self._recorder.recording, roots, cotangents, nodes_behind(roots), trained)
        if error is not None and any(getattr(value, "grad_fn", None) for value in tensors_in(program.batch)):
            raise Abort(f"the step could not be recorded ({error}).")
        if self._optimizers and trained.isdisjoint(program.thawed) and self._recorder.recording.has_called_a_model:
            assert self.events is not None and self._ledger.row is not None
            self.events.warn_once(DISCONNECTED.format(self._ledger.row.loss))
        return program

    def _note_cost(self) -> None:
        schedule, row = self._state.schedule, self._ledger.row
        if row is not None and self.events is not None and self.events.host.was_asked:
            row.obstacle = self.events.host.obstacle or row.obstacle
            if row.verdicts and not self.events.host.obstacle:
                row.seconds, row.step_seconds = schedule.costs()

    def _model_is_gone(self) -> None:
        """Its weights and gradients go with the run. Ranks may not lose theirs at the same moment."""
        is_busy = self.is_busy or self._recorder.is_busy or is_checking() or is_capturing() or sys.is_finalizing()
        is_here = threading.get_ident() == self._recorder.thread and _torch.running_node() is None
        is_alone = self.events is not None and self.events.host.world_size == 1
        if is_here and is_alone and not is_busy and self._models.is_empty and self._runs < MOST_RUNS:
            with suppress(BrokenGradientError):  # it is said at the end
                self.end(finished=True)
