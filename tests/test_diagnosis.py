import re
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Laplace, Normal
from torch.utils.checkpoint import checkpoint

from gradguard import GradGuard, GradGuardWarning, check_function
from tests.helpers import (
    FIRST,
    Apply,
    Fault,
    Net,
    Scale,
    assert_names,
    assert_passes,
    batches,
    first_report,
    fit,
    harmless,
    line_of,
)


def with_backward(rule, forward=torch.clone):
    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return forward(x)

        @staticmethod
        def backward(ctx, grad):
            return rule(grad, *ctx.saved_tensors)

    return Custom


def test_the_culprit_has_the_module_the_operation_and_the_line():
    report = first_report(Net(0.5))
    assert (report.culprit.module, report.culprit.operation) == ("middle", "Scale.backward")
    assert report.culprit.location == line_of(Scale, "def backward")
    assert "GradGuard(allow=[Scale])" in str(report)


def test_a_fault_in_training_step_belongs_to_the_root():
    class InStep(Net):
        def loss(self, batch):
            return F.cross_entropy(Scale.apply(self(batch[0]), 1.01), batch[1])

    assert first_report(InStep()).culprit.module == ""


def test_modules_called_twice_in_place_and_with_nested_keywords():
    class Pair(nn.Module):
        def forward(self, *, parts):
            return {"sum": [Scale.apply(parts["a"], 1.1) + parts["b"][0]]}

    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.pair, self.linear = Pair(), nn.Linear(32, 32)

        def forward(self, x):
            for _ in range(2):
                x = self.pair(parts={"a": self.linear(x).relu_(), "b": (x,)})["sum"][0]
                x[:, :4] *= 2
            return x

    assert_names(harmless(lambda: Net(Outer())), "middle.pair", FIRST | {"middle.linear.weight", "middle.linear.bias"})


def test_two_faults_are_both_named_largest_first():
    report = first_report(Net(nn.Sequential(Fault(1.01), nn.Linear(32, 32), Fault(2.0))))
    assert [site.module for site in report.culprits] == ["middle.2", "middle.0"]


def test_the_right_one_of_many_modules_is_named():
    layers = [nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32), Fault(1.01 if i == 17 else 1.0)) for i in range(40)]
    report = first_report(Net(nn.Sequential(*layers)))
    assert [site.module for site in report.culprits] == ["middle.17.2"]
    assert len(report.broken) == 2 + 4 * 18


def halve(grad):
    return grad / 2


def hooked(x):
    x = x * 1
    if x.requires_grad:
        x.register_hook(halve)
    return x


def with_module_hook():
    module = Net(nn.Softplus())
    module.middle.register_full_backward_hook(lambda module, grad_in, grad_out: (grad_in[0] / 2,))
    return module


def with_parameter_hook():
    module = Net(nn.Linear(32, 32))
    module.middle.bias.register_hook(halve)
    return module


@pytest.mark.parametrize(
    ("build", "operation", "location", "broken"),
    [
        (lambda: Net(Apply(hooked)), "a tensor hook", line_of(halve, "def"), FIRST),
        (with_module_hook, "a module backward hook", line_of(with_module_hook, "lambda"), FIRST),
        (with_parameter_hook, "a hook on a parameter", line_of(halve, "def"), {"middle.bias"}),
    ],
)
def test_hooks_are_named_and_can_be_allowed(build, operation, location, broken):
    run = harmless(build)
    assert_names(run, "middle", broken)
    report, entry = run.reports[0], location.rpartition("/")[2]
    assert (report.culprit.operation, report.culprit.location) == (operation, location)
    assert "0.50 times" in report.reason
    assert f'allow=["{entry}"]' in str(report)
    assert_passes(harmless(build, {"allow": [entry]}))


def test_the_writer_of_a_saved_tensor_is_blamed_and_not_its_reader():
    def overwrite(x):
        result = x * 2
        x.data.mul_(0.5)
        return result

    report = first_report(Net(Apply(overwrite)))
    assert [(site.module, site.location) for site in report.culprits] == [("middle", line_of(overwrite, "mul_"))]


def test_a_backward_that_spoils_a_shared_gradient_is_blamed():
    double = with_backward(lambda grad, x: grad.mul_(2), lambda x: 2 * x)

    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.other, self.twice = nn.Linear(32, 32), Apply(double.apply)

        def forward(self, x):
            return self.other(x) + self.twice(x)

    assert [site.module for site in first_report(Net(Branches())).culprits] == ["middle.twice"]


