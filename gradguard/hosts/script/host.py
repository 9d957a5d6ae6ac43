"""A script, as the guard sees it."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from gradguard.check import obstacle_from
from gradguard.errors import Abort, Trouble
from gradguard.guard.real_step import RealStep
from gradguard.guard.run import Run
from gradguard.hosts.loop.host import LoopHost
from gradguard.hosts.loop.wrappers import layers_of
from gradguard.hosts.script.models import Models
from gradguard.hosts.script.recovery.program import Program
from gradguard.hosts.script.recovery.snapshot import Snapshot
from gradguard.measurement import Obstacle
from gradguard.report import Report
from gradguard.step.peers import Peers
from gradguard.step.reach import tensors_within
from gradguard.step.step import See, Start

UNRECORDED = "the forward pass of this loss ran before a check was known to be due."


class _Optimizers:
    """A list that keeps none of them alive: the state of one is as large as the model."""

    def __init__(self) -> None:
        self._references: list[weakref.ref[Any]] = []

    def __iter__(self) -> Iterator[Any]:
        return iter([each for reference in self._references if (each := reference()) is not None])

    def __len__(self) -> int:
        return sum(reference() is not None for reference in self._references)

    def __setitem__(self, whole: slice, optimizers: Iterable[Any]) -> None:
        self._references = list(map(weakref.ref, optimizers))

    def append(self, optimizer: Any) -> None:
        self[:] = [*self, optimizer]


class ScriptHost(LoopHost):
    """The arguments of a step are the constants that its loss has read, and a number that stands for its calls."""

    recovers_steps = True

    def __init__(self, models: Models, whole: set[str]) -> None:
        super().__init__(models, [], None)
        self.layers = [*models.wrappers, *(root for name, root in models.named_modules() if name in models.roots)]
        self.unsupported = next(filter(None, (LoopHost(each, [], None).unsupported for each in self.layers)), None)
        self._optimizers, self._whole = _Optimizers(), whole  # type: ignore[assignment]
        self.layers, self._models = [models], models
        self.recover: Callable[[], Program] | None = None
        """While a loss is on its way to backward, and has been recorded."""
        self.was_asked, self.obstacle = False, ""
        self._programs = weakref.WeakValueDictionary[int, Program]()

    def recorded_state(self, arguments: tuple[Any, ...]) -> Start | Obstacle:
        """What the step has turned out to need is added."""
        self.was_asked, (batch, number) = True, arguments
        try:
            if (program := self._programs.get(number)) is not None:
                return self._complete(Snapshot(self._whole), program, batch)
            if self.recover is None:
                raise Abort(UNRECORDED, Trouble.THIS_BATCH)
            program = self._programs[number] = self.recover()
            batch += program.batch
            snapshot, program.snapshot = program.snapshot or Snapshot(self._whole), None
            return self._complete(snapshot, program, batch)
        except (Exception, Abort) as error:
            self.obstacle = (obstacle := obstacle_from(error)).reason
            return obstacle

    def _complete(self, snapshot: Snapshot, program: Program, batch: list[Any]) -> Snapshot:
        callees = [entry.callee for entry in program.entries if entry.opaque]
        self._models.wrappers.update(w for each in callees if isinstance(each, nn.Module) for w in layers_of(each)[:-1])
        roots = [root for name, root in self._models.named_modules() if name in self._models.roots]
        snapshot.add(
            [*callees, *(root for root in roots if root is not self._models), *batch, *self.model.parameters()]
        )
        for key in program.thawed & snapshot.tensors.keys():  # it may have been saved for an evaluation
            snapshot.tensors[key].requires_grad = True
        snapshot.root, snapshot.inputs, snapshot.program = self.model, tensors_within(batch), program
        kinds = (entry.autocast.get(self.device.type) for entry in program.entries)
        self._autocast = next(filter(None, kinds), None)
        return snapshot

    def run_again(self, arguments: tuple[Any, ...], backward: int, see: See) -> Tensor:
        self.layers = list(self._models.wrappers)
        try:
            return self.run_quietly(lambda: self._programs[arguments[1]](arguments[0], see), see)
        finally:
            self.layers = [self._models]

    def loss_scale(self) -> float:
        """A scaler's factor is one more call of the step."""
        return 1.0


class ScriptRun(Run):
    @property
    def is_followed(self) -> bool:
        return self._follower.trail is not None

    def _settle(self, report: Report, real: RealStep | None, peers: Peers) -> None:
        if report.verdict == "fail" and real is not None and isinstance(real.start, Obstacle):
            option = self._host.usage.format(f"every_n_steps={real.arguments[1] - 1 or 1}")
            report = report._with_note(f"This step was not recorded. To have it searched, run again with {option}")
        super()._settle(report, real, peers)

    def let_go_of_the_step(self) -> None:
        """No event will say when the script is done with its model."""
        if self._real is not None and self._real.start is not None:
            self._real = replace(self._real, start=None, arguments=([], self._real.arguments[1]))
