"""Correct models that must pass every check."""

import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.zoo.case import Healthy


def vectors(g):
    x = torch.randn(32, 16, generator=g)
    return x, x[:, :4].argmax(1)


def images(g):
    x = torch.randn(16, 3, 16, 16, generator=g)
    return x, x.mean((2, 3)).argmax(1)


def tokens(g):
    x = torch.randint(1, 50, (16, 12), generator=g)
    x[::2, 8:] = 0
    return x, x[:, 0] % 4


def mlp(*middle, out=4):
    return nn.Sequential(nn.Linear(16, 64), nn.ReLU(), *middle, nn.Linear(64, out))


class Classifier(nn.Module):
    def __init__(self, net, scale=1.0, offset=0.0):
        super().__init__()
        self.net, self.scale, self.offset = net, scale, offset

    def forward(self, x, y):
        return F.cross_entropy(self.net(x), y) * self.scale + self.offset


class Residual(nn.Module):
    def __init__(self, zero_init):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(8, 8, 3, padding=1),
            nn.BatchNorm2d(8),
            nn.ReLU(inplace=True),
            nn.Conv2d(8, 8, 3, padding=1, bias=False),
            nn.BatchNorm2d(8),
        )
        if zero_init:
            nn.init.zeros_(self.body[-1].weight)

    def forward(self, x):
        return F.relu(x + self.body(x))


def resnet(zero_init):
    return Classifier(
        nn.Sequential(
            nn.Conv2d(3, 8, 3, padding=1),
            nn.BatchNorm2d(8),
            nn.ReLU(),
            nn.MaxPool2d(2),
            Residual(zero_init),
            Residual(zero_init),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(8, 3),
        )
    )


class MeanOverTime(nn.Module):
    def forward(self, x):
        return x.mean(1)


def text(embedding, *middle):
    return Classifier(nn.Sequential(embedding, *middle, MeanOverTime(), nn.Linear(32, 4)))


def transformer():
    layer = nn.TransformerEncoderLayer(32, 4, 64, dropout=0.1, batch_first=True)
    return text(nn.Embedding(50, 32), nn.TransformerEncoder(layer, 2))


class Vae(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode, self.decode = mlp(out=32), mlp(out=16)

    def forward(self, x, _):
        mean, log_var = self.encode(x).chunk(2, 1)
        z = mean + torch.randn_like(mean) * (0.5 * log_var).exp()
        return F.mse_loss(self.decode(z), x) + 0.1 * (mean**2 + log_var.exp() - log_var).mean()


class TopKExperts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(64, 6)
        self.experts = nn.ModuleList(nn.Linear(64, 64) for _ in range(6))

    def forward(self, x):
        weight, choice = self.router(x).softmax(1).topk(2)
        out = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            row, slot = torch.where(choice == index)
            if len(row):
                out.index_add_(0, row, (expert(x[row]) * weight[row, slot, None]).to(x.dtype))
        return out


class Pinn(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1))

    def forward(self, x, _):
        x = x.clone().requires_grad_()
        u = self.net(x)
        (du,) = torch.autograd.grad(u.sum(), x, create_graph=True)
        return F.mse_loss(du, x.cos()) + u.pow(2).mean()


class Siamese(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode, self.predict = mlp(out=16), mlp(out=16)

    def forward(self, x, _):
        a, b = (self.encode(x + 0.1 * torch.randn_like(x)) for _ in range(2))
        return -F.cosine_similarity(self.predict(a), b.detach()).mean()


class VqVae(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode, self.decode, self.codes = mlp(out=16), mlp(out=16), nn.Embedding(12, 16)

    def forward(self, x, _):
        z = self.encode(x)
        q = self.codes(torch.cdist(z, self.codes.weight).argmin(1))
        commitment = F.mse_loss(q, z.detach()) + 0.25 * F.mse_loss(z, q.detach())
        return F.mse_loss(self.decode(z + (q - z).detach()), x) + commitment


class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.body, self.reentrant = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Dropout(0.2)), reentrant

    def forward(self, x):
        return checkpoint(self.body, x, use_reentrant=self.reentrant)


class LowRankAdapter(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(64, 64).requires_grad_(False)
        self.down, self.up = nn.Linear(64, 4, bias=False), nn.Linear(4, 64, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


class Float32Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(64))

    def forward(self, x):
        wide = x.float()
        wide = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)
        return self.gain * (wide @ torch.eye(64, dtype=torch.float32, device=x.device)).to(x.dtype)


class OpaqueSoftplus(torch.autograd.Function):
    """Stands for a compiled kernel: float32 only, and invisible to PyTorch's dispatcher."""

    @staticmethod
    def forward(ctx, x):
        if x.dtype != torch.float32:
            raise TypeError("float32 only")
        ctx.save_for_backward(x)
        return torch.from_numpy(np.logaddexp(np.float32(0), x.detach().cpu().numpy())).to(x.device)

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].sigmoid()