def test_a_fault_inside_a_checkpoint_is_the_inner_modules():
    for reentrant in (False, True):
        inner = Fault(2.0)
        outer = Apply(lambda x, inner=inner, reentrant=reentrant: checkpoint(inner, x, use_reentrant=reentrant))
        outer.inner = inner
        assert first_report(Net(outer)).culprit.module == "middle.inner"


def test_without_a_single_place_there_are_candidates_and_no_culprit():
    def two_hooks(x):
        x = x * 1
        x.register_hook(halve)
        x.register_hook(lambda grad: grad)
        return x

    report = first_report(Net(Apply(two_hooks)))
    assert (report.verdict, report.culprit, len(report.candidates)) == ("fail", None, 2)
    assert "does not single out" in str(report)


def test_a_built_in_is_not_blamed_for_an_input_that_left_the_graph_unseen():
    report = first_report(Net(Apply(lambda x: x + nn.Parameter(x * 2))))
    assert (report.verdict, report.culprit) == ("fail", None)
    assert report.candidates[0].module == "middle"


def some_columns(grad, x):
    return torch.cat([2 * grad[:, :3], grad[:, 3:]], 1)


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        (lambda grad, x: None, "missing"),
        (lambda grad, x: 0 * grad, "zero"),
        (lambda grad, x: -grad, "wrong sign"),
        (lambda grad, x: 3 * grad, "right direction, 3.00 times"),
        (some_columns, "wrong only in some (rows|entries): 3 of 32"),
        (lambda grad, x: grad.roll(1, 1).flip(0), "unrelated"),
    ],
)
def test_the_kind_of_fault_is_said(rule, words):
    report = first_report(Net(Apply(with_backward(rule).apply)))
    assert set(report.broken) == FIRST
    assert re.search(words, report.reason), report.reason


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        (lambda grad, x: grad + 1e-3, "something for a zero upstream gradient"),
        (lambda grad, x: grad.clamp(-0.002, 0.002), "does not scale"),
        (lambda grad, x: grad * torch.rand_like(grad), "two different answers"),
    ],
)
def test_a_custom_backward_is_questioned(rule, words):
    assert words in str(first_report(Net(Apply(with_backward(rule).apply))))


def under_no_grad(x):
    with torch.no_grad():  # the cut
        half = x / 2
    return x / 2 + half


@pytest.mark.parametrize(
    ("cut", "operation"),
    [
        (lambda x: x / 2 + x.detach() / 2, "detach"),
        (lambda x: x / 2 + x.data / 2, ".data"),
        (lambda x: x / 2 + torch.tensor(x.tolist()) / 2, ".tolist()"),
        (under_no_grad, "no_grad"),
    ],
)
def test_a_partial_cut_passes_and_is_listed_and_warned_of_once(cut, operation):
    with pytest.warns(GradGuardWarning) as caught:
        run = harmless(lambda: Net(Apply(cut)))
    assert_passes(run, at_least=3)
    assert sum("a cut" in str(warning.message) for warning in caught) == 1
    for (found,) in (report.cuts for report in run.reports):
        assert (found.module, found.operation, set(found.parameters)) == ("middle", operation, FIRST)
        assert found.location == line_of(cut, "with torch" if operation == "no_grad" else "lambda")
        assert found.share == pytest.approx(0.5, abs=1e-3)


def test_cuts_can_fail_and_be_allowed():
    build = lambda: Net(Apply(under_no_grad))  # noqa: E731
    assert_names(harmless(build, {"cuts": "fail"}))
    report = first_report(build(), cuts="fail", allow=["middle"])
    assert (report.verdict, report.cuts) == ("pass", ())


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_a_cut_that_leaves_no_gradient_fails(precision):
    run = harmless(lambda: Net(Apply(lambda x: x.detach())), precision=precision)
    assert_names(run)
    assert "missing" in run.reports[0].reason


def test_a_fault_behind_a_cut_is_still_caught():
    report = first_report(Net(nn.Sequential(Fault(1.01), Apply(under_no_grad))))
    assert [site.module for site in (*report.culprits, *report.cuts)] == ["middle.0", "middle.1"]


