"""Follow one fit from batch to batch, and step in around its backward passes and updates."""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradguard.callbacks import _lightning, rerun
from gradguard.callbacks.attempt import Attempt
from gradguard.callbacks.checker import Checker
from gradguard.callbacks.clock import Clock
from gradguard.callbacks.coverage import spare_bytes
from gradguard.callbacks.options import Options
from gradguard.callbacks.outcome import Halt, Outcomes
from gradguard.callbacks.selection import Selection
from gradguard.callbacks.shadows import Shadows
from gradguard.callbacks.state import State
from gradguard.callbacks.support import unsupported
from gradguard.callbacks.watch import Watch
from gradguard.errors import TryAgain
from gradguard.report import Report
from gradguard.step.capture import Backprop, Capture
from gradguard.step.peers import gather_from_ranks
from gradguard.step.step import Start

MOST_POSTPONED = 20
"""Batches in a row that may put off a due check before it counts as inconclusive."""
LOOK_AROUND_EVERY = 8
"""Batches between looks for parameters that have been unfrozen or have begun to get a gradient."""


class Fit:
    def __init__(self, trainer: Any, module: Any, options: Options, state: State, reports: deque[Report]) -> None:
        self._trainer, self._module, self._options = trainer, module, options
        self._schedule, self._coverage = state.schedule, state.coverage
        self._device, self._shadows = trainer.strategy.root_device, Shadows()
        self._checker, self._selection = Checker(trainer, module, options), Selection(trainer, module)
        self._clock, self._watch = Clock(state.schedule, self._device), Watch(self._checker, state.said, self._device)
        self._outcomes = Outcomes(trainer, module, options, state.said, reports)
        self._unsupported = unsupported(trainer, module)
        self._parameters: dict[str, Tensor] = dict(module.named_parameters())
        self._attempt: Attempt | None = None
        self._last: Report | None = None
        self._due = self._watching = False
        self._batch = self._backwards = self._postponed = 0
        self._after_fit: Callable[[], None] = lambda: None
        if options.every_n_steps is None:  # a resume is when code, libraries and hardware change
            self._schedule.hurry()
        if self._unsupported:
            self._settle(Report("inconclusive", reason=self._unsupported), None, blind=True)

    def begin_batch(self) -> None:
        self._shadows.remove()
        if self._unsupported:
            return
        trainer, self._batch = self._trainer, _lightning.batch_number(self._trainer)
        self._clock.begin_batch()
        self._due, self._backwards, self._last = self._schedule.claim(self._batch), 0, None
        self._watching = (self._options.watch_nonfinite or self._due) and self._scaler() is None
        if self._due or self._batch % LOOK_AROUND_EVERY == 0:
            self._parameters = dict(self._module.named_parameters())
        elif not self._watching and self._module.automatic_optimization:
            return
        self._shadows.wrap(trainer.strategy, "training_step", self._training_step)
        self._shadows.wrap(trainer.strategy, "backward", self._note_loss)
        self._shadows.wrap(trainer.precision_plugin, "backward", self._backward)
        if self._options.on_failure == "stop":
            self._shadows.wrap(_lightning.optimization_loop(trainer), "run", self._halting)
        for optimizer in trainer.optimizers:
            with suppress(AttributeError):  # wrappers such as Lookahead often skip Optimizer.__init__
                self._shadows.keep(optimizer.register_step_pre_hook(self._before_step))

    def end_batch(self) -> None:
        self._shadows.remove()
        if self._unsupported:
            return
        self._release_state()
        self._clock.end_batch()
        self._selection.end_batch(self._backwards, checked=self._last is not None)
        if self._options.watch_nonfinite and (scaler := self._scaler()):
            self._watch.follow_scaler(scaler.get_scale())
        if self._last is not None:
            self._schedule.checked(self._batch, self._clock.checking)
            if self._checker.distributed:
                self._schedule.next_batch = gather_from_ranks(self._schedule.next_batch)[0]
            self._outcomes.reporter.introduce(self._last, self._clock.checking, self._schedule.next_batch)
        if self._outcomes.reporter.picture_is_stale():
            with self._clock.charging():
                self._outcomes.reporter.redraw()

    def end(self, *, finished: bool) -> None:
        self._shadows.remove()
        self._release_state()
        self._after_fit()
        if finished:
            eligible, schedule = self._eligible(), self._schedule
            uncovered = [name for name in eligible if name not in self._coverage.covered]
            self._outcomes.reporter.conclude(uncovered, len(eligible), schedule.overhead, early=schedule.is_in_debt)

    def _training_step(self, original: Callable[..., Any], *arguments: Any) -> Any:
        """The last moment before the user's code, after every hook that may change the batch or the generators."""
        self._release_state()
        attempt = self._attempt = Attempt(arguments)
        if self._due and self._backwards == 0 and not any(map(torch.nn.parameter.is_lazy, self._parameters.values())):
            with self._clock.charging():
                attempt.start = self._checker.save_state(arguments, with_weights=self._selection.spans_updates)
                if isinstance(attempt.start, Start) and self._options.loss_fn is None:
                    attempt.start.listener.turn(on=True)
        elif self._watching:
            self._watch.before_forward()
        result = original(*arguments)
        loss = rerun.loss_in(result)
        if isinstance(attempt.start, Start):
            attempt.start.listener.turn(on=False)
        if not self._module.automatic_optimization:
            self._release_state()
        elif isinstance(loss, Tensor):
            attempt.loss = loss.detach().clone() if self._due else loss.detach()
        return result

    def _note_loss(self, original: Callable[..., Any], loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        if self._attempt is not None and not self._module.automatic_optimization:
            self._attempt.loss, self._attempt.ordinal = loss.detach(), self._backwards
        return original(loss, *args, **kwargs)

    def _backward(self, original: Callable[..., Any], scaled: Tensor, *args: Any, **kwargs: Any) -> None:
        attempt, ordinal = self._attempt, self._backwards
        self._backwards += 1
        if attempt is None or attempt.start is None or not self._selection.wants(ordinal):
            original(scaled, *args, **kwargs)
            self._after_backward(attempt)
            return
        with self._clock.charging():
            room = float("inf") if self._checker.distributed else spare_bytes(self._device)
            eligible = self._eligible()
            sample = self._coverage.sample(eligible, room)
        with Capture(sample, grad_is_local=self._trainer.world_size == 1) as capture:
            original(scaled, *args, **kwargs)
        self._after_backward(attempt)
        with self._clock.charging():
            optimized, seed = self._selection.optimized(self._parameters), self._batch * 1024 + ordinal
            result = self._checker.check(attempt, partial(self._backprop, capture, attempt, scaled), optimized, seed)
            report = self._postponing(self._checker.agree(result))
            if report is not None:
                self._coverage.record(sample, report, out_of_memory=self._checker.ran_out_of_memory)
                self._warn_of_strays(optimized)
        if report is not None:
            self._settle(self._coverage.noting_shortage(report, len(sample), len(eligible)), attempt)

    def _backprop(self, capture: Capture, attempt: Attempt, scaled: Tensor) -> Backprop:
        scaler = self._scaler()
        accumulated = self._trainer.accumulate_grad_batches if self._module.automatic_optimization else 1
        attempt.scale = (scaler.get_scale() if scaler else 1.0) / accumulated
        return self._selection.answerable(capture.result(attempt.loss_behind(scaled), attempt.scale), self._parameters)

    def _postponing(self, result: Report | TryAgain) -> Report | None:
        if isinstance(result, TryAgain) and self._postponed < MOST_POSTPONED:
            self._postponed += 1
            return None
        self._postponed = 0
        return Report("inconclusive", reason=str(result)) if isinstance(result, TryAgain) else result

    def _after_backward(self, attempt: Attempt | None) -> None:
        looks_around = self._options.every_n_steps is None and (self._due or self._batch % LOOK_AROUND_EVERY == 0)
        if attempt is None or not (self._watching or looks_around):
            return
        with self._clock.charging(watch=True):
            if self._watching:
                self._watch.after_backward(self._parameters, attempt)
            if looks_around:
                self._look_for_new_gradients()

    def _look_for_new_gradients(self) -> None:
        """A zero-initialised branch or a late loss term is checked soon after it starts to get a gradient."""
        awake = self._coverage.stirring(self._eligible())
        if self._checker.distributed:
            awake = sorted(set().union(*gather_from_ranks(awake)))
        self._coverage.wake(awake)
        if awake and not self._due:
            self._schedule.hurry()

    def _warn_of_strays(self, optimized: set[str]) -> None:
        strays = [name for name, p in self._parameters.items() if p.grad is not None and name not in optimized]
        self._outcomes.reporter.warn_of_strays(strays)

    def _before_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Lightning runs the forward and the backward inside the optimizer's step, through its closure."""
        closure = kwargs.get("closure")
        if closure is None:
            return self._before_update(optimizer)

        def watched() -> Any:
            result = closure()
            self._before_update(optimizer)
            return result

        return args, {**kwargs, "closure": watched}

    def _before_update(self, optimizer: Any) -> None:
        self._selection.before_update(optimizer)
        # A scaler of the user's own leaves found_inf on a fused optimizer, which then skips the update itself.
        if self._watching and getattr(optimizer, "found_inf", None) is None:
            found = self._watch.before_update(optimizer, self._parameters, self._attempt or Attempt(()))
            if found is not None:
                self._settle(*found)

    def _settle(self, report: Report, attempt: Attempt | None, *, blind: bool = False) -> None:
        self._last = report = replace(report, step=_lightning.logger_step(self._trainer))
        coverage, overhead = self._coverage.share(self._eligible()), self._clock.overhead
        with self._clock.charging():
            self._outcomes.settle(report, attempt, coverage, overhead, blind=blind)

    def _halting(self, original: Callable[..., Any], *args: Any) -> Any:
        try:
            return original(*args)
        except Halt as halt:
            self._module.zero_grad()
            _lightning.untoggle(self._module)
            self._after_fit = _lightning.stop_now(self._trainer)
            return {} if halt.loss is None else {"loss": halt.loss}

    def _release_state(self) -> None:
        if self._attempt is not None and isinstance(self._attempt.start, Start):
            self._attempt.start.listener.turn(on=False)
        self._attempt = None

    def _eligible(self) -> dict[str, Tensor]:
        # Megatron-style kernels add to main_grad and hand autograd a dummy.
        trained = {name: p for name, p in self._parameters.items() if p.requires_grad and not hasattr(p, "main_grad")}
        return {name: p for name, p in trained.items() if self._options.selects(name)}

    def _scaler(self) -> Any:
        scaler = getattr(self._trainer.precision_plugin, "scaler", None)
        return scaler if scaler is not None and scaler.is_enabled() else None
