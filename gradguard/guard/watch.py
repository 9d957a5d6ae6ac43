"""Watch every step for NaN and infinity, with one read of the gradients."""

from collections.abc import Mapping
from dataclasses import replace
from math import isfinite
from typing import Any

import torch
from torch import Tensor

from gradguard.check import nonfinite_loss
from gradguard.decide.reporting import inconclusive
from gradguard.diagnosis.nonfinite import nonfinite_names
from gradguard.guard.announcements import Announcements
from gradguard.guard.checker import Checker
from gradguard.guard.real_step import RealStep
from gradguard.guard.selection import parameters_of
from gradguard.report import Report
from gradguard.step.generators import GlobalGenerators
from gradguard.step.peers import add_over_ranks, gather_from_ranks
from gradguard.step.step import Start


class Watch:
    """It looks straight after backward. Only if it saw something does it look again, just before the update."""

    def __init__(self, checker: Checker, announcements: Announcements, device: torch.device) -> None:
        self._checker, self._announcements, self._device = checker, announcements, device
        self._suspect: RealStep | None = None
        self._generators: GlobalGenerators | None = None
        self._suspects_generators: GlobalGenerators | None = None
        self._scale = 0.0
        self._told_of_loss = False

    def before_forward(self) -> None:
        self._generators = GlobalGenerators([self._device], host=False)

    def after_backward(self, parameters: Mapping[str, Tensor], real: RealStep) -> None:
        if not _nonfinite(parameters):
            self._announcements.discarded += self._suspect is not None
            self._suspect = None
        elif self._suspect is None:
            self._suspect, self._suspects_generators = replace(real), self._generators

    def follow_scaler(self, scale: float) -> None:
        """A loss scaler does the watching itself, and lowers its scale whenever it discards a gradient."""
        self._announcements.discarded += scale < self._scale
        self._scale = scale

    def before_update(
        self, optimizer: Any, parameters: Mapping[str, Tensor], latest: RealStep
    ) -> tuple[Report, RealStep] | None:
        names: list[str] = []
        if self._suspect is not None:
            stepped = set(map(id, parameters_of([optimizer])))
            names = _nonfinite({name: p for name, p in parameters.items() if id(p) in stepped})
        if not (add_over_ranks([len(names)], self._device)[0] if self._checker.distributed else names):
            if self._suspect is not None and not _nonfinite(parameters):
                self._announcements.discarded, self._suspect = self._announcements.discarded + 1, None
            return None
        real, self._suspect = self._suspect or replace(latest), None
        return self._explain(real, names, sum(p.requires_grad for p in parameters.values()))

    def _explain(self, real: RealStep, names: list[str], total: int) -> tuple[Report, RealStep] | None:
        losses = [0.0 if real.loss is None else float(real.loss.sum())]
        for loss in gather_from_ranks(losses[0]) if self._checker.distributed else losses:
            if not isfinite(loss):
                told, self._told_of_loss = self._told_of_loss, True
                return None if told else (inconclusive(nonfinite_loss(loss)), real)
        if real.start is None:  # no check was due, so the state is today's with the generators of the forward pass
            real.start = self._checker.save_state(real.arguments)
            if isinstance(real.start, Start) and self._suspects_generators is not None:
                real.start.generators.cpu = self._suspects_generators.cpu
                real.start.generators.devices.update(self._suspects_generators.devices)
        return self._checker.agree(self._checker.explain_nonfinite(real, names, total)), real


def _nonfinite(parameters: Mapping[str, Tensor]) -> list[str]:
    return nonfinite_names({name: parameter.grad for name, parameter in parameters.items()})
