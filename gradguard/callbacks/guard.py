"""The callback. Its hooks only delegate."""

import logging
import os
from collections import deque
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Literal

from torch import Tensor

from gradguard.arguments import listed, suggesting_options
from gradguard.callbacks import _lightning
from gradguard.callbacks.fit import Fit
from gradguard.callbacks.options import Options
from gradguard.callbacks.state import State
from gradguard.progress import say
from gradguard.report import Report
from gradguard.verdict.allow import Allowances, AllowEntry

MOST_REPORTS = 256


class GradGuard(_lightning.Callback):
    """Check backprop against finite differences during training, and stop the run on a broken gradient.

    Args:
        every_n_steps: Check training batches 0, n, 2n and so on, counted across epochs and resumes.
            By default a few early batches are checked, and then as many as ``max_overhead`` allows.
        max_overhead: The share of training time that the default schedule may spend.
        on_failure: ``"raise"`` a ``BrokenGradientError`` or ``"stop"`` the fit, both before the update,
            or ``"warn"`` and go on.
        cuts: Whether a ``detach`` or the like that removes part of a gradient gives a warning or a failure.
        include: Globs over parameter names. Only the parameters that match one are checked.
        exclude: Globs over parameter names that are not checked.
        max_tensors: The most parameter tensors in one check. The sample rotates, least recently checked first.
        allow: Deliberate surrogates and cuts: module-name globs, ``"file.py:line"``, and Module or Function classes.
        alerts: Callables that get the report of a failure, of its clearing, and of a guard gone blind.
        watch_nonfinite: Look for NaN and infinity in the gradient of every step.
        evidence: Where a failure writes its batch and weights. True means beside the logs, and False nowhere.
        loss_fn: ``loss_fn(module, batch)`` gives the loss to check, for a ``training_step`` that cannot run again.
    """

    @suggesting_options
    def __init__(
        self,
        *,
        every_n_steps: int | None = None,
        max_overhead: float = 0.01,
        on_failure: Literal["raise", "stop", "warn"] = "raise",
        cuts: Literal["warn", "fail"] = "warn",
        include: str | Sequence[str] = (),
        exclude: str | Sequence[str] = (),
        max_tensors: int | None = None,
        allow: Sequence[AllowEntry] = (),
        alerts: Sequence[Callable[[Report], object]] = (),
        watch_nonfinite: bool = True,
        evidence: bool | str | os.PathLike[str] = True,
        loss_fn: Callable[[Any, Any], Tensor] | None = None,
    ) -> None:
        self._options = Options(
            every_n_steps=every_n_steps,
            max_overhead=max_overhead,
            on_failure=on_failure,
            cuts=cuts,
            include=listed(include),
            exclude=listed(exclude),
            max_tensors=max_tensors,
            allow=Allowances(listed(allow)),
            alerts=listed(alerts),
            watch_nonfinite=watch_nonfinite,
            evidence=evidence,
            loss_fn=loss_fn,
        )
        self._state = State(self._options)
        self._reports: deque[Report] = deque(maxlen=MOST_REPORTS)
        self._fit: Fit | None = None

    @property
    def reports(self) -> list[Report]:
        """The most recent reports, oldest first."""
        return list(self._reports)

    @cached_property  # Lightning asks at every hook
    def state_key(self) -> str:
        # Options that users change before resuming from a failure, such as allow, stay out of the key.
        named = {name: getattr(self._options, name) for name in ("every_n_steps", "include", "exclude", "max_tensors")}
        return f"GradGuard{ {name: value for name, value in named.items() if value} or '' }"

    def state_dict(self) -> dict[str, Any]:
        return self._state.save()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        try:
            self._state = State.load(self._options, state_dict)
        except ValueError as error:  # our bookkeeping is no reason to refuse a checkpoint
            say(f"starting afresh, as the guard's state in this checkpoint cannot be read: {error}.", logging.WARNING)

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        self._options.require_matches(pl_module)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if _lightning.batch_number(trainer) < 0:
            self._state = State(self._options)
        self._fit = Fit(trainer, pl_module, self._options, self._state, self._reports)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if self._fit:
            self._fit.begin_batch()

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self._fit:
            self._fit.end_batch()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._end(finished=True)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._end(finished=False)

    def _end(self, *, finished: bool) -> None:
        fit, self._fit = self._fit, None
        if fit:
            fit.end(finished=finished)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_fit": None}
