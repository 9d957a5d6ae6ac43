"""Seeded properties of the numerics."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from gradguard import check_function, compare
from gradguard.measure.directions import RandomPart
from gradguard.measure.gaps import exact_gaps
from gradguard.step.peers import Peers
from gradguard.tape.long_steps import by_long_steps
from gradguard.tape.patterns import WIDTH, Noise, Projection
from gradguard.tape.rules.wide import WIDE_KERNELS
from tests.helpers import Scale

KINKED = {
    "relu": F.relu,
    "relu in place": lambda x: (x * 1).relu_(),
    "leaky_relu": F.leaky_relu,
    "prelu": lambda x: F.prelu(x, x.new_tensor([0.2])),
    "selu": F.selu,
    "elu in place": lambda x: F.elu(x * 1, 2.0, inplace=True),
    "relu6": F.relu6,
    "hardtanh": F.hardtanh,
    "hardswish": F.hardswish,
    "hardsigmoid": F.hardsigmoid,
    "hardshrink": lambda x: F.hardshrink(x, 1.0),
    "softshrink": lambda x: F.softshrink(x, 1.0),
    "threshold": lambda x: F.threshold(x, 1.0, 5.0),
    "abs": torch.abs,
    "clamp": lambda x: x.clamp(-1, 2),
    "clamp by tensors": lambda x: x.clamp(x.flip(0), x.flip(1)),
    "clamp_min": lambda x: x.clamp_min(0),
    "clamp_max": lambda x: x.clamp_max(0),
    "maximum": lambda x: torch.maximum(x, x.flip(0)),
    "minimum": lambda x: torch.minimum(x, x.flip(1)),
    "fmax": lambda x: torch.fmax(x, x.flip(0)),
    "max": lambda x: x.max(),
    "max along": lambda x: x.max(1).values,
    "amin": lambda x: x.amin(0),
    "median": lambda x: x.median(),
    "sort": lambda x: x.sort(dim=0, stable=True).values,
    "topk": lambda x: x.topk(2).values,
    "kthvalue": lambda x: x.kthvalue(2, 0).values,
    "cummax": lambda x: x.cummax(1).values,
    "max_pool1d": lambda x: F.max_pool1d(x[None], 2),
    "max_pool2d": lambda x: F.max_pool2d(x[None], 2),
    "where": lambda x: torch.where(x > 0, x, x * x),
    "floor": lambda x: x * x.floor(),
    "frac": torch.frac,
    "integer cast": lambda x: x * x.long(),
    "remainder": lambda x: x % 2,
    "fmod": lambda x: x.fmod(2),
    "l1 norm": lambda x: torch.linalg.vector_norm(x, 1),
    "l1 loss": lambda x: F.l1_loss(x, torch.zeros_like(x)),
    "largest norm": lambda x: torch.linalg.vector_norm(x, float("inf")),
    "norm of zero": lambda x: (x - x.round()).norm(dim=1) + x.sum(1),
}


@pytest.mark.parametrize("name", KINKED)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_on_kinks_and_ties_a_right_gradient_passes_and_a_wrong_one_fails(name, dtype):
    x = torch.randint(-3, 4, (4, 6), generator=torch.Generator().manual_seed(1)).to(dtype).requires_grad_()
    assert check_function(KINKED[name], x)
    assert check_function(lambda x: KINKED[name](Scale.apply(x, 1.01)), x).verdict == "fail"


@pytest.mark.parametrize("reduce", ["max", "min"])
@pytest.mark.parametrize("segments", [{"lengths": torch.tensor([1, 0, 3])}, {"offsets": torch.tensor([0, 1, 1, 4])}])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_winners_of_segments_are_held(reduce, segments, dtype):
    def pooled(x, factor=1.0):
        return torch.segment_reduce(Scale.apply(x, factor), reduce, initial=0.5, **segments) ** 3

    x = (torch.randperm(24, generator=torch.Generator().manual_seed(1)).view(4, 6) - 12).to(dtype).requires_grad_()
    assert check_function(pooled, x)
    assert check_function(lambda x: pooled(x, 1.01), x).verdict == "fail"


def test_a_result_in_a_compressed_layout_has_differences():
    def sampled(a, b, factor=1.0):
        return torch.sparse.sampled_addmm(torch.eye(4).to_sparse_csr(), Scale.apply(a, factor), b).to_dense()

    a, b = (torch.randn(4, 4, requires_grad=True) for _ in range(2))
    assert check_function(sampled, a, b)
    assert list(check_function(lambda a, b: sampled(a, b, 1.01), a, b).broken) == ["inputs[0]"]


ACTIVATIONS = st.sampled_from(
    [torch.tanh, F.relu, F.gelu, F.dropout, lambda x: x.softmax(-1), lambda x: F.layer_norm(x, (5,))]
)


def network(seed, activations, scale, offset, factor):
    generator = torch.Generator().manual_seed(seed)
    x, *weights = torch.randn(len(activations) + 1, 5, 5, generator=generator) / 2

    def loss(*weights):
        h = x
        for index, (weight, activation) in enumerate(zip(weights, activations, strict=True)):
            h = x + activation(h @ (weight if index else Scale.apply(weight, factor)))
        return (h.sin().sum() + offset) * scale

    return check_function(loss, *(weight.requires_grad_() for weight in weights))


SETTINGS = (
    st.integers(0, 999),
    st.lists(ACTIVATIONS, min_size=1, max_size=4),
    st.sampled_from([1e-8, 1, 1e6]),
    st.sampled_from([0, 1e4]),
)


@given(*SETTINGS)
def test_a_right_gradient_passes_at_any_scale_and_offset(seed, activations, scale, offset):
    assert network(seed, activations, scale, offset, 1.0)


@given(*SETTINGS, st.floats(0.01, 5), st.sampled_from([-1, 1]))
def test_a_scaled_gradient_fails_at_the_distance_that_its_factor_gives(seed, activations, scale, offset, size, sign):
    factor = 1 + sign * size
    report = network(seed, activations, scale, offset, factor)
    assert list(report.broken) == ["inputs[0]"]
    assert report.distance == pytest.approx(abs(factor - 1) / (abs(factor) + 1), rel=1e-3)


@given(st.integers(0, 999), st.integers(1, 30_000))
def test_a_random_direction_is_the_same_when_added_and_when_multiplied(seed, length):
    part, gradient, moved = (
        RandomPart(Noise(seed), 0.5),
        torch.randn(length, dtype=torch.float64),
        torch.zeros(length, dtype=torch.float64),
    )
    part.add_to(moved, 2.0)
    assert part.dot(gradient).item() == pytest.approx(gradient.dot(moved).item() / 2, abs=1e-9)
    assert moved.abs().min() > 0.2


@given(st.integers(0, 999), st.sampled_from([5, WIDTH, 3 * WIDTH + 7, 300 * WIDTH]))
def test_a_projection_keeps_norms_and_distances(seed, entries):
    (gradient, error), project = (
        torch.randn(2, entries, generator=torch.Generator().manual_seed(seed)),
        Projection(seed),
    )
    assert float(project(gradient).norm()) == pytest.approx(float(gradient.norm()), rel=0.05)
    assert float((project(gradient + error) - project(gradient)).norm()) == pytest.approx(float(error.norm()), rel=0.05)


@given(st.integers(0, 999), st.sampled_from([torch.sin, torch.relu, lambda x: x**3]))
def test_long_steps_give_the_slope_in_spite_of_curvature_and_kinks(seed, function):
    x, change = torch.randn(2, 4096, generator=torch.Generator().manual_seed(seed))
    (slope,) = by_long_steps(lambda arguments: [function(arguments[0][0])], ((x,), {}), {id(x): change}, 1.0)
    true = (function(x.double() + 1e-9 * change) - function(x.double())) / 1e-9
    assert (slope - true).norm() < 0.03 * true.norm() and (slope - true).abs().median() < 1e-4


@pytest.mark.parametrize(
    ("function", "inputs"),
    [
        (lambda x: x.chalf(), [[-8.5, 2.0]]),
        (lambda x, w: F.layer_norm(x, (1,), w), [[-4.3228045], [-8.4783735]]),
        (torch.special.ndtr, [[-8.5]]),
        (torch.erfc, [[-8.5]]),
        (lambda x, v: x.softmax(-1) @ v, [[[24.0, 0.5, -1.0]], [[3.3], [1.0], [-2.0]]]),
    ],
)
@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_rounding_inside_an_operator_accuses_nobody(function, inputs):
    assert check_function(function, *(torch.tensor(each, requires_grad=True) for each in inputs)).verdict != "fail"


def test_a_built_in_whose_gradient_is_wrong_fails_however_little_it_does_to_the_loss():
    def overwritten(x):
        return 1e3 + 1e-6 * F.max_unpool1d(x, torch.tensor([[[0, 0, 3]]]), 2)

    assert check_function(overwritten, torch.randn(1, 1, 3, requires_grad=True)).verdict == "fail"


@given(st.integers(0, 999))
def test_the_distance_is_symmetric_and_at_most_one(seed):
    g, n = ({"x": t} for t in torch.randn(2, 7, generator=torch.Generator().manual_seed(seed)))
    forth, back = (exact_gaps(a, b, Peers())["x"].distance.distance for a, b in ((g, n), (n, g)))
    assert 0 < forth == pytest.approx(back) and forth <= 1


@given(st.integers(1, 3), st.integers(1, 2), st.integers(0, 2), st.sampled_from([1, 4]), st.booleans())
def test_the_wide_convolution_is_pytorchs(size, stride, padding, groups, channels_last):
    shapes = (2, 4, 7, 6), (4, 4 // groups, size, 2), (4,)
    x, weight, bias = (torch.randn(shape, dtype=torch.float64) for shape in shapes)
    x = x.contiguous(memory_format=torch.channels_last) if channels_last else x
    ours = WIDE_KERNELS["convolution"](x, weight, bias, [stride, 1], [padding, 1], [1, 1], False, [0, 0], groups)
    theirs = F.conv2d(x.float(), weight.float(), bias.float(), (stride, 1), (padding, 1), groups=groups)
    torch.testing.assert_close(ours.float(), theirs, check_stride=True)


@pytest.mark.skipif(not hasattr(F, "grouped_mm"), reason="this PyTorch has no grouped product")
@pytest.mark.parametrize("factor", [1.0, 1.01])
def test_a_grouped_product_has_a_float64_form(factor):
    ends = torch.tensor([4, 4, 16], dtype=torch.int32)
    inputs = torch.randn(16, 8, requires_grad=True), torch.randn(3, 8, 8, requires_grad=True)
    report = check_function(lambda x, w: F.grouped_mm(x, Scale.apply(w, factor), offs=ends), *inputs)
    assert (list(report.broken), report.error_bar < 1e-5) == (["inputs[1]"] * (factor != 1), True)


def test_imitated_rounding_keeps_lazy_conjugates():
    a, b = (torch.randn(2, 8, 8, dtype=torch.complex64, requires_grad=True) for _ in range(2))
    report = compare(torch.bmm, torch.bmm, a, b)
    assert report
    assert report.smallest_fault < 1e-4


@pytest.mark.parametrize(("factor", "verdict"), [(1.0, "pass"), (1.01, "fail")])
def test_distances_of_many_points_to_themselves(factor, verdict):
    x = torch.randn(32, 8, requires_grad=True)
    assert check_function(lambda x: torch.cdist(*[Scale.apply(x, factor)] * 2), x).verdict == verdict


@pytest.mark.parametrize("seed", range(6))
def test_a_saturated_sigmoid_before_a_logarithm_is_not_accused(seed):
    torch.manual_seed(seed)
    x, labels = (20 * torch.randn(64)).requires_grad_(), torch.randint(2, (64,)).float()
    assert check_function(lambda x: F.binary_cross_entropy(x.sigmoid(), labels), x).verdict != "fail"


def test_a_conjugate_that_an_operator_resolves_itself_is_no_cut():
    x = torch.randn(5, 7, requires_grad=True)
    assert check_function(torch.fft.hfft, x)
    assert check_function(lambda x: torch.fft.hfft(Scale.apply(x, 1.01)), x).verdict == "fail"


def test_a_built_in_far_out_in_its_tail_is_not_accused():
    assert check_function(torch.erfc, torch.tensor(-6.0, requires_grad=True)).verdict != "fail"
