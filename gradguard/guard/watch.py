"""Watch every step for NaN and infinity, with one read of the gradients."""

from collections.abc import Mapping
from dataclasses import replace
from math import isfinite
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradguard.check import nonfinite_loss
from gradguard.decide.reporting import inconclusive
from gradguard.diagnosis.nonfinite import may_be_nonfinite, nonfinite_names
from gradguard.guard.announcements import Announcements
from gradguard.guard.checker import Checker
from gradguard.guard.later import Later
from gradguard.guard.real_step import RealStep
from gradguard.guard.selection import parameters_of
from gradguard.report import Report
from gradguard.step.generators import GlobalGenerators
from gradguard.step.peers import add_over_ranks, gather_from_ranks
from gradguard.step.step import Start


class _Look(NamedTuple):
    flag: Later
    on_device: Tensor
    real: RealStep
    generators: GlobalGenerators | None


class Watch:
    """It looks straight after backward. Only if it saw something does it look again, just before the update.

    The host needs the answer no sooner than the update, or the end of the next backward if gradients accumulate.
    """

    def __init__(self, checker: Checker, announcements: Announcements, device: torch.device) -> None:
        self._checker, self._announcements, self._device = checker, announcements, device
        self._unread: _Look | None = None
        self._suspect: _Look | None = None
        self._generators: GlobalGenerators | None = None
        self._unread_scale: Later | None = None
        self._scale = 0.0
        self._told_of_loss = False

    def before_forward(self) -> None:
        self._generators = GlobalGenerators([self._device], host=False)

    def after_backward(self, parameters: Mapping[str, Tensor], real: RealStep) -> None:
        flag = may_be_nonfinite(parameter.grad for parameter in parameters.values())
        copy = Later(flag)
        self._read()
        self._unread = _Look(copy, flag, replace(real), self._generators)
        if flag.is_cpu or real.start is not None:  # a saved state is not worth keeping for that long
            self._read()

    def _read(self) -> None:
        look, self._unread = self._unread, None
        if look is not None and look.flag.read():
            self._suspect = self._suspect or look
        elif look is not None:
            self._announcements.discarded += self._suspect is not None
            self._suspect = None

    def follow_scaler(self, scaler: Any) -> None:
        """A loss scaler does the watching itself, and lowers its scale whenever it discards a gradient."""
        self.catch_up()
        self._unread_scale = Later(scaler.scale(torch.ones((), dtype=torch.float32, device=self._device)))
        if self._device.type == "cpu":
            self.catch_up()

    def catch_up(self) -> None:
        if self._unread_scale is not None:
            scale, self._unread_scale = float(self._unread_scale.read()), None
            self._announcements.discarded += scale < self._scale
            self._scale = scale

    def before_update(
        self, optimizer: Any, parameters: Mapping[str, Tensor], latest: RealStep
    ) -> tuple[Report, RealStep] | None:
        if not self._any_rank_suspects():
            return None
        stepped = set(map(id, parameters_of([optimizer])))
        names = _nonfinite({name: p for name, p in parameters.items() if id(p) in stepped}) if self._suspect else []
        if not (add_over_ranks([len(names)], self._device)[0] if self._checker.distributed else names):
            if self._suspect is not None and not _nonfinite(parameters):
                self._announcements.discarded, self._suspect = self._announcements.discarded + 1, None
            return None
        suspect, self._suspect = self._suspect, None
        real, generators = (suspect.real, suspect.generators) if suspect else (replace(latest), self._generators)
        return self._explain(real, generators, names, sum(p.requires_grad for p in parameters.values()))

    def _any_rank_suspects(self) -> bool:
        if not self._checker.distributed:
            self._read()
            return self._suspect is not None
        count = torch.full((), self._suspect is not None, dtype=torch.float32, device=self._device)
        if self._unread is not None:
            count += self._unread.on_device.to(self._device)
        torch.distributed.all_reduce(count)
        found = bool(Later(count).read())
        self._read()
        return found

    def _explain(
        self, real: RealStep, generators: GlobalGenerators | None, names: list[str], total: int
    ) -> tuple[Report, RealStep] | None:
        losses = [0.0 if real.loss is None else float(real.loss.sum())]
        for loss in gather_from_ranks(losses[0]) if self._checker.distributed else losses:
            if not isfinite(loss):
                told, self._told_of_loss = self._told_of_loss, True
                return None if told else (inconclusive(nonfinite_loss(loss)), real)
        if real.start is None:  # no check was due, so the state is today's with the generators of the forward pass
            real.start = self._checker.save_state(real.arguments)
            if isinstance(real.start, Start) and generators is not None:
                real.start.generators.cpu = generators.cpu
                real.start.generators.devices.update(generators.devices)
        return self._checker.agree(self._checker.explain_nonfinite(real, names, total)), real


def _nonfinite(parameters: Mapping[str, Tensor]) -> list[str]:
    return nonfinite_names({name: parameter.grad for name, parameter in parameters.items()})