def test_a_cut_that_changes_nothing_is_not_listed():
    assert first_report(Net(Apply(lambda x: (x - x.max(1, keepdim=True).values.detach()).softmax(1)))).cuts == ()


class Tokens(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.table = nn.Embedding(4, 32, **options)

    def forward(self, x):
        return x + self.table(torch.arange(len(x)).square() % 3)


@pytest.mark.parametrize(
    "build",
    [
        lambda: Tokens(padding_idx=1),
        lambda: Tokens(max_norm=1.0),
        lambda: Tokens(scale_grad_by_freq=True),
        lambda: nn.utils.spectral_norm(nn.Linear(32, 32)),
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(32, 32)),
        lambda: Apply(lambda x: F.gumbel_softmax(x, hard=True)),
        lambda: Apply(lambda x: torch.distributions.Gamma(x.exp(), 1.0).rsample()),
        lambda: Apply(lambda x: torch.distributions.Beta(x.exp(), 2.0).rsample()),
        lambda: Apply(lambda x: torch.fake_quantize_per_tensor_affine(x, 0.05, 0, -128, 127)),
    ],
)
def test_pytorchs_own_deliberate_gradients_pass_silently(build):
    run = harmless(lambda: Net(build()), {"cuts": "fail"})
    assert_passes(run, at_least=3)
    assert not any(report.cuts for report in run.reports)


SURROGATES = {
    "reversal": with_backward(lambda grad, x: -grad, lambda x: x.view_as(x)),
    "straight-through": with_backward(lambda grad, x: grad, lambda x: (4 * x).round() / 4),
    "spike": with_backward(lambda grad, x: grad / (1 + 5 * x.abs()) ** 2, lambda x: (x > 0).to(x.dtype)),
}


@pytest.mark.parametrize("name", SURROGATES)
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.slow
def test_an_allowed_surrogate_is_not_listed_and_hides_no_other_fault(name, precision):
    def build(before=1.0, after=1.0):
        return Net(nn.Sequential(Fault(before), Apply(SURROGATES[name].apply), Fault(after)))

    cuts = "warn" if name == "reversal" else "fail"
    assert "GradGuard(allow=[Custom])" in str(first_report(build(), trainer={"precision": precision}, cuts=cuts))
    for entry in (SURROGATES[name], Apply, "middle.1"):
        assert_passes(run := harmless(build, {"allow": [entry]}, precision=precision))
        assert not run.reports[0].cuts
    guard = {"allow": [SURROGATES[name]]}
    assert_names(harmless(lambda: build(before=1.01), guard, precision=precision), "middle.0")
    assert_names(harmless(lambda: build(after=1.01), guard, precision=precision), "middle.2")


def opaque(dtype, factor, forward=np.sin, slope=torch.cos):
    """Stands for a compiled kernel: one dtype only, and invisible to PyTorch."""

    def kernel(x):
        if x.dtype != dtype:
            raise TypeError(f"{dtype} only")
        return torch.from_numpy(forward(x.detach().float().numpy())).to(dtype)

    function = with_backward(lambda grad, x: factor * grad * slope(x), kernel)
    return Apply(lambda x: function.apply(x.to(dtype)).to(x.dtype))


@pytest.mark.parametrize(
    ("dtype", "factor", "precision"),
    [
        (torch.float32, 1.01, "32-true"),
        (torch.bfloat16, 1.3, "32-true"),
        (torch.bfloat16, 1.3, "bf16-true"),
        (torch.float32, 1.01, "bf16-mixed"),
    ],
)
@pytest.mark.slow
def test_kernels_that_refuse_float64(dtype, factor, precision):
    sound = harmless(lambda: Net(opaque(dtype, 1.0)), precision=precision)
    assert_passes(sound)
    assert sound.reports[0].smallest_fault <= (0.01 if (dtype, precision) == (torch.float32, "32-true") else 0.3)
    assert_names(harmless(lambda: Net(opaque(dtype, factor)), precision=precision))


def test_an_opaque_kernel_with_a_kink():
    def build(factor):
        return Net(opaque(torch.float32, factor, lambda x: np.maximum(x, 0), lambda x: x > 0))

    assert_passes(harmless(lambda: build(1.0), data=lambda: batches(6, 256)))
    assert_names(harmless(lambda: build(1.01), data=lambda: batches(2, 256)))


