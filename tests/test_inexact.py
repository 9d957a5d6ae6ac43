"""Surrogates, solvers and estimators pass undeclared. The faults that look like them do not."""

import numpy as np
import pytest
import torch
from torch import nn

from gradguard import check_function, check_model
from tests.helpers import Apply, Fault, Net, assert_names, assert_passes, batches, first_report, harmless, line_of
from tests.test_diagnosis import opaque, with_backward


def through(forward, factor=1.0):
    return Apply(with_backward(lambda grad, x: factor * grad, forward).apply)


def on_a_grid(x, scale):
    return (x / scale).round() * scale


def first_without_a_gradient():
    spike = through(torch.sign).function
    return Apply(lambda x: sum(spike(values) for values in (x.new_ones(1), x)))


def winner_of_masked_logits():
    pick = through(lambda x: (x == x.amax(-1, keepdim=True)).to(x.dtype)).function
    return Apply(lambda x: pick(x.masked_fill(torch.arange(32) % 4 == 0, torch.finfo(x.dtype).min)))


STAIRCASES = {
    "the winner of masked logits": winner_of_masked_logits,
    "low steps": lambda: through(lambda x: 1e-5 * (4 * x).round(), 1e-5),
    "first without a gradient": first_without_a_gradient,
    "sign": lambda: through(torch.sign),
    "a scale for each row": lambda: through(lambda x: on_a_grid(x, x.abs().amax(-1, keepdim=True) / 127)),
    "a mean scale": lambda: through(lambda x: on_a_grid(x, x.abs().mean()).clamp(-1, 1)),
    "stochastic": lambda: through(lambda x: (4 * x + torch.rand_like(x)).floor() / 4),
    "a spike that never fires": lambda: through(lambda x: (x > 2).to(x.dtype)),
    "opaque": lambda: opaque(torch.float32, 1.0, lambda x: np.round(4 * x) / 4, torch.ones_like),
    "opaque in 16 bits": lambda: opaque(torch.bfloat16, 1.0, np.sign, torch.ones_like),
}


def between(core, before=1.0, after=1.0):
    return Net(nn.Sequential(Fault(before), core, Fault(after)))


def one():
    return batches(1)


@pytest.mark.parametrize("name", STAIRCASES)
@pytest.mark.slow
def test_a_surrogate_passes_as_a_cut_and_both_sides_stay_checked(name):
    assert_passes(run := harmless(lambda: between(STAIRCASES[name]())))
    assert all([cut.module for cut in report.cuts] == ["middle.1"] for report in run.reports)
    assert_names(harmless(lambda: between(STAIRCASES[name](), before=1.02), data=one), "middle.0")
    assert_names(harmless(lambda: between(STAIRCASES[name](), after=1.02), data=one), "middle.2")


@pytest.mark.parametrize("sample", [torch.bernoulli, lambda p: torch.zeros_like(p).scatter_(1, p.multinomial(1), 1.0)])
def test_a_sample_is_a_staircase_in_its_probabilities(sample):
    report = first_report(Net(nn.Sequential(nn.Sigmoid(), through(sample))))
    assert report and [cut.module for cut in report.cuts] == ["middle.1"]


NO_STAIRCASES = {
    "dropout of probabilities": lambda: Apply(lambda x: through(nn.functional.dropout).function(x.sigmoid())),
    "against the trend": lambda: through(torch.sign, -1.0),
    "a clamp without its mask": lambda: through(lambda x: x.clamp(-0.5, 0.5)),
    "a clamp that is saturated everywhere": lambda: through(lambda x: x.clamp(-1e-4, 1e-4)),
    "a rectifier that is off everywhere": lambda: through(lambda x: (x - 2).relu()),
    "a rectifier with few active entries": lambda: through(lambda x: (x - 1.2).relu()),
    "a dead zone": lambda: through(lambda x: x * (x.abs() > 1.2)),
    "a pole along the way": lambda: through(lambda x: -1 / (x.abs() + 0.3).mean(1, keepdim=True).expand_as(x) ** 9),
    "a steep curve": lambda: through(lambda x: (1e3 * x).tanh()),
    "a cast to 16 bits": lambda: through(lambda x: x.bfloat16().to(x.dtype), 2.0),
    "a small slope on a large offset": lambda: through(lambda x: 1 + 1e-3 * x),
    "a forward that ignores its input": lambda: through(torch.ones_like),
}


