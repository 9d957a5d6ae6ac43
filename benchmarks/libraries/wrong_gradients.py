"""Reproduce the rows of ``docs/wrong-gradients.md``.

python -m benchmarks.libraries.wrong_gradients

Each gap is calculated without gradguard: backprop against plain central differences in float64. The exit status is 1
if gradguard's verdict disagrees with that.
"""

import sys
import warnings
from collections.abc import Callable
from importlib.metadata import version

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.measure import header, row
from gradguard import check_function

Example = tuple[Callable[[Tensor], Tensor], Tensor]
STEP, WRONG = 1e-6, 2e-3


def residual_flow(wrong: bool) -> Example:
    import normflows

    net = normflows.nets.LipschitzMLP([4, 8, 4], init_zeros=False, lipschitz_const=0.9)
    block = normflows.flows.Residual(net, reduce_memory=wrong).double()
    block.iresblock.neumann_grad = False  # the series is only an estimate
    weights = torch.tensor([8.0, 1, 1, 1, 1, 1, 1, 1])

    def weighted_log_determinant(x: Tensor) -> Tensor:
        torch.manual_seed(1)
        np.random.seed(1)
        return (block.inverse(x.clone())[1] * weights).mean()

    return weighted_log_determinant, torch.randn(8, 4)


def log_normal_cdf(wrong: bool) -> Example:
    from gpytorch.functions import log_normal_cdf

    return log_normal_cdf, torch.linspace(-1.2, -1.01, 16) if wrong else torch.linspace(-0.9, 2, 16)


def similarity_transform(wrong: bool) -> Example:
    import pypose

    algebra, point = (pypose.sim3 if wrong else pypose.se3), torch.randn(8, 3)
    return lambda x: algebra(x).Exp().Act(point), torch.randn(8, 7 if wrong else 6)


def fully_masked_attention(wrong: bool) -> Example:
    mask = torch.zeros(8, 8)
    mask[:4] = torch.finfo(torch.float64).min if wrong else 0
    keys = torch.randn(1, 1, 8, 4)
    return lambda v: F.scaled_dot_product_attention(keys, keys, v, mask), torch.randn(1, 1, 8, 4)


def compiled_ceil_pooling(wrong: bool) -> Example:
    def pool(x: Tensor) -> Tensor:
        return F.avg_pool2d(x, 3, 2, ceil_mode=True)

    return torch.compile(pool) if wrong else pool, torch.randn(1, 1, 12, 12)


def unpooling(wrong: bool) -> Example:
    places = torch.tensor([[[1, 1, 2] if wrong else [0, 1, 2]]])
    return lambda x: F.max_unpool1d(x, places, 2, 1), torch.randn(1, 1, 3)


def tied_segment(wrong: bool) -> Example:
    def negated_maximum(x: Tensor) -> Tensor:
        return -torch.segment_reduce(x, "max", lengths=torch.full((16,), 2))

    return negated_maximum, torch.ones(32) if wrong else torch.randn(32)


EXAMPLES = {
    residual_flow: "normflows",
    log_normal_cdf: "gpytorch",
    similarity_transform: "pypose",
    fully_masked_attention: "torch",
    compiled_ceil_pooling: "torch",
    unpooling: "torch",
    tied_segment: "torch",
}


def gap(function: Callable[[Tensor], Tensor], x: Tensor) -> float:
    """The length of the error, as a share of the derivative's."""
    weights = torch.rand_like(function(x)) + 0.5
    (backprop,) = torch.autograd.grad((function(x) * weights).sum(), x)
    steps = STEP * torch.eye(x.numel()).view(-1, *x.shape)
    slopes = torch.stack([((function(x + step) - function(x - step)) * weights).sum() / (2 * STEP) for step in steps])
    return float((backprop.flatten() - slopes).norm() / slopes.norm())


def main() -> int:
    warnings.simplefilter("ignore")
    torch.set_default_dtype(torch.float64)
    header("Library", "Example", "Gap", "gradguard", "Gap of the correct neighbour", "gradguard")
    agrees = True
    for build, library in EXAMPLES.items():
        cells = []
        for wrong in (True, False):
            torch.manual_seed(0)
            function, x = build(wrong)
            size, verdict = gap(function, x.requires_grad_()), check_function(function, x).verdict
            cells += [f"{100 * size:.2g}%" if size < 1 else f"{size:.0%}", verdict]
            agrees &= verdict == ("fail" if size > WRONG else "pass")
        row(f"{library} {version(library)}", build.__name__.replace("_", " "), *cells)
    return 0 if agrees else 1


if __name__ == "__main__":
    sys.exit(main())
