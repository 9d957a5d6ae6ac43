"""The losses of a model that is sure of its answers. Their gradient is a last digit of 1 - p."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from gradguard import GradGuardWarning, LoopGuard, check_function
from gradguard.measure import bench
from gradguard.tape.rules.wide import WIDE_KERNELS
from tests.helpers import Fault

CLASSES = 8


def one_hot(labels, like):
    return F.one_hot(labels, CLASSES).to(like.dtype)


class FusedCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, labels, factor=1.0):
        log_p = logits.float().log_softmax(-1)
        ctx.save_for_backward(factor * (log_p.exp() - one_hot(labels, log_p)))
        return F.nll_loss(log_p, labels)

    @staticmethod
    def backward(ctx, grad):
        (errors,) = ctx.saved_tensors
        return grad * errors / len(errors), None, None


class OpaqueCrossEntropy(FusedCrossEntropy):
    @staticmethod
    def forward(ctx, logits, labels, factor=1.0):
        centred = (logits - logits.amax(1, keepdim=True)).float().numpy()
        log_p = torch.from_numpy(centred - np.log(np.exp(centred).sum(1, keepdims=True)))
        ctx.save_for_backward(factor * (log_p.exp() - one_hot(labels, log_p)))
        return F.nll_loss(log_p, labels)


LOSSES = {
    "cross entropy": F.cross_entropy,
    "logsumexp": lambda z, y: (z.logsumexp(-1) - z.gather(1, y[:, None])[:, 0]).mean(),
    "softmax, then log": lambda z, y: F.nll_loss(z.softmax(-1).log(), y),
    "binary": lambda z, y: F.binary_cross_entropy_with_logits(2 * z - z.amax().detach(), one_hot(y, z)),
    "distillation": lambda z, y: F.kl_div(
        z.log_softmax(-1), (24 * one_hot(y, z)).log_softmax(-1), log_target=True, reduction="batchmean"
    ),
    "fused": FusedCrossEntropy.apply,
    "opaque": OpaqueCrossEntropy.apply,
}
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}


@pytest.fixture(params=["small", "large"])
def size(request, monkeypatch):
    if request.param == "large":
        monkeypatch.setattr(bench, "SMALL", 0)


def reports_of(loss, margin, dtype, factor=1.0, seed=0):
    """The right class leads by ``margin``, so the loss is about ``7 * exp(-margin)``."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), Fault(factor), nn.LayerNorm(32), nn.Linear(32, CLASSES))
    x, labels = torch.randn(16, 16).to(dtype), torch.randint(CLASSES, (16,))
    optimizer = torch.optim.SGD(model.to(dtype).parameters(), 1e-3)
    with LoopGuard(model, optimizer, on_failure="warn", evidence=False) as guard:
        guard.run(lambda x, y: loss(model(x) + margin * one_hot(y, x), y), x, labels).backward()
        optimizer.step()
    return guard.reports


def names(report):
    return [site.module for site in report.culprits]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("name", "margin"),
    [("cross entropy", 15), ("cross entropy", 24), ("logsumexp", 14), ("softmax, then log", 17), ("fused", 18)],
)
def test_a_loss_that_has_all_but_vanished_is_still_checked(name, margin, dtype, size):
    (sound,), (faulty,) = (reports_of(LOSSES[name], margin, DTYPES[dtype], factor) for factor in (1.0, 1.05))
    assert sound.verdict == "pass", str(sound)
    assert names(faulty) == ["2"], str(faulty)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", LOSSES)
def test_what_a_loss_loses_in_rounding_is_no_fault(name, dtype, size):
    for seed, margin in enumerate((18, 20, 24, 24, 32, 50)):
        for report in reports_of(LOSSES[name], margin, DTYPES[dtype], seed=seed):
            assert report.verdict != "fail", str(report)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kernel", [FusedCrossEntropy, OpaqueCrossEntropy])
def test_a_wrong_loss_kernel_is_named_at_a_small_loss(kernel, dtype, size):
    """Its output is flat over a short step, as a quantiser's is. Over a long one, curvature makes up for the fault."""
    for margin in (10, 12):
        (report,) = reports_of(lambda z, y: kernel.apply(z, y, 1.05), margin, DTYPES[dtype])
        assert [site.operation for site in report.culprits] == [f"{kernel.__name__}.backward"], str(report)


def test_a_gradient_that_is_all_rounding_is_not_called_zero():
    with pytest.warns(GradGuardWarning, match="beyond its own rounding"):
        assert not any(reports_of(LOSSES["distillation"], 24, torch.float32))


def test_a_wrong_backward_does_not_pass_where_the_student_is_its_teacher_but_for_rounding():
    def to_itself(logits, labels):
        return F.cross_entropy(logits, (logits.detach() + 2e-7 * one_hot(labels, logits)).softmax(-1))

    for seed in range(4):
        assert not any(reports_of(to_itself, 0, torch.bfloat16, 1.05, seed))


def test_a_kernel_whose_output_stands_still_may_not_claim_a_gradient():
    class Stuck(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return torch.from_numpy(np.zeros_like(x.numpy()))

        @staticmethod
        def backward(ctx, grad):
            return grad / 100

    assert check_function(Stuck.apply, torch.randn(8, 8, requires_grad=True)).verdict == "fail"


def test_a_saturated_built_in_still_fails_if_its_saved_result_is_overwritten():
    def spoilt(x):
        total = (p := x.sigmoid()).sum()
        p.data.mul_(1.01)
        return total

    assert check_function(spoilt, (torch.randn(64) - 12).requires_grad_()).verdict == "fail"


@given(st.integers(0, 2**16), st.integers(0, 2), st.booleans(), st.booleans())
def test_the_wide_binary_cross_entropy_is_pytorchs(seed, reduction, weighted, skewed):
    torch.manual_seed(seed)
    x, target, weight, skew = 4 * torch.randn(5, 3).double(), *torch.rand(3, 5, 3).double()
    arguments = x, target, weight[0] if weighted else None, 3 * skew[0] if skewed else None, reduction
    name = "binary_cross_entropy_with_logits"
    torch.testing.assert_close(WIDE_KERNELS[name](*arguments), getattr(torch.ops.aten, name)(*arguments))


@given(st.integers(0, 2**16), st.integers(-3, 2), st.sampled_from([0, 1, 30]))
def test_the_wide_log_softmax_keeps_the_digits_of_each_entry(seed, dim, scale):
    torch.manual_seed(seed)
    x = (scale * torch.randn(4, 5, 6)).transpose(0, 2).clamp(-9, 9)
    x[0, 0, 0] = -torch.inf
    exact = x.double().log_softmax(dim).float()
    torch.testing.assert_close(WIDE_KERNELS["_log_softmax"](x, dim, False), exact, rtol=1e-5, atol=0)
