"""Signals, geometry, probability and differential equations."""

import torch
from torch import nn

from benchmarks.libraries.setups import ROWS, TOKENS, WIDTH, Using, layer


@layer("ptwt")
def wavelet_transform() -> nn.Module:
    import ptwt

    return Using((ROWS, WIDTH), lambda x: torch.cat(ptwt.wavedec(x, "db3", level=3), 1).tanh())


@layer("julius")
def resampling_and_bands() -> nn.Module:
    import julius

    return Using((4, 1, 2048), lambda x: julius.split_bands(julius.resample_frac(x, 2, 3), 8000, 4).square())


@layer("torchkbnufft")
def nonuniform_fourier_transform() -> nn.Module:
    from torchkbnufft import KbNufft

    path = 6 * torch.rand(2, 128) - 3
    return Using((ROWS, 1, 16, 16), lambda x, transform: transform(x + 0j, path).abs() / 16, KbNufft((16, 16)))


@layer("roma")
def nearest_rotation() -> nn.Module:
    import roma

    return Using((512, 4, 4), lambda x: roma.special_procrustes(x[:, :3, :3]))


@layer("pypose")
def rigid_motions() -> nn.Module:
    import pypose

    return Using((1024, 8), lambda x: pypose.se3(x[:, :6]).Exp().Act(x[:, 5:]))


@layer("geoopt")
def hyperbolic_embedding() -> nn.Module:
    import geoopt

    return Using(
        TOKENS,
        lambda x, ball: ball.logmap0(ball.mobius_add(ball.expmap0(x / 8), ball.expmap0(x.flip(1) / 8))),
        geoopt.PoincareBall(),
    )


@layer("geotorch")
def orthogonal_weights() -> nn.Module:
    import geotorch

    geotorch.orthogonal(linear := nn.Linear(32, 32))
    return Using(TOKENS, lambda x, net: net(x), linear)


@layer("entmax")
def sparse_softmax() -> nn.Module:
    import entmax

    return Using(TOKENS, lambda x: 8 * entmax.entmax15(x))


@layer("entmax")
def sparse_softmax_by_bisection() -> nn.Module:
    import entmax

    return Using(TOKENS, lambda x: 8 * entmax.entmax_bisect(x, 1.3))


@layer("sparsemax")
def projection_on_the_simplex() -> nn.Module:
    from sparsemax import Sparsemax

    return Using((256, 32), lambda x, net: 8 * net(x), Sparsemax())


@layer("diffsort")
def sorting_network() -> nn.Module:
    from diffsort import DiffSortNet

    return Using((512, 16), lambda x, net: net(x)[0], DiffSortNet("bitonic", 16))


@layer("zuko")
def spline_flow() -> nn.Module:
    import zuko

    return Using((1024, 8), lambda x, flow: -flow().log_prob(x).mean(), zuko.flows.NSF(8, transforms=2))


@layer("nflows")
def autoregressive_flow() -> nn.Module:
    from nflows.flows import MaskedAutoregressiveFlow

    return Using((1024, 8), lambda x, flow: -flow.log_prob(x).mean(), MaskedAutoregressiveFlow(8, 32, 2, 1))


@layer("torchsde")
def stochastic_differential_equation() -> nn.Module:
    import torchsde

    class Drifting(nn.Linear):
        noise_type, sde_type = "diagonal", "ito"

        def f(self, time: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
            return self(y).tanh()

        def g(self, time: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
            return y.sigmoid() / 4

    return Using((ROWS, WIDTH), lambda x, net: torchsde.sdeint(net, x, [0.0, 1.0], dt=0.2)[-1], Drifting(WIDTH, WIDTH))


@layer("torchcde")
def controlled_differential_equation() -> nn.Module:
    import torchcde

    class Field(nn.Linear):
        def forward(self, time: torch.Tensor, z: torch.Tensor) -> torch.Tensor:
            return super().forward(z).tanh().view(ROWS, 8, 32) / 8

    def use(x: torch.Tensor, field: nn.Module) -> torch.Tensor:
        path = torchcde.LinearInterpolation(x)
        return torchcde.cdeint(path, field, x[:, 0, :8], path.grid_points, adjoint=False, method="midpoint")

    return Using(TOKENS, use, Field(8, 256))


@layer("torchdiffeq", is_exact=False)
def adjoint_method() -> nn.Module:
    from torchdiffeq import odeint_adjoint

    class Field(nn.Linear):
        def forward(self, time: torch.Tensor, z: torch.Tensor) -> torch.Tensor:
            return super().forward(z).tanh()

    times = torch.tensor([0.0, 1.0])
    return Using(
        (ROWS, WIDTH), lambda x, net: odeint_adjoint(net, x, times, rtol=1e-3, atol=1e-3)[1], Field(WIDTH, WIDTH)
    )
