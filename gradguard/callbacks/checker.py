"""Check one backward pass of a Lightning run, on every rank, and agree on the report."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from math import isfinite
from typing import Any

import torch

from gradguard import _torch
from gradguard.callbacks import rerun
from gradguard.callbacks.attempt import Attempt
from gradguard.callbacks.batch_parts import batch_size, smaller
from gradguard.callbacks.options import Options
from gradguard.check import OutOfMemory, check, check_nonfinite, explain, nonfinite_loss
from gradguard.diagnosis.nonfinite import nonfinite_names
from gradguard.errors import Inconclusive, TryAgain
from gradguard.report import GRAVITY, Report
from gradguard.step.capture import Backprop
from gradguard.step.peers import Peers, Ranks, gather_from_ranks
from gradguard.step.step import Start, Step
from gradguard.verdict.case import Policy
from gradguard.verdict.memory import Memory

MOST_HALVINGS = 4


class Checker:
    def __init__(self, trainer: Any, module: Any, options: Options) -> None:
        self._trainer, self._module, self._options = trainer, module, options
        self.memory = Memory()
        self.distributed = trainer.world_size > 1 and torch.distributed.is_initialized()
        self.ran_out_of_memory = False

    def save_state(self, arguments: tuple[Any, ...], *, with_weights: bool = False) -> Start | Exception:
        weights = [p for p in self._module.parameters() if p.requires_grad] if with_weights else []
        try:
            return rerun.start_of(self._trainer, self._module, arguments, weights, self.memory.must_copy)
        except Exception as error:
            return error.with_traceback(None)

    def check(
        self, attempt: Attempt, backprop: Callable[[], Backprop], optimized: Collection[str], seed: int
    ) -> Report | TryAgain:
        """The report of this rank. Every rank must call this, whatever has gone wrong on it."""
        peers, policy = self._peers(), Policy(self._options.allow, self._options.cuts == "fail", optimized)
        names, self.ran_out_of_memory = list[str](), False
        try:
            if isinstance(attempt.start, Exception):
                raise attempt.start
            subject = backprop()
            names = list(subject.gradients)
            if (loss_fn := self._options.loss_fn) is not None:
                return self._check_supplied(attempt.arguments[0], loss_fn, names, policy, peers, seed)
            return self._check_real(attempt, subject, policy, peers, seed)
        except TryAgain as again:
            return again.with_traceback(None)
        except Exception as error:
            obstacle = error if isinstance(error, Inconclusive) else explain(error)
            reason, out_of_memory = str(obstacle), isinstance(obstacle, OutOfMemory)
        finally:
            peers.leave()
        self.ran_out_of_memory = out_of_memory and not self.distributed  # ranks must sample alike
        if self.ran_out_of_memory and names and attempt.ordinal == 0:
            return self._check_part(attempt.arguments, names, policy, seed)
        return Report("inconclusive", reason=reason)

    def _check_real(self, attempt: Attempt, subject: Backprop, policy: Policy, peers: Peers, seed: int) -> Report:
        assert isinstance(attempt.start, Start)
        step, bad = (
            self._step(attempt.start, attempt.arguments, attempt.ordinal, peers),
            nonfinite_names(subject.gradients),
        )
        if bad and isfinite(subject.loss) and updates_in_backward(self._module):  # the watch never gets to see it
            return check_nonfinite(step, bad, subject.scale, len(subject.gradients))
        _require_checkable(subject, bad)
        return check(step, subject, policy, self.memory, seed)

    def _check_supplied(
        self, batch: Any, loss_fn: Any, names: list[str], policy: Policy, peers: Peers, seed: int
    ) -> Report:
        step = self._step(rerun.start_of(self._trainer, self._module, (batch,)), (), 0, peers)
        step = replace(step, run=partial(rerun.supplied_loss, self._trainer, self._module, batch, loss_fn))
        report = check(step, names, policy, self.memory, seed)
        return report._with_note("The loss that was checked is loss_fn's, and not training_step's.")

    def _check_part(self, arguments: tuple[Any, ...], names: list[str], policy: Policy, seed: int) -> Report:
        """The whole batch does not fit, so backpropagate and check a part of it."""
        reason = (
            "the check ran out of memory. Later checks will sample fewer tensors; "
            "a smaller batch for a few steps also helps."
        )
        try:
            size = keep = batch_size(arguments[0])
            for _ in range(MOST_HALVINGS):
                if (keep := keep // 2) == 0:
                    break
                part = (smaller(arguments[0], size, keep), *arguments[1:])
                step = self._step(rerun.start_of(self._trainer, self._module, part), part, 0, Peers())
                try:
                    report = check(step, names, policy, self.memory, seed)
                except OutOfMemory:
                    continue
                self.ran_out_of_memory = False
                note = (
                    "The whole batch did not fit in memory, "
                    f"so a backward pass on {keep} of its {size} examples was checked."
                )
                return report._with_note(note)
        except Exception as error:
            reason += f" On a part of the batch: {error}"
        return Report("inconclusive", reason=reason)

    def explain_nonfinite(self, attempt: Attempt, names: list[str], total: int) -> Report:
        peers = self._peers()
        try:
            start = attempt.start
            step = self._step(start, attempt.arguments, attempt.ordinal, peers) if isinstance(start, Start) else None
            return check_nonfinite(step, names, attempt.scale, total)
        finally:
            peers.leave()

    def agree(self, local: Report | TryAgain) -> Report | TryAgain:
        """One rank's failure is everyone's. So is one rank's doubt."""
        if not self.distributed:
            return local
        rank, report = max(enumerate(gather_from_ranks(local)), key=lambda item: _precedence(item[1]))
        return replace(report, rank=rank) if isinstance(report, Report) and not report else report

    def _peers(self) -> Peers:
        return Ranks(self._trainer.strategy.root_device) if self.distributed else Peers()

    def _step(self, start: Start, arguments: tuple[Any, ...], ordinal: int, peers: Peers) -> Step:
        states = start.tensors
        parameters = {
            name: p
            for name, p in self._module.named_parameters()
            if p.requires_grad or (id(p) in states and states[id(p)].requires_grad)
        }
        run = partial(rerun.training_loss, self._trainer, self._module, arguments, ordinal)
        return Step(start, run, parameters, self._trainer.precision_plugin.train_step_context, peers)


def _precedence(result: Report | TryAgain) -> tuple[float, bool, float]:
    if isinstance(result, TryAgain):
        return GRAVITY["fail"] - 0.5, False, 0.0
    first_hand = bool(result.culprits) if result.broken else "another rank" not in result.reason
    return GRAVITY[result.verdict], first_hand, result.distance if result else 0.0


def _require_checkable(backprop: Backprop, nonfinite: list[str]) -> None:
    if not isfinite(backprop.loss):
        raise Inconclusive(nonfinite_loss(backprop.loss))
    if nonfinite:
        raise TryAgain("the gradient is not finite, and a loss scaler or a hook discards it.")
    if not backprop.gradients:
        raise TryAgain("no sampled parameter takes part in the backward pass.")


def updates_in_backward(module: Any) -> bool:
    return any(_torch.post_accumulate_hooks(parameter) for parameter in module.parameters())