@pytest.mark.slow
def test_a_root_found_by_bisection_passes():
    def cube_root(y):
        low, high = torch.ones_like(y), 2 * torch.ones_like(y)
        for _ in range(24):
            middle = (low + high) / 2
            above = middle**3 > y + 3
            low, high = torch.where(above, low, middle), torch.where(above, middle, high)
        return middle

    def build(factor):
        return Net(Apply(with_backward(lambda grad, y: factor * grad / (3 * cube_root(y) ** 2), cube_root).apply))

    assert_passes(harmless(lambda: build(1.0)))
    assert_names(harmless(lambda: build(1.1)))


def test_another_subgradient_on_a_tie_is_no_fault():
    module = Net(Apply(with_backward(lambda grad, x: grad * (x >= 0), torch.relu).apply))
    nn.init.zeros_(module.first.weight[:4])
    nn.init.zeros_(module.first.bias[:4])
    guard = GradGuard(every_n_steps=1)
    fit(module, guard)
    assert [report.verdict for report in guard.reports][1:] == ["pass", "pass"]


def test_a_gradient_that_goes_nowhere_is_warned_of_once():
    class Forgetful(Net):
        def configure_optimizers(self):
            return torch.optim.SGD(self.last.parameters(), 0.1)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_passes(harmless(Forgetful), problems=["unoptimized"])
    (message,) = (str(warning.message) for warning in caught if warning.category is GradGuardWarning)
    assert "no optimizer holds: first.weight, first.bias" in message


def masked_attention(size):
    def attend(x):
        mask = torch.zeros(len(x), len(x))
        mask[0], mask[:, 1] = size, size
        return (x @ x.T + mask).softmax(1) @ x

    return attend


def distances(x):
    squares = x.square().sum(1)
    return x + (squares[:, None] + squares - 2 * x @ x.T).clamp(min=1e-12).sqrt().mean(1, keepdim=True)


class InPlaceKernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        np.multiply(array := x.detach().numpy(), 2, out=array)
        ctx.mark_dirty(x)
        return x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


def in_place_kernel(x):
    InPlaceKernel.apply(x := x.float() * 1)
    return x


class CastingKernel(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu", cast_inputs=torch.float32)
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return torch.from_numpy(np.sin(x.detach().numpy()))

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].cos()


AWKWARD = {
    "a row masked with -1e9": masked_attention(-1e9),
    "a row masked with the lowest number": masked_attention(torch.finfo(torch.float32).min),
    "torch.device": lambda x: x.to(torch.device("cpu")),
    "fake quantisation": lambda x: torch.fake_quantize_per_tensor_affine(x.float(), 0.05, 0, -128, 127),
    "a clamp before a root": distances,
    "an in-place kernel": in_place_kernel,
    "custom_fwd": CastingKernel.apply,
}


@pytest.mark.parametrize("name", AWKWARD)
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.slow
def test_an_awkward_layer_passes_and_hides_no_fault_on_either_side(name, precision):
    def build(before=1.0, after=1.0):
        return Net(nn.Sequential(Fault(before), Apply(AWKWARD[name]), Fault(after)))

    options = {"precision": precision, "data": lambda: batches(2)}
    assert_passes(harmless(build, **options))
    assert_names(harmless(lambda: build(before=1.01), **options), "middle.0")
    assert_names(harmless(lambda: build(after=1.01), **options), "middle.2")


def test_a_float8_round_trip_and_a_saturated_sigmoid_are_no_faults():
    assert_passes(harmless(lambda: Net(Apply(lambda x: (1e3 * x).div(1e3).to(torch.float8_e5m2).to(x.dtype)))))
    assert "fail" not in harmless(lambda: Net(Apply(lambda x: (1 - (25 * x).sigmoid() + 1e-8).log()))).verdicts


def test_rebinding_data_is_blamed_on_its_line():
    def binarise(x):
        x = x * 1
        x.data = x.data.sign()
        return x

    assert first_report(Net(Apply(binarise))).culprit.location == line_of(binarise, "sign")


def test_an_opaque_kernel_whose_inputs_lie_right_on_a_kink_is_not_accused():
    kernel = opaque(torch.float32, 1.0, lambda x: np.maximum(x, x / 4), lambda x: 1 - 0.75 * (x < 0))
    assert check_function(kernel, torch.zeros(16, 32, requires_grad=True)).verdict != "fail"


