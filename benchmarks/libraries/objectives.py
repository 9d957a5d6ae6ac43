"""Losses, and optimizers that move the weights in their own ways."""

import torch
from torch import nn

from benchmarks.libraries.setups import IMAGES, ROWS, TOKENS, WIDTH, Using, layer


@layer("pytorch-metric-learning")
def mined_triplets() -> nn.Module:
    from pytorch_metric_learning import losses, miners

    loss, miner, labels = losses.TripletMarginLoss(), miners.MultiSimilarityMiner(), torch.arange(ROWS) % 4
    return Using((ROWS, WIDTH), lambda x: loss(x, labels, miner(x, labels)))


@layer("pytorch-metric-learning")
def angular_margin() -> nn.Module:
    from pytorch_metric_learning.losses import ArcFaceLoss

    return Using((ROWS, WIDTH), lambda x, loss: loss(x, torch.arange(ROWS) % 4) / 16, ArcFaceLoss(4, WIDTH))


@layer("pytorch-crf")
def sequence_labels() -> nn.Module:
    from torchcrf import CRF

    return Using(
        TOKENS, lambda x, crf: -crf(x, torch.randint(32, TOKENS[:2]), reduction="token_mean"), CRF(32, batch_first=True)
    )


@layer("pytorch-msssim")
def structural_similarity() -> nn.Module:
    from pytorch_msssim import ssim

    return Using(IMAGES, lambda x: 1 - ssim(x.sigmoid(), torch.rand(IMAGES), data_range=1, win_size=5))


@layer("auraloss")
def spectral_distance() -> nn.Module:
    from auraloss.freq import MultiResolutionSTFTLoss

    loss = MultiResolutionSTFTLoss([64, 256], [16, 64], [64, 256])
    return Using((4, 1, 2048), lambda x: loss(x, torch.randn(4, 1, 2048)))


@layer("torchmetrics")
def signal_to_distortion() -> nn.Module:
    from torchmetrics.audio import ScaleInvariantSignalDistortionRatio

    return Using(
        (ROWS, WIDTH),
        lambda x, metric: -metric(x, x.roll(1, 1) + torch.randn_like(x)) / 16,
        ScaleInvariantSignalDistortionRatio(),
    )


@layer("geomloss", is_exact=False)
def sinkhorn_divergence() -> nn.Module:
    from geomloss import SamplesLoss

    return Using((256, 32), lambda x: SamplesLoss(blur=0.5, backend="tensorized")(x, torch.randn(256, 32)) / 8)


@layer("pot")
def exact_transport() -> nn.Module:
    import ot

    return Using((64, 128), lambda x: ot.emd2(*torch.full((2, 64), 1 / 64), ot.dist(x, torch.randn(64, 128))) / 64)


@layer("tslearn")
def soft_time_warping() -> nn.Module:
    from tslearn.metrics import SoftDTWLossPyTorch

    return Using(TOKENS, lambda x, loss: loss(x, torch.randn(TOKENS)).mean() / 64, SoftDTWLossPyTorch(gamma=1.0))


def _schedule_free(parameters: object) -> torch.optim.Optimizer:
    from schedulefree import AdamWScheduleFree

    optimizer = AdamWScheduleFree(parameters, warmup_steps=100)
    optimizer.train()
    return optimizer


@layer("schedulefree", optimizer=_schedule_free)
def averaged_weights() -> nn.Module:
    return nn.Sequential(nn.LayerNorm(WIDTH), nn.GELU())


def _compensated(parameters: object) -> torch.optim.Optimizer:
    from optimi import StableAdamW

    return StableAdamW(parameters, 1e-5, triton=False)


@layer("torch-optimi", optimizer=_compensated)
def compensated_sums() -> nn.Module:
    return Using((ROWS, WIDTH), lambda x, net: net(x.bfloat16()), nn.Linear(WIDTH, WIDTH).bfloat16())
