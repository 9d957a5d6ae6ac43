"""Backward passes that a step makes itself, in less usual ways."""

import pytest
import torch
import torch.nn.functional as F

from tests.helpers import Fault, Net, assert_passes, harmless, sound_and_caught


class Manual(Net):
    def __init__(self, factor=1.0):
        super().__init__(factor)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.backwards(batch)
        self.optimizers().step()
        self.optimizers().zero_grad()


class WithCotangent(Manual):
    def backwards(self, batch):
        logits = self(batch[0])
        self.manual_backward(logits, gradient=logits.detach().softmax(1) - F.one_hot(batch[1], 4))


class ByItself(Manual):
    def backwards(self, batch):
        self.loss(batch).backward()


class SeveralRoots(Manual):
    def backwards(self, batch):
        torch.autograd.backward([self.loss(batch), self(batch[0])], [None, torch.ones(16, 4)])


class Toggling(Manual):
    def backwards(self, batch):
        with self.optimizers().toggle_model():
            self.manual_backward(self.loss(batch))


class Annealed(Manual):
    def backwards(self, batch):
        self.manual_backward((1 + self.global_step) * self.loss(batch))


@pytest.mark.parametrize("kind", [WithCotangent, ByItself, SeveralRoots, Toggling, Annealed])
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.slow
def test_a_pass_and_a_fault(kind, precision):
    run = sound_and_caught(kind, precision=precision)
    assert not any(report.cuts or report.problems for report in run.reports)


class Sharp(Manual):
    """Only its second loss goes through ``late``."""

    def __init__(self, factor):
        super().__init__()
        self.late = Fault(factor)

    def backwards(self, batch):
        self.manual_backward(self.loss(batch))
        with torch.no_grad():
            weights = [p for p in self.parameters() if p.grad is not None]
            size, homes = torch.stack([p.grad.norm() for p in weights]).norm(), [p.data.clone() for p in weights]
            for p in weights:
                p.add_(0.5 * p.grad / size)
        self.zero_grad()
        self.manual_backward(F.cross_entropy(self.last(self.late(self.act(self.first(batch[0])))), batch[1]))
        for p, home in zip(weights, homes, strict=True):
            p.data = home


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_the_second_loss_of_sharpness_aware_minimisation(precision):
    assert_passes(run := harmless(lambda: Sharp(1.0), precision=precision), at_least=6)
    assert not any(report.cuts or report.problems for report in run.reports)
    reports = harmless(lambda: Sharp(1.01), precision=precision).reports
    assert [report.culprit and report.culprit.module for report in reports] == [None, "late"] * 3


class Attacking(Manual):
    def backwards(self, batch):
        x = batch[0].clone().requires_grad_()
        self.manual_backward(self.loss((x, batch[1])))
        self.zero_grad()
        self.manual_backward(self.loss((batch[0] + 0.1 * x.grad.sign(), batch[1])))


def test_a_loss_on_inputs_that_an_earlier_pass_has_moved():
    run = sound_and_caught(Attacking)
    assert len(run.reports) == 6 and not any(report.problems for report in run.reports)
