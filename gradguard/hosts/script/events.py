"""Turn a script's backward passes and updates into the guard's events. A batch lasts from one such pass to the next."""

import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from gradguard.guard.device import device_of_step
from gradguard.hosts.loop.events import LoopEvents
from gradguard.hosts.script.host import ScriptHost, ScriptRun
from gradguard.hosts.script.recovery.frames import frames_from, variables_of
from gradguard.hosts.script.recovery.program import Program
from gradguard.hosts.script.recovery.recorder import Recorder


class ScriptEvents(LoopEvents):
    host: ScriptHost
    _run: ScriptRun

    def __init__(self, host: ScriptHost, run: ScriptRun, batches: int, recorder: Recorder) -> None:
        super().__init__(host, run, batches)
        self._recorder, self._listens = recorder, False
        self._owns_gradients = self._has_seen_backward = True
        self._midway: Any = None
        """An optimizer that was found from inside its closure, too late to hear that return."""
        self.after_update: Callable[[], None] = lambda: None

    def adopt(self, optimizers: list[Any], frame: FrameType) -> None:
        """Before any has stepped, it matters how many there are: each loss may be meant for one of them."""
        for optimizer in optimizers:
            if not any(optimizer is each for each in self.host.optimizers()):
                self._optimizers.adopt(optimizer)
        for each in frames_from(frame) if optimizers else ():
            if each.f_code.co_name == "step" and (owner := variables_of(each).get("self")) is not None:
                self._midway = next((one for one in optimizers if one is owner), self._midway)

    def end_batch(self) -> None:
        self._end_batch()

    def begin_batch(self, place: tuple[str, int], roots: list[Tensor]) -> None:
        self._thread = threading.get_ident()
        self._optimizers.batch_begins()
        self._look_for_misuse()
        self.batches, self._is_open, self.host.was_asked, self.host.obstacle = self.batches + 1, True, False, ""
        if self._recorder.is_on:
            self.host.device = device_of_step(self.host.model, roots)
        self._listens = self._run.batch_begins(self.batches - 1, place)

    @property
    def is_followed(self) -> bool:
        return self._run.is_followed

    def warn_once(self, text: str) -> None:
        self._run.warn_once(text)

    def yields_to_capture(self) -> bool:
        return self._run.yields_to_capture()

    def backward(
        self, run: Callable[[], None], roots: list[Tensor], cotangents: list[Any], recover: Callable[[], Program] | None
    ) -> None:
        if not self._listens:
            return run()
        loss, self.host.recover = _loss_of(roots, cotangents), recover
        try:
            self._run.step_begins(([], self.batches))
        finally:
            self.host.recover = None
        self._run.step_ends(loss)
        self._run.backward_begins(None, loss, roots[0].grad_fn)
        try:
            run()
        except BaseException:
            self._run.step_ends(None)
            self._run.drop_batch()
            raise
        try:
            with self._halting():
                self._run.backward_ends()
        finally:
            self._run.let_go_of_the_step()
        self._versions = self._weight_versions() if self._is_between_updates else None
        return None if self._midway is None else self._before_update(self._midway)

    def _before_update(self, optimizer: Any) -> None:
        pause = self._recorder.pause()
        try:
            super()._before_update(optimizer)
        finally:
            self._recorder.resume(pause)
            self.after_update()

    def _after_update(self, optimizer: Any) -> None:
        self._midway = None
        if not self._recorder.is_on:
            return super()._after_update(optimizer)
        with self._recorder.paused():
            super()._after_update(optimizer)
            return self._recorder.recording.new_window()


def _loss_of(roots: list[Tensor], cotangents: list[Any]) -> Tensor:
    if len(roots) == 1 and cotangents[0] is None:
        return roots[0].detach()
    with torch.no_grad():
        parts = [r.sum() if c is None else (r * c.conj()).real.sum() for r, c in zip(roots, cotangents, strict=True)]
        return sum(parts[1:], parts[0])


def nodes_behind(roots: list[Tensor]) -> list[Any]:
    nodes: list[Any] = list(dict.fromkeys(root.grad_fn for root in roots if root.grad_fn is not None))
    seen = {None, *nodes}
    for node in nodes:
        for earlier, _ in node.next_functions:
            if earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)
    return nodes
