"""The other guards in a script: its own, and those that its Lightning and Hugging Face trainers are given."""

import random
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from gradguard.guard.guard import Guard
from gradguard.guard.options import Options
from gradguard.guard.run import Run
from gradguard.guard.state import State
from gradguard.hosts.script.host import ScriptRun
from gradguard.hosts.script.imports import ImportHooks
from gradguard.hosts.script.lasting import LastingPatches
from gradguard.hosts.script.ledger import Ledger
from gradguard.hosts.script.outputs import Outputs
from gradguard.report import Report

_METHODS = {
    "pytorch_lightning.trainer.trainer": "fit",
    "lightning.pytorch.trainer.trainer": "fit",
    "transformers.trainer": "train",
}


class _Shared(deque[Report]):
    """Adds to another guard's reports, and to the ledger."""

    def __init__(self, *targets: deque[Report]) -> None:
        self._targets = targets

    def append(self, report: Report) -> None:
        for target in self._targets:
            target.append(report)

    def pop(self) -> Report:  # type: ignore[override]
        return [target.pop() for target in self._targets][0]  # noqa: RUF015


class Trainers:
    def __init__(self, options: Options, ledger: Ledger, outputs: Outputs, on_change: Callable[[], None]) -> None:
        """``on_change`` is called when another guard's run begins or ends."""
        self._options, self._ledger, self._outputs, self._on_change = options, ledger, outputs, on_change
        self._runs = weakref.WeakKeyDictionary[Run, State]()
        self.have_our_guard = False
        self.patches = LastingPatches()
        self.patches.wrap(Run, "__init__", self._run_begins)
        self.patches.wrap(Run, "run_ends", self._run_ends)

    @property
    def are_training(self) -> bool:
        return bool(self._runs)

    def attach_to_any(self, imports: ImportHooks) -> None:
        for module in _METHODS:
            imports.around(module, partial(self._around_import, module))

    def note_cost(self) -> None:
        for state in self._runs.values() if self._ledger.row else ():
            self._ledger.row.seconds, self._ledger.row.step_seconds = state.schedule.costs()  # type: ignore[union-attr]

    def _run_begins(self, original: Any, run: Run, host: Any, options: Options, state: State, reports: Any) -> None:
        if not isinstance(run, ScriptRun):
            self._runs[run] = state
            self._on_change()
            self.have_our_guard = getattr(host, "is_attached", False)
            if self.have_our_guard:
                self._outputs.take_over(host)
            self._ledger.turn_to(type(host.model).__name__)
            self._ledger.is_first_rank, reports = host.rank == 0, _Shared(reports, self._ledger)
        original(run, host, options, state, reports)

    def _run_ends(self, original: Any, run: Run, *, finished: bool) -> None:
        try:
            original(run, finished=finished)
        finally:
            self.note_cost()
            if self._runs.pop(run, None) is not None:
                self.have_our_guard = False
                self._on_change()

    @contextmanager
    def _around_import(self, module: str) -> Iterator[None]:
        yield
        self.patches.wrap(sys.modules[module].Trainer, _METHODS[module], partial(self._train, _METHODS[module]))

    def _train(self, method: str, original: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        def callbacks() -> list[Any]:
            return (trainer if method == "fit" else trainer.callback_handler).callbacks  # type: ignore[no-any-return]

        if any(isinstance(each, Guard) for each in callbacks()):
            return original(trainer, *args, **kwargs)
        callbacks().append(guard := _guard_for(method)(self._options))
        try:
            return original(trainer, *args, **kwargs)
        finally:
            callbacks()[:] = [each for each in callbacks() if each is not guard]
            guard.detach()


def _guard_for(method: str) -> Any:
    state = random.getstate()  # an import may draw
    if method == "fit":
        from gradguard.hosts.script.attached.lightning import Attached
    else:
        from gradguard.hosts.script.attached.transformers import Attached  # type: ignore[assignment,unused-ignore]
    random.setstate(state)
    return Attached