@pytest.mark.parametrize("name", NO_STAIRCASES)
def test_what_only_looks_flat_still_fails(name):
    assert_names(harmless(lambda: Net(NO_STAIRCASES[name]()), data=one))


@pytest.mark.parametrize("seed", range(6))
def test_a_sparse_rectifier_is_no_staircase_in_a_small_batch(seed):
    torch.manual_seed(seed)
    net, x = nn.Sequential(nn.Linear(8, 16), Apply(lambda h: h - 1), through(torch.relu)), torch.randn(12, 8)
    assert check_model(net, lambda: (net(x) - 1).square().mean()).verdict == "fail"


@pytest.mark.parametrize("make", [torch.Generator, np.random.default_rng])
@pytest.mark.slow
def test_a_kernel_that_draws_from_a_generator_of_the_models_own_is_launched_with_the_same_draws(make):
    def build(factor=1.0):
        def stochastic_rounding(x):
            values = 4 * x.detach().numpy()
            is_torch = make is torch.Generator
            noise = torch.rand(x.shape, generator=layer.source).numpy() if is_torch else layer.source.random(x.shape)
            return torch.from_numpy(np.floor(values + noise) / 4).to(x.dtype)

        layer = through(stochastic_rounding, factor)
        layer.source = torch.Generator().manual_seed(0) if make is torch.Generator else make(0)
        return Net(layer)

    assert_passes(harmless(build))
    assert_names(harmless(lambda: build(-1.0), data=one), "middle")


def test_only_a_check_of_the_one_rule_fails_a_surrogate():
    net, x = Net(through(torch.sign)), torch.randn(16, 8)
    assert check_model(net, lambda: net(x).square().mean()).cuts
    assert check_function(net.middle, x.requires_grad_()).verdict == "fail"


def equilibrium(factor=1.0, rounds=4):
    """The backward takes only a few terms of the series that it needs."""
    weight = torch.randn(32, 32, generator=torch.Generator().manual_seed(0)) / 12

    def solve(x):
        z = x
        for _ in range(12):
            z = (z @ weight + x).tanh()
        return z

    def adjoint(grad, x):
        slope, total = 1 - solve(x).square(), grad
        for _ in range(rounds):
            total = grad + (total * slope) @ weight.T
        return factor * total * slope

    return Apply(with_backward(adjoint, solve).apply)


class Trace(torch.autograd.Function):
    """Each row's sum of squares, and its gradient, from different random probes."""

    @staticmethod
    def forward(ctx, x, factor):
        first, second = torch.randn(2, 32, 64, dtype=x.dtype) / 8
        ctx.slope = 2 * factor * x @ second @ second.T
        return (x @ first).square().sum(1, keepdim=True)

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.slope, None


class OpaqueTrace(Trace):
    @staticmethod
    def forward(ctx, x, factor):
        x.detach().numpy()
        return Trace.forward(ctx, x, factor)


class Attach(torch.autograd.Function):
    """Gives a value that was computed outside the graph its gradient."""

    @staticmethod
    def forward(ctx, value, slope, x):
        ctx.slope = slope
        return value.clone()

    @staticmethod
    def backward(ctx, grad):
        return None, None, grad * ctx.slope


def unconverged(x, factor):
    root = source = x.detach()
    for _ in range(8):
        root = source + 0.7 * root.sin()
    return Attach.apply(root, factor / (1 - 0.7 * root.cos()), x)


INEXACT = {
    "a solver outside the graph": lambda factor=1.0: Apply(lambda x: unconverged(x, factor)),
    "a solver": equilibrium,
    "an estimator": lambda factor=1.0: Apply(lambda x: Trace.apply(x, factor) * torch.linspace(-0.1, 0.1, 32)),
    "an estimator that is opaque": lambda factor=1.0: Apply(
        lambda x: OpaqueTrace.apply(x, factor) * torch.linspace(-0.1, 0.1, 32)
    ),
}


