"""Watch every step for NaN and infinity, with one read of the gradients."""

from collections.abc import Mapping
from dataclasses import replace
from math import isfinite
from typing import Any

import torch
from torch import Tensor

from gradguard.callbacks.attempt import Attempt
from gradguard.callbacks.checker import Checker
from gradguard.callbacks.said import Said
from gradguard.callbacks.selection import parameters_of
from gradguard.check import nonfinite_loss
from gradguard.diagnosis.nonfinite import nonfinite_names
from gradguard.report import Report
from gradguard.step.generators import GlobalGenerators
from gradguard.step.peers import add_over_ranks, gather_from_ranks
from gradguard.step.step import Start


class Watch:
    """It looks straight after backward. Only if it saw something does it look again, just before the update."""

    def __init__(self, checker: Checker, said: Said, device: torch.device) -> None:
        self._checker, self._said, self._device = checker, said, device
        self._suspect: Attempt | None = None
        self._generators: GlobalGenerators | None = None
        self._suspects_generators: GlobalGenerators | None = None
        self._scale = 0.0
        self._told_of_loss = False

    def before_forward(self) -> None:
        self._generators = GlobalGenerators([self._device], host=False)

    def after_backward(self, parameters: Mapping[str, Tensor], attempt: Attempt) -> None:
        if not _nonfinite(parameters):
            self._said.discarded += self._suspect is not None
            self._suspect = None
        elif self._suspect is None:
            self._suspect, self._suspects_generators = replace(attempt), self._generators

    def follow_scaler(self, scale: float) -> None:
        """A loss scaler does the watching itself, and lowers its scale whenever it discards a gradient."""
        self._said.discarded += scale < self._scale
        self._scale = scale

    def before_update(
        self, optimizer: Any, parameters: Mapping[str, Tensor], latest: Attempt
    ) -> tuple[Report, Attempt] | None:
        names: list[str] = []
        if self._suspect is not None:
            stepped = set(map(id, parameters_of([optimizer])))
            names = _nonfinite({name: p for name, p in parameters.items() if id(p) in stepped})
        if not (add_over_ranks([len(names)], self._device)[0] if self._checker.distributed else names):
            if self._suspect is not None and not _nonfinite(parameters):
                self._said.discarded, self._suspect = self._said.discarded + 1, None
            return None
        attempt, self._suspect = self._suspect or replace(latest), None
        return self._explain(attempt, names, sum(p.requires_grad for p in parameters.values()))

    def _explain(self, attempt: Attempt, names: list[str], total: int) -> tuple[Report, Attempt] | None:
        losses = [0.0 if attempt.loss is None else float(attempt.loss.sum())]
        for loss in gather_from_ranks(losses[0]) if self._checker.distributed else losses:
            if not isfinite(loss):
                told, self._told_of_loss = self._told_of_loss, True
                return None if told else (Report("inconclusive", reason=nonfinite_loss(loss)), attempt)
        if attempt.start is None:  # no check was due, so the state is today's with the generators of the forward pass
            attempt.start = self._checker.save_state(attempt.arguments)
            if isinstance(attempt.start, Start) and self._suspects_generators is not None:
                attempt.start.generators.cpu = self._suspects_generators.cpu
                attempt.start.generators.devices.update(self._suspects_generators.devices)
        report = self._checker.agree(self._checker.explain_nonfinite(attempt, names, total))
        assert isinstance(report, Report)
        return report, attempt


def _nonfinite(parameters: Mapping[str, Tensor]) -> list[str]:
    return nonfinite_names({name: parameter.grad for name, parameter in parameters.items()})
