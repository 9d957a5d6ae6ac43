"""Watch every step for NaN and infinity, with one read of the gradients."""

from collections.abc import Mapping
from dataclasses import replace
from math import isfinite
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradguard import _torch
from gradguard.diagnosis.nonfinite import may_be_nonfinite, nonfinite_failure, nonfinite_names
from gradguard.guard.announcements import Announcements
from gradguard.guard.checker import Checker, gravest
from gradguard.guard.later import Later
from gradguard.guard.real_step import RealStep
from gradguard.guard.selection import parameters_of
from gradguard.guard.update.samples import can_read
from gradguard.message import some_of
from gradguard.report import Report
from gradguard.step.generators import GlobalGenerators
from gradguard.step.peers import Peers
from gradguard.step.reach import tensors_within
from gradguard.step.step import Start


class _Look(NamedTuple):
    flag: Later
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
        self.has_failed = False
        """Since the last finite gradient. Under ``on_failure="warn"`` all that follows is only its result."""

    def before_forward(self) -> None:
        self._generators = GlobalGenerators([self._device], host=False)

    def after_backward(self, parameters: Mapping[str, Tensor], real: RealStep) -> None:
        flag = may_be_nonfinite(parameter.grad for parameter in parameters.values())
        copy = Later(flag)
        self._read()
        self._unread = _Look(copy, replace(real), self._generators)
        if flag.is_cpu or real.start is not None:  # a saved state is not worth keeping for that long
            self._read()

    def _read(self) -> None:
        look, self._unread = self._unread, None
        if look is not None and look.flag.read():
            self._suspect = self._suspect or look
        elif look is not None:
            self._announcements.discarded += self._suspect is not None
            self._suspect, self.has_failed = None, False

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

    def suspects(self) -> bool:
        self._read()
        return self._suspect is not None

    def before_update(
        self, optimizer: Any, parameters: Mapping[str, Tensor], latest: RealStep, peers: Peers
    ) -> tuple[Report, RealStep] | None:
        """If any of the ``peers`` suspects a gradient, all call this."""
        stepped = set(map(id, parameters_of([optimizer])))
        names = _nonfinite({name: p for name, p in parameters.items() if id(p) in stepped}) if self._suspect else []
        if not peers.any(bool(names)):
            if self._suspect is not None and not _nonfinite(parameters):
                self._announcements.discarded, self._suspect = self._announcements.discarded + 1, None
            return None
        suspect, self._suspect = self._suspect, None
        real, generators = (suspect.real, suspect.generators) if suspect else (replace(latest), self._generators)
        return self._explain(real, generators, names, parameters, peers)

    def after_batch(self, parameters: Mapping[str, Tensor], *, has_doubts: bool) -> Report | None:
        """An update that is made by hand, or inside backward, cannot be held back. It can still be found out."""
        if self.has_failed or not (has_doubts or self._suspect):
            return None
        if not (names := _holding_nan(parameters)):
            return None
        suspect, self._suspect, self.has_failed = self._suspect, None, True
        if suspect is None:
            cause = "NaN, from an update that the guard could not see"
        elif isfinite(loss := _loss_of(suspect.real)):
            cause = "NaN, from a gradient that was not finite, though its loss was"
        else:
            cause = f"NaN, after a loss of {loss}"
        report = nonfinite_failure("the weights are not finite", cause, names, len(parameters))
        consequence = "The update came from no optimizer's step, so the guard could not hold it back."
        return replace(report, _workings=replace(report._workings, consequence=consequence))

    def _explain(
        self,
        real: RealStep,
        generators: GlobalGenerators | None,
        names: list[str],
        parameters: Mapping[str, Tensor],
        peers: Peers,
    ) -> tuple[Report, RealStep] | None:
        losses = peers.gather(_loss_of(real))
        is_sequel, self.has_failed = self.has_failed, True
        rank = next((rank for rank, loss in enumerate(losses) if not isfinite(loss)), None)
        if rank is not None and is_sequel:
            return None
        if real.start is None:  # no check was due, so the state is today's with the generators of the forward pass
            real.start = self._checker.save_state(real.arguments)
            if isinstance(real.start, Start) and generators is not None:
                real.start.generators.cpu = generators.cpu
                real.start.generators.devices.update(generators.devices)
        total = sum(parameter.requires_grad for parameter in parameters.values())
        if rank is None:
            return gravest(peers.gather(self._checker.explain_nonfinite(real, names, total))), real
        symptom = f"the loss is {losses[rank]}, and its gradient is not finite. {_cause_of_loss(real, parameters)}"
        symptoms, spoilt = zip(*peers.gather((symptom, names)), strict=True)
        symptom, names = symptoms[rank], max(spoilt, key=len)  # that rank's optimizer may hold no spoilt tensor
        report = nonfinite_failure("the loss is not finite", symptom, names, total)
        return replace(report, rank=rank if peers.size > 1 else None), real


def _loss_of(real: RealStep) -> float:
    return 0.0 if real.loss is None else float(real.loss.sum())


def _cause_of_loss(real: RealStep, parameters: Mapping[str, Tensor]) -> str:
    if spoilt := _holding_nan(parameters):
        return f"NaN was already in {some_of(spoilt)}: look at the last update, or at how the weights were made."
    if _holding_nan({str(place): tensor for place, tensor in enumerate(tensors_within(real.arguments))}):
        return "The batch holds NaN. Mend the data, or skip the update of such a batch."
    return "Look at the forward pass and at this batch, not at backprop, or skip the update of such a batch."


def _holding_nan(tensors: Mapping[str, Tensor]) -> list[str]:
    """Infinity may be meant, as in a mask."""
    values = {name: _torch.local_part(tensor).detach() for name, tensor in tensors.items() if can_read(tensor)}
    return [name for name in nonfinite_names(values) if values[name].isnan().any()]


def _nonfinite(parameters: Mapping[str, Tensor]) -> list[str]:
    return nonfinite_names({name: parameter.grad for name, parameter in parameters.items()})