@pytest.mark.parametrize(("factor", "culprits"), [(1.0004, ["middle.0"]), (1.02, ["middle.0", "middle.2"])])
def test_beside_a_gross_fault_a_second_one_is_named_and_a_gap_within_the_tolerance_is_not(factor, culprits):
    report = first_report(Net(nn.Sequential(Fault(10.0), nn.Tanh(), Fault(factor))))
    assert [site.module for site in report.culprits] == culprits


def test_either_slope_of_a_kink_is_true_where_both_are_steep():
    behind, ahead = np.random.default_rng(0).normal(size=(2, 16, 32)).astype(np.float32)

    def kernel(factor):
        slope = lambda x: np.where(x < 1, behind, ahead)  # noqa: E731
        return opaque(torch.float32, factor, lambda x: (x - 1) * slope(x), slope)

    assert check_function(kernel(1.0), torch.ones(16, 32, requires_grad=True)).verdict != "fail"
    assert check_function(kernel(1.02), (1 + torch.randn(16, 32)).requires_grad_()).verdict == "fail"


@pytest.mark.parametrize("family", [lambda x: Normal(x, 0.3), lambda x: Laplace(x, 0.3)])
@pytest.mark.parametrize("use", ["sample", "rsample", "logged"])
def test_sample_in_place_of_rsample_is_listed_and_never_fails(family, use):
    def noisy(x):
        drawn = family(x).rsample() if use == "rsample" else family(x).sample()
        return x if use == "logged" else x + drawn

    report = first_report(Net(Apply(noisy)), cuts="fail")
    assert report and [cut.location for cut in report.cuts] == [line_of(noisy, "drawn =")] * (use == "sample")


WORKSPACE = {}


class Recycling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.x = WORKSPACE["slot"].copy_(x)
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.x.cos()


def test_a_global_buffer_that_a_kernel_writes_stays_out_of_the_graph():
    WORKSPACE["slot"] = torch.zeros(16, 32)
    assert_names(harmless(lambda: Net(Apply(lambda x: Recycling.apply(2 * Recycling.apply(x))))))
    assert not WORKSPACE["slot"].requires_grad


@pytest.mark.parametrize("same_masks", [True, False])
def test_a_gradient_that_a_hook_makes_with_a_pass_of_its_own(same_masks):
    class Cached(Net):
        def training_step(self, batch, batch_idx):
            state = torch.get_rng_state()
            with torch.no_grad():
                loss = self.loss(batch)

            @torch.enable_grad()
            def again(grad):
                with torch.random.fork_rng():
                    if same_masks:
                        torch.set_rng_state(state)
                    self.loss(batch).backward(grad)

            loss.requires_grad_().register_hook(again)
            return loss

    report = first_report(Cached(nn.Dropout(0.3)))
    assert report.verdict == ("pass" if same_masks else "fail")
    assert same_masks or (report.culprit.location == line_of(Cached, "def again") and "random numbers" in str(report))


def test_weights_that_are_swapped_before_the_backward_pass():
    class Swapping(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.homes = nn.Linear(32, 32).requires_grad_(False), torch.randn(2, 32, 32) / 6
            self.slot = torch.zeros(32, 32)

        def forward(self, x):
            for home in self.homes:
                self.layer.weight.data = self.slot.copy_(home)
                x = self.layer(x).tanh()
            return x

    (culprit,) = first_report(Net(Swapping())).culprits
    assert "in-place write" in culprit.operation and culprit.location == line_of(Swapping, "copy_")


def test_a_wrong_second_derivative_is_named():
    class Wave(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.slope = x.cos()
            return x.sin()

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.slope

    class Penalised(Net):
        def loss(self, batch):
            x = batch[0].clone().requires_grad_()
            return torch.autograd.grad(self(x).sum(), x, create_graph=True)[0].square().sum() + self.last.bias.sum()

    report = first_report(Penalised(nn.Sequential(Fault(), Apply(Wave.apply))))
    assert [site.operation for site in report.culprits] == ["Wave.backward"] and "second derivative" in str(report)


def test_a_cut_that_makes_the_whole_gradient_has_the_whole_share():
    (cut,) = first_report(Net(Apply(lambda x: x - x.detach()))).cuts
    assert cut.share == 1