@pytest.mark.parametrize("name", INEXACT)
@pytest.mark.slow
def test_only_a_gross_error_fails_a_solver_or_an_estimator(name):
    assert_passes(run := harmless(lambda: between(INEXACT[name]())))
    assert all(f"is {' '.join(name.split()[:2])}, and is about" in str(report) for report in run.reports)
    assert_names(harmless(lambda: between(INEXACT[name](), before=1.02), data=one), "middle.0")
    assert_names(harmless(lambda: between(INEXACT[name](3.0)), data=one), "middle.1")


@pytest.mark.parametrize("estimator", [Trace, OpaqueTrace])
@pytest.mark.parametrize("factor", [2, -1])
@pytest.mark.slow
def test_fresh_probes_show_an_estimators_bias(estimator, factor):
    report = first_report(Net(Apply(lambda x: estimator.apply(x, factor) * torch.linspace(-0.1, 0.1, 32))))
    assert report.verdict == "fail" and [site.module for site in report.culprits] == ["middle"], str(report)


@pytest.mark.slow
def test_a_slight_bias_within_an_estimators_noise_is_neither_accused_nor_vouched_for():
    report = first_report(Net(Apply(lambda x: Trace.apply(x, 1.25) * torch.linspace(0.05, 0.1, 32))))
    assert report.verdict == "inconclusive" or report.smallest_fault > 0.25, str(report)


class LogDeterminant(torch.autograd.Function):
    """Its gradient comes from only a few probes."""

    @staticmethod
    def forward(ctx, matrix, factor):
        probes = torch.randn(len(matrix), 3, dtype=matrix.dtype)
        ctx.slope = factor * torch.linalg.solve(matrix, probes) @ probes.T / 3
        return matrix.logdet()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.slope, None


@pytest.mark.parametrize("factor", [1, 2, 4])
@pytest.mark.slow
def test_a_noisy_estimator_is_drawn_until_a_factor_of_two_would_show(factor):
    layer = Apply(lambda x: LogDeterminant.apply(x[:, :6].T @ x[:, :6] + torch.eye(6), factor).expand_as(x) / 8)
    report = first_report(Net(layer))
    assert (report.verdict == "pass") if factor == 1 else (report.verdict != "pass"), str(report)
    assert factor < 4 or report.verdict == "fail"


class RootAndFixedPoint(torch.autograd.Function):
    """Its bisection has no slope while its decisions are held, and its iteration stops early."""

    @staticmethod
    def forward(ctx, x, y, factor):
        low, point = torch.full_like(x, -4), y
        for halvings in range(50):
            middle = low + 4 / 2**halvings
            low = torch.where(middle**3 + middle < x, middle, low)
        for _ in range(8):
            point = y + 0.7 * point.sin()
        ctx.slopes = factor / (3 * low.square() + 1), 1 / (1 - 0.7 * point.cos())
        return low + point

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.slopes[0], grad * ctx.slopes[1], None


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (3, "fail")])
@pytest.mark.slow
def test_an_excuse_for_one_input_does_not_keep_a_search_from_being_measured(factor, verdict):
    report = first_report(Net(Apply(lambda x: RootAndFixedPoint.apply(x * 2, x * 1, factor))))
    assert report.verdict == verdict, str(report)


class Tilted(torch.autograd.Function):
    """A trace, and a term of the weight whose mean over the probes is zero."""

    @staticmethod
    def forward(ctx, x, weight, factor, offset):
        first, second = torch.randn(2, 32, 64, dtype=x.dtype) / 8
        ctx.slopes = 2 * factor * x @ second @ second.T, (x.detach() @ second).sum(1, keepdim=True) + offset
        return (x @ first).square().sum(1, keepdim=True) * factor + weight * (x @ first).sum(1, keepdim=True)

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.slopes[0], (grad * ctx.slopes[1]).sum(), None, None


@pytest.mark.parametrize(("factor", "offset", "fails"), [(1, 0, False), (1, 50, True), (0, 0, True)])
@pytest.mark.slow
def test_a_gradient_that_is_all_noise_is_undecided_only_beside_a_proven_estimate(factor, offset, fails):
    layer = Apply(lambda x: Tilted.apply(x, layer.weight, factor, offset) * torch.linspace(-0.1, 0.1, 32))
    layer.weight = nn.Parameter(torch.tensor(1e-3))
    report = first_report(Net(layer))
    assert (report.verdict == "fail") == fails and (fails or "middle.weight" in report.unresolved), str(report)


