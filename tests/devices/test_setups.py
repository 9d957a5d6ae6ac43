"""Precisions, and what else differs from a CPU without drawing random numbers."""

import threading

import pytest
import torch
import torch.nn.functional as F
from pytorch_lightning.accelerators import CPUAccelerator
from pytorch_lightning.strategies import SingleDeviceStrategy
from torch import nn

import gradguard
from gradguard import BrokenGradientError, GradGuard, GradGuardWarning
from tests.devices import simdevice
from tests.devices.kit import PRECISIONS, on_gpu
from tests.helpers import (
    Apply,
    Fault,
    Net,
    Scale,
    assert_names,
    assert_passes,
    batches,
    fit,
    harmless,
    sound_and_caught,
)


@pytest.mark.parametrize("precision", [*PRECISIONS, "bf16-true"])
def test_each_precision(precision):
    sound_and_caught(
        lambda factor: Net(nn.Sequential(Fault(factor), nn.Dropout(0.2))), module="middle.0", **on_gpu(precision)
    )


def test_atomics():
    def spread(x):
        return x + torch.zeros_like(x).index_add_(0, torch.arange(len(x), device=x.device) % 3, x) / 100

    for factor, verdict in ((1.0, "pass"), (1.01, "fail")):
        guard, strict = GradGuard(every_n_steps=1, on_failure="warn", evidence=False), not simdevice.SIMULATED
        torch.use_deterministic_algorithms(False)
        try:
            fit(Net(nn.Sequential(Fault(factor), Apply(spread))), guard, data=batches(3, 256), **on_gpu())
        finally:
            torch.use_deterministic_algorithms(strict, warn_only=strict)
        assert {report.verdict for report in guard.reports} == {verdict}


@pytest.mark.skipif(simdevice.SIMULATED, reason="Triton compiles for a real GPU")
def test_a_triton_kernel():
    from tests.triton_square import Square

    sound_and_caught(lambda factor: Net(Apply(lambda x: Square.apply(x, 2 * factor))), **on_gpu())


class ScaleInFloat32(Scale):
    @staticmethod
    def backward(ctx, grad):
        return grad * (ctx.factor if grad.element_size() == 4 else 1.0), None


def test_tf32_convolutions_do_not_blunt_the_check():
    def build(factor):
        image, fault = nn.Unflatten(1, (2, 4, 4)), Apply(lambda x: ScaleInFloat32.apply(x, factor))
        return Net(
            nn.Sequential(fault, image, nn.Conv2d(2, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.Flatten())
        )

    run = sound_and_caught(build, 1.01, "middle.0", **on_gpu())
    assert max(report.smallest_fault for report in run.reports) <= 0.01


class Square(torch.autograd.Function):
    """The first derivative is right, and the second is 30% too large."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return Scale.apply(2 * grad * ctx.saved_tensors[0], 1.3)


def test_a_function_that_a_backward_applies_is_named():
    class Penalised(Net):
        def loss(self, batch):
            logits = self(x := batch[0].clone().requires_grad_())
            (slope,) = torch.autograd.grad(logits.sum(), x, create_graph=True)
            return F.cross_entropy(logits, batch[1]) + slope.square().sum(1).mean()

    for report in harmless(lambda: Penalised(Apply(Square.apply)), **on_gpu()).reports:
        assert [site.operation for site in report.culprits] == ["Scale.backward"]


def test_a_fault_that_needs_autograds_own_thread_is_named():
    class Forgetful(Scale):
        @staticmethod
        def backward(ctx, grad):
            return grad * (1.0 if threading.current_thread() is threading.main_thread() else 1.1), None

    assert_names(harmless(lambda: Net(Apply(lambda x: Forgetful.apply(x, 1.0))), **on_gpu()))


@pytest.mark.parametrize("accumulate", [1, 3])
def test_a_nan_between_checks_is_named_before_the_update(accumulate):
    module, data = Net(Apply(lambda x: x + (x - x).sqrt() if len(x) == 7 else x)), batches(9)
    data[4] = batches(1, 7)[0]
    with pytest.raises(BrokenGradientError) as caught:
        fit(module, GradGuard(every_n_steps=100), data=data, accumulate_grad_batches=accumulate, **on_gpu())
    assert caught.value.report.culprit.module == "middle"
    assert all(p.isfinite().all() for p in module.parameters())


def test_a_tensor_that_wakes_late_is_checked_soon():
    class Late(Net):
        def forward(self, x):
            return self.last(self.act(self.first(x)) + (self.middle(x) if self.global_step >= 20 else 0))

    run = harmless(lambda: Late(nn.Linear(8, 32)), {"every_n_steps": None}, lambda: batches(30), **on_gpu())
    assert "middle.weight" in run.reports[-1].checked


def test_the_callback_works_without_float64(mps):
    torch.set_float32_matmul_precision("medium")  # which this device ignores
    run = sound_and_caught(
        lambda factor: Net(nn.Sequential(Fault(factor), nn.Dropout(0.1))), 1.05, "middle.0", accelerator="mps"
    )
    assert max(report.smallest_fault for report in run.reports) <= 0.01


def test_every_stand_alone_check_works_without_float64(mps):
    x, net = torch.randn(4, 8, device="mps", requires_grad=True), Net().to("mps")

    def wrong(x):
        return Scale.apply(x.sin(), 1.1)

    assert (gradguard.gradcheck(torch.sin, x), gradguard.gradcheck(wrong, x)) == (True, False)
    for options in ({}, {"eps": 1e-2}, {"method": "forward"}):
        numerical = gradguard.numerical_jacobian(torch.sin, x, **options)
        torch.testing.assert_close(numerical.cpu(), gradguard.jacobian(torch.sin, x).cpu(), rtol=0, atol=1e-2)
    assert [gradguard.check_function(f, x).verdict for f in (torch.sin, wrong)] == ["pass", "fail"]
    assert [gradguard.compare(f, torch.sin, x).verdict for f in (torch.sin, wrong)] == ["pass", "fail"]
    assert gradguard.check_function(torch.sin, x, exhaustive=True)
    assert gradguard.check_function(torch.sin, x, second_order=True)
    assert gradguard.check_model(net, lambda: net(x).square().mean())


class AnyDevice(CPUAccelerator):
    def setup_device(self, device):
        pass


class Elsewhere(SingleDeviceStrategy):
    """It names an XLA device, and leaves the tensors on the CPU, since Lightning's own needs torch_xla."""

    def model_to_device(self):
        pass

    def batch_to_device(self, batch, *args, **kwargs):
        return batch


def test_xla_is_declined_with_one_warning():
    with pytest.warns(GradGuardWarning) as warned:
        run = harmless(
            Net,
            data=lambda: iter(batches()),
            trainer=lambda: {"accelerator": AnyDevice(), "strategy": Elsewhere("xla")},
        )
    assert run.verdicts == ["inconclusive"]
    assert ["XLA" in str(w.message) for w in warned if w.category is GradGuardWarning] == [True]


def test_a_healthy_run_passes_in_a_thread():
    runs = []
    thread = threading.Thread(target=lambda: runs.append(harmless(Net, **on_gpu("bf16-mixed"))))
    thread.start()
    thread.join()
    assert_passes(runs[0])
