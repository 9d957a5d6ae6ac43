"""Kernels in 16 bits, each measured as a block of its own."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from gradguard import check_function
from tests.helpers import FIRST, Fault, Net, assert_names, assert_passes, batches, first_report, harmless
from tests.opaque import FORMULAS, KINKED, SIXTEEN_BITS, Kernel, Opaque, around, lost_tail, right, too_large

BF16 = {"precision": "bf16-mixed"}


def run(name, fault=right, guard=None, **options):
    return harmless(lambda: around(name, fault, **options), guard, lambda: batches(1, 256), **BF16)


@pytest.mark.parametrize("name", FORMULAS | KINKED)
@pytest.mark.slow
def test_a_correct_one_passes_and_five_percent_is_named(name):
    sound = run(name)
    assert_passes(sound)
    assert set(sound.reports[0].checked) >= FIRST and sound.reports[0].smallest_fault <= 0.05
    assert_names(faulty := run(name, too_large(0.05)), broken=None)
    assert faulty.reports[0].distance == pytest.approx(0.025, abs=0.005) or name in KINKED


@pytest.mark.parametrize("dtypes", [SIXTEEN_BITS, (*SIXTEEN_BITS, torch.float32)], ids=["alone", "beside float32"])
@pytest.mark.parametrize(("name", "broken"), [("swish", FIRST), ("product", {"middle.weight"})])
def test_a_lost_tail_is_named_with_what_it_reaches(name, broken, dtypes):
    assert_names(run(name, lost_tail(0.06), dtypes=dtypes), broken=broken)


def test_a_pass_says_where_kinks_have_limited_it():
    assert "Opaque.backward to errors in size" in str(run("largest of four").reports[0])
    assert "errors in size" not in str(run("swish").reports[0])


def test_an_allowed_one_is_not_measured_and_the_rest_is():
    assert_passes(run("swish", too_large(0.5), {"allow": [Opaque]}))
    net = Net(nn.Sequential(Fault(1.02), Kernel("swish", too_large(0.5))))
    assert first_report(net, trainer=BF16, allow=[Opaque]).culprit.module == "middle.0"


@pytest.mark.parametrize("place", [0, 2])
def test_a_small_fault_on_either_side_of_one_is_still_seen(place):
    parts = [Fault(), Kernel("swish"), Fault()]
    parts[place].factor = 1.01
    assert_names(harmless(lambda: Net(nn.Sequential(*parts)), data=lambda: batches(1, 64), **BF16), f"middle.{place}")


@given(st.sampled_from(list(FORMULAS | KINKED)), st.sampled_from(SIXTEEN_BITS), st.integers(-3, 3), st.integers(0, 99))
@pytest.mark.slow
def test_no_correct_one_fails_at_any_scale(name, dtype, power, seed):
    torch.manual_seed(seed)
    kernel = Kernel(name).to(dtype)
    x = (torch.randn(16, 32) * 3.0**power).to(dtype).requires_grad_()
    report = check_function(kernel, x, parameters=kernel)
    assert report.verdict != "fail", report


@pytest.mark.parametrize("seed", range(4, 8))
@pytest.mark.slow
def test_a_forward_that_all_but_jumps_does_not_fail(seed):
    torch.manual_seed(seed)
    x = (9 * torch.randn(16, 32)).half().requires_grad_()
    assert check_function(Kernel("attention"), x).verdict != "fail"


@pytest.mark.parametrize(("fault", "verdict"), [(right, "pass"), (too_large(0.05), "fail")])
def test_check_function_is_as_sharp(fault, verdict):
    x = torch.randn(32, 32).bfloat16().requires_grad_()
    assert check_function(Kernel("swish", fault), x).verdict == verdict


class ProductWith4Bits(torch.autograd.Function):
    """Expands its weight for a moment, in the forward pass and again in the backward."""

    @staticmethod
    def expand(codes, scales, dtype):
        halves = torch.from_numpy(codes.numpy() >> 4), torch.from_numpy(codes.numpy() & 15)
        return ((torch.stack(halves, -1).flatten(1).float() - 8) * scales).to(dtype)

    @staticmethod
    def forward(ctx, x, codes, scales):
        ctx.save_for_backward(codes, scales)
        return F.linear(x, ProductWith4Bits.expand(codes, scales, x.dtype))

    @staticmethod
    def backward(ctx, grad):
        return grad @ ProductWith4Bits.expand(*ctx.saved_tensors, grad.dtype), None, None


class QuantisedLora(nn.Module):
    def __init__(self, factor=1.0):
        super().__init__()
        self.codes = nn.Parameter(torch.randint(256, (32, 16), dtype=torch.uint8), requires_grad=False)
        self.register_buffer("scales", torch.rand(32, 1) / 16)
        self.down, self.fault, self.up = nn.Linear(32, 4, bias=False), Fault(factor), nn.Linear(4, 32, bias=False)

    def forward(self, x):
        return ProductWith4Bits.apply(x, self.codes, self.scales) + self.up(self.fault(self.down(x)))


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true"])
def test_lora_on_frozen_4_bit_weights(precision):
    def build(factor):
        return Net(nn.Sequential(QuantisedLora(), nn.Tanh(), QuantisedLora(factor)))

    sound = harmless(lambda: build(1.0), precision=precision)
    assert_passes(sound, at_least=3)
    assert all(len(report.checked) == 8 for report in sound.reports)
    assert_names(harmless(lambda: build(1.02), data=lambda: batches(1), precision=precision), "middle.2.fault", None)
