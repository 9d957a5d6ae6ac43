"""The size of a fault, from plain backward passes of both twins. Nothing here uses gradguard."""

import copy
from dataclasses import replace
from functools import cached_property

import torch

from tests.fuzz.curves import Curve
from tests.fuzz.faults import plain_name, twin_of
from tests.fuzz.layers import Noise


def change(new, old):
    return ((new - old).norm() / old.norm()).item()


class Oracle:
    """Measures faults at the weights, batch and random state of one moment."""

    def __init__(self, setup, moment):
        self.setup, self.moment = setup, moment
        self.noise_dtypes = self.find_noise_dtypes()
        variants = (1, 1), (0.7, 1), (1.9, 1 + 1e-14)
        first, *others = (self.exact(copy.deepcopy(setup.model), *variant) for variant in variants)
        # A gradient that is zero in theory is all rounding. It does not follow a factor on the loss or, if the
        # rounding is the forward's, survive a nudge of the weights.
        self.truth = {name: g for name, g in first.items() if all(change(other[name], g) < 1e-6 for other in others)}

    def loaded(self, model, dtype=None, nudge=1):
        model.to(self.moment.device, dtype or next(iter(self.moment.weights.values())).dtype)
        with torch.no_grad():
            for name, p in model.named_parameters():
                p.copy_(self.moment.weights[plain_name(name)]).mul_(nudge)
        self.moment.restore_random_state()
        return model

    def find_noise_dtypes(self):
        model, dtypes = copy.deepcopy(self.setup.model), {}
        for name, module in model.named_modules():
            if isinstance(module, Noise):
                module.register_forward_pre_hook(lambda _, args, name=name: dtypes.update({name: args[0].dtype}))
        with self.moment.precision_context():
            self.loaded(model).training_step(self.moment.batch, 0)
        return dtypes

    def gradients(self, model, loss, factor):
        (loss * factor).backward()
        grads = {
            plain_name(name): torch.zeros_like(p) if p.grad is None else p.grad for name, p in model.named_parameters()
        }
        return {name: grad.double() / factor for name, grad in grads.items()}

    def exact(self, model, factor=1, nudge=1):
        for name, module in model.named_modules():
            if isinstance(module, Curve):
                module.kernel_dtype = torch.float64
            elif isinstance(module, Noise):
                module.drawn_as = self.noise_dtypes[name]
        batch = [part.double() if part.is_floating_point() else part for part in self.moment.batch]
        return self.gradients(model, self.loaded(model, torch.float64, nudge).training_step(batch, 0), factor)

    def as_trained(self, model):
        self.loaded(model)
        with self.moment.precision_context():
            loss = model.training_step(self.moment.batch, 0)
        return self.gradients(model, loss, self.setup.scaler_scale)

    @cached_property
    def rounded_truth(self):
        return self.as_trained(copy.deepcopy(self.setup.model))

    def changes(self, fault):
        """The relative change in the gradient of each tensor whose true gradient is not zero."""
        wrong = self.exact(twin_of(self.setup.model, replace(fault, only_16_bits=False)))
        changes = {name: change(wrong[name], right) for name, right in self.truth.items()}
        if not fault.only_16_bits:
            return changes
        # The real pass shows whether the fault meets 16 bits, and the exact one that the change is not rounding.
        wrong, right = self.as_trained(twin_of(self.setup.model, fault)), self.rounded_truth
        return {
            name: min(size, change(wrong[name], right[name])) for name, size in changes.items() if right[name].any()
        }
