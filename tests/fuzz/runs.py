"""Real fits, with a record of where each batch began."""

import copy
import math
import traceback
from dataclasses import dataclass

import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins import MixedPrecision

from gradguard import GradGuard
from tests.fuzz.faults import Faulty, plain_name
from tests.helpers import bits, fit, trace_of


@dataclass(frozen=True)
class Setup:
    """All that the twins share."""

    model: object
    batches: list
    precision: str
    accelerator: str
    seed: int

    @property
    def scaler_scale(self):
        """A scaler adapts to the size of the loss, so it starts near where it would settle."""
        return 2.0 ** round(math.log2(1024 / self.model.loss_scale)) if self.precision == "16-mixed" else 1.0

    def options(self):
        if self.precision != "16-mixed":
            return {"accelerator": self.accelerator, "precision": self.precision}
        scaler = torch.amp.GradScaler(self.accelerator, init_scale=self.scaler_scale)
        return {"accelerator": self.accelerator, "plugins": MixedPrecision("16-mixed", self.accelerator, scaler)}


@dataclass(frozen=True)
class Moment:
    """The start of a batch."""

    weights: dict
    batch: tuple
    device: torch.device
    random_state: list
    precision_context: object

    def restore_random_state(self):
        torch.set_rng_state(self.random_state[0])
        if self.device.type != "cpu":
            torch.get_device_module(self.device).set_rng_state(self.random_state[1], self.device)


def random_state(device):
    own = [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state(device)]
    return [torch.get_rng_state(), *own]


class Switch(pl.Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        for part in module.modules():
            if isinstance(part, Faulty):
                part.live = batch_idx >= part.fault.start


class Recorder(pl.Callback):
    def __init__(self):
        self.moments, self.finite, self.complete = [], True, True

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        weights = {plain_name(name): p.detach().clone() for name, p in module.named_parameters()}
        context = trainer.precision_plugin.forward_context
        self.moments.append(Moment(weights, batch, module.device, random_state(module.device), context))

    def on_before_backward(self, trainer, module, loss):
        self.finite &= bool(loss.isfinite())

    def on_after_backward(self, trainer, module):
        grads = [p.grad for p in module.parameters()]
        self.finite &= all(grad.isfinite().all() for grad in grads if grad is not None)
        self.complete &= all(grad is not None for grad in grads)


@dataclass(frozen=True)
class Run:
    error: str = ""
    """The traceback, if the fit raised."""
    trace: object = None
    reports: tuple = ()
    recorder: Recorder | None = None

    @property
    def trains(self):
        return not self.error and self.recorder.finite

    def report_at(self, step):
        return next((report for report in self.reports if report.step == step), None)


def train(setup, module, steps, callback):
    pl.seed_everything(setup.seed, verbose=False)
    try:
        trainer = fit(module, Switch(), callback, data=copy.deepcopy(setup.batches[:steps]), **setup.options())
    except Exception:
        return traceback.format_exc(), None
    return "", (trace_of(module, trainer), [bits(state) for state in random_state(trainer.strategy.root_device)])


def unguarded(setup, module, steps):
    recorder = Recorder()
    return Run(*train(setup, module, steps, recorder), recorder=recorder)


def guarded(setup, module, steps):
    guard = GradGuard(every_n_steps=1, on_failure="warn", evidence=False)
    return Run(*train(setup, module, steps, guard), reports=tuple(guard.reports))
