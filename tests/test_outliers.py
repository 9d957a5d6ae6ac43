"""Opaque kernels on the activations of a trained model: with a massive channel, far from zero, or sharp."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from gradguard import LoopGuard

WIDTH = 48
CHANNEL = torch.arange(WIDTH) == 3


def through_numpy(tensor):
    return torch.from_numpy(tensor.detach().float().numpy().copy())


class Opaque(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, function, factor, needs_16_bits):
        if needs_16_bits and x.dtype != torch.bfloat16:
            raise TypeError("only bfloat16")
        ctx.save_for_backward(x)
        ctx.function, ctx.factor = function, factor
        return function(through_numpy(x)).to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        _, gradient = torch.autograd.functional.vjp(ctx.function, through_numpy(x), through_numpy(grad))
        return (ctx.factor * gradient).to(x.dtype), None, None, None


def attention(x):
    q, k, v = x.view(2, 16, 3, 16).unbind(2)
    return F.scaled_dot_product_attention(q, k, v, is_causal=True).reshape(32, 16).repeat(1, 3)


def softmax(x):
    return x.softmax(-1)


def report_of(function, spread, precision, factor=1.0):
    torch.manual_seed(0)
    first, last = model = nn.Sequential(nn.Linear(16, WIDTH), nn.Linear(WIDTH, 8))
    x, labels = torch.randn(32, 16), torch.randint(8, (32,))
    size = max(1.0, function(spread(2 * first(x))).abs().max().item())

    def loss(x, labels):
        hidden = Opaque.apply(spread(2 * first(x)), function, factor, precision == "only 16 bits")
        return F.cross_entropy(last(hidden / size), labels)

    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    with LoopGuard(model, optimizer, on_failure="warn", evidence=False) as guard:
        with torch.autocast("cpu", torch.bfloat16, enabled=precision != "float32"):
            value = guard.run(loss, x, labels)
        value.backward()
        optimizer.step()
    return guard.reports[0]


CURVED = {
    "tanh beside a massive channel": (torch.tanh, lambda x: x + 1000 * CHANNEL, "float32"),
    "sigmoid beside a massive channel": (torch.sigmoid, lambda x: x + 1000 * CHANNEL, "mixed"),
    "GELU beside a massive channel": (F.gelu, lambda x: x + 1000 * CHANNEL, "mixed"),
    "a sharp softmax": (softmax, lambda x: 40 * x, "mixed"),
    "attention far from zero": (attention, lambda x: x - 8, "mixed"),
}


@pytest.mark.parametrize("name", CURVED)
def test_curvature_over_a_long_step_is_no_fault_and_hides_none(name):
    sound, faulty = (report_of(*CURVED[name], factor) for factor in (1.0, 1.02))
    assert sound.verdict == "pass", str(sound)
    assert [site.operation for site in faulty.culprits] == ["Opaque.backward"], str(faulty)


def test_an_output_that_has_saturated_to_one_is_no_fault():
    assert report_of(softmax, lambda x: x + 30 * CHANNEL, "float32").verdict != "fail"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "spread"),
    [(F.gelu, lambda x: x - 8), (softmax, lambda x: 8 * x), (lambda x: (x / 8).exp(), lambda x: 40 * x)],
)
def test_a_gradient_that_lies_in_a_few_curved_entries_is_not_judged_by_the_others(function, spread):
    assert report_of(function, spread, "only 16 bits").verdict != "fail"
    assert report_of(function, spread, "only 16 bits", 1.06).verdict == "fail"


@pytest.mark.parametrize("steepness", [2, 3])
def test_a_steep_curve_in_16_bits_is_no_staircase(steepness):
    assert report_of(lambda x: (steepness * x).exp(), lambda x: x, "only 16 bits", 1.3).verdict == "fail"