class OpaqueKernel(nn.Module):
    def forward(self, x):
        return OpaqueSoftplus.apply(x)


class HostRandomness(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.generator = mlp(), torch.Generator().manual_seed(5)

    def forward(self, x, y):
        mix, shift = np.random.beta(2, 2), random.randrange(1, len(x))
        x = mix * x + (1 - mix) * x.roll(shift, 0) + 0.1 * torch.randn(x.shape, generator=self.generator).to(x.device)
        logits = self.net(x)
        return mix * F.cross_entropy(logits, y) + (1 - mix) * F.cross_entropy(logits, y.roll(shift))


class StatefulRnn(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.rnn, self.head = nn.Embedding(50, 16), nn.LSTM(16, 24, batch_first=True), nn.Linear(24, 4)
        self.state, self.calls = None, 0

    def forward(self, x, y):
        out, state = self.rnn(self.embed(x), self.state)
        self.state, self.calls = tuple(part.detach() for part in state), self.calls + 1
        return F.cross_entropy(self.head(out[:, 0]), y) * min(1.0, self.calls / 20)


class SpectralFilter(nn.Module):
    def __init__(self):
        super().__init__()
        self.filter = nn.Parameter(torch.randn(33, dtype=torch.complex64))

    def forward(self, x):
        return torch.fft.irfft(torch.fft.rfft(x.float()) * self.filter)


def with_unused_head():
    model = Classifier(mlp())
    model.spare = nn.Linear(64, 2)
    return model


HEALTHY = [
    Healthy("relu_mlp", lambda: Classifier(mlp(nn.Linear(64, 64), nn.ReLU())), vectors, "kinks"),
    Healthy(
        "batchnorm_resnet", lambda: resnet(False), images, "running statistics; biases whose true gradient is zero"
    ),
    Healthy("zero_init_residual", lambda: resnet(True), images, "many units sit exactly on a kink"),
    Healthy("dropout_transformer", transformer, tokens, "dropout, also inside attention"),
    Healthy(
        "padding_row",
        lambda: text(nn.Embedding(50, 32, padding_idx=0)),
        tokens,
        "PyTorch zeroes one row's gradient by design",
    ),
    Healthy(
        "spectral_norm",
        lambda: Classifier(mlp(nn.utils.parametrizations.spectral_norm(nn.Linear(64, 64)))),
        vectors,
        "power iteration on buffers under no_grad",
    ),
    Healthy("vae", Vae, vectors, "randn draws other numbers in float64"),
    Healthy(
        "top_k_experts", lambda: Classifier(mlp(TopKExperts())), vectors, "discrete routing, data-dependent shapes"
    ),
    Healthy("derivative_in_loss", Pinn, vectors, "the loss cannot be computed under no_grad"),
    Healthy("siamese_stop_gradient", Siamese, vectors, "a deliberate detach", cut=True),
    Healthy("vq_straight_through", VqVae, vectors, "argmin and three deliberate detaches", cut=True),
    Healthy(
        "reentrant_checkpoint", lambda: Classifier(mlp(Checkpointed(True))), vectors, "refuses torch.autograd.grad"
    ),
    Healthy(
        "low_rank_adapter",
        lambda: Classifier(mlp(LowRankAdapter())),
        vectors,
        "frozen weights; a gradient of exactly zero at step 0",
    ),
    Healthy("float32_inside", lambda: Classifier(mlp(Float32Norm())), vectors, "casts and constants pinned to float32"),
    Healthy("opaque_kernel", lambda: Classifier(mlp(nn.Linear(64, 64), OpaqueKernel())), vectors, "refuses float64"),
    Healthy("tiny_loss", lambda: Classifier(mlp(), scale=1e-8), vectors, "absolute tolerances mean nothing"),
    Healthy("offset_loss", lambda: Classifier(mlp(), offset=1e4), vectors, "rounding swamps a float32 difference"),
    Healthy("host_randomness", HostRandomness, vectors, "NumPy's, Python's and a private generator"),
    Healthy("stateful_rnn", StatefulRnn, tokens, "hidden state and a counter in plain attributes"),
    Healthy("complex_filter", lambda: Classifier(mlp(SpectralFilter())), vectors, "a complex parameter"),
    Healthy("unused_head", with_unused_head, vectors, "no gradient, and none due"),
]
