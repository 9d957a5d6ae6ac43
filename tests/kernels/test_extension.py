"""An extension whose backward is written in C++."""

from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.cpp_extension import load

from gradguard import check_function
from tests.helpers import Apply, Net, assert_passes, harmless, sound_and_caught

pytestmark = pytest.mark.xdist_group("extension")


@pytest.fixture(scope="module")
def extension():
    return load("gradguard_swish", [str(Path(__file__).with_name("swish.cpp"))], extra_cflags=["-O0"])


@pytest.fixture(params=["pybind", "torch.ops"])
def owner(request, extension):
    return extension if request.param == "pybind" else torch.ops.gradguard_tests


@pytest.mark.parametrize(
    ("precision", "factor", "only_in_16_bits"),
    [("32-true", 1.01, False), ("bf16-mixed", 1.01, False), ("bf16-mixed", 1.05, True), ("bf16-true", 1.05, True)],
)
def test_it_passes_unchanged_and_a_fault_is_named(owner, precision, factor, only_in_16_bits):
    def build(factor):
        return Net(Apply(lambda x: owner.swish(x, factor, only_in_16_bits)))

    sound_and_caught(build, factor, precision=precision)


def test_check_function_says_where_it_is_called(owner):
    x = torch.randn(16, 16, requires_grad=True)
    assert check_function(lambda x: owner.swish(x, 1.0, False), x)
    report = check_function(lambda x: owner.swish(x, 1.02, False), x)
    assert report.culprit.operation == "the C++ backward of swish"
    assert "test_extension.py" in report.culprit.location


def test_its_unseen_write_to_a_large_main_grad_is_undone(extension):
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.weight = weight
            return x * 1

        @staticmethod
        def backward(ctx, grad):
            extension.add_into(ctx.weight.main_grad, grad)
            return grad, None

    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(1), requires_grad=False)
            self.weight.main_grad = torch.zeros(1 << 21)

        def forward(self, x):
            return Product.apply(x, self.weight)

    run = harmless(lambda: Net(Layer()), precision="bf16-mixed")
    assert_passes(run, at_least=3)
    assert run.module.middle.weight.main_grad.max() == 3