@pytest.mark.parametrize(
    ("ripple", "factor", "verdict"), [(1e-5, 1, "inconclusive"), (1e-5, 1.1, "fail"), (0, 1.01, "fail")]
)
def test_a_solvers_error_outside_pytorch_goes_with_a_long_step_and_a_fault_stays(ripple, factor, verdict):
    def rippled(x):
        return torch.from_numpy(np.sin(values := x.detach().numpy()) + ripple * np.sin(2e3 * values))

    kernel = with_backward(lambda grad, x: factor * grad * x.cos(), rippled)
    assert first_report(Net(Apply(lambda x: kernel.apply(x.double()).float()))).verdict == verdict


def test_a_gradient_that_is_put_back_after_a_cut_is_judged_by_the_true_derivative():
    def attached(factor):
        return Net(Apply(lambda x: Attach.apply(x.detach().sin(), factor * x.detach().cos(), x)))

    assert_passes(harmless(lambda: attached(1.0)))
    assert_names(run := harmless(lambda: attached(1.1), data=one), "middle")
    assert "1.10 times the true size" in str(run.reports[0]) and not run.reports[0].cuts


def test_so_is_one_that_is_put_back_after_numpy():
    def attached(factor):
        def layer(x):
            values = x.detach().numpy()
            return Attach.apply(*map(torch.from_numpy, (np.sin(values), factor * np.cos(values))), x)

        return between(Apply(layer))

    assert_passes(run := harmless(lambda: attached(1.0)))
    assert not any(report.cuts or report.unresolved for report in run.reports)
    assert_names(harmless(lambda: attached(1.03), data=one), "middle.1")


class Dropping(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.mask, ctx.factor = torch.rand_like(x) > 0.3, factor
        return x * ctx.mask

    @staticmethod
    def backward(ctx, grad):
        return (grad * ctx.mask * ctx.factor if ctx.factor else grad * (torch.rand_like(grad) > 0.3)), None


def scan(x):
    states = [x[:, 0:2]]
    for start in range(2, 32, 2):
        states.append(states[-1] / 2 + x[:, start : start + 2])
    return torch.cat(states, 1)


def half(x):
    return x / 2


def long_formula(x):
    return half(half(x) + half(x)) + half(half(x) + half(x)) + half(x) - half(x)


CLOSED_FORMS = {
    "a noisy backward": lambda: Apply(with_backward(lambda grad, x: grad * (1 + torch.randn_like(grad) / 10)).apply),
    "a long formula": lambda: through(long_formula, 1.02),
    "dropout": lambda: Apply(lambda x: Dropping.apply(x, 1.02)),
    "a mask that is drawn again": lambda: Apply(lambda x: Dropping.apply(x, 0)),
    "a scan": lambda: Apply(with_backward(lambda grad, x: 1.02 * grad @ scan(torch.eye(32)).T, scan).apply),
    "a rule that is not linear": lambda: Apply(with_backward(lambda grad, x: grad + grad.abs() / 20).apply),
    "chunks": lambda: through(lambda x: torch.cat([chunk + 1 for chunk in x.split(2)]), 1.02),
}


@pytest.mark.parametrize("name", CLOSED_FORMS)
def test_a_closed_form_that_loops_or_draws_has_no_such_excuse(name):
    assert_names(harmless(lambda: Net(CLOSED_FORMS[name]()), data=one))


def test_a_write_through_data_is_a_cut():
    class Centring(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("centre", torch.zeros(32))

        def forward(self, x):
            self.centre.data.copy_(x.mean(0))
            return x - self.centre

    report = first_report(Net(Centring()))
    assert report and [cut.location for cut in report.cuts] == [line_of(Centring, "copy_")]


@pytest.mark.parametrize("draws", [True, False])
def test_a_parameter_that_only_sets_a_draw_needs_no_gradient(draws):
    class Roulette(nn.Module):
        def __init__(self):
            super().__init__()
            self.rate = nn.Parameter(torch.tensor(0.7))

        def forward(self, x):
            rate = self.rate.item()
            return x * (1 + np.random.binomial(1, rate if draws else 0.5)) / rate

    assert first_report(Net(Roulette())).verdict == ("pass" if draws else "fail")
