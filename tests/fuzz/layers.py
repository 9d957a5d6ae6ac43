"""Correct layers. Each is built from ``(rng, width)`` and keeps the shape (batch, time, width)."""

import math

import torch
import torch.nn.functional as F
from torch import nn

from tests.fuzz.curves import draw_curve


def log_uniform(rng, low, high):
    return math.exp(rng.uniform(math.log(low), math.log(high)))


class Tap(nn.Identity):
    """A place where a fault may be planted."""


class Named(nn.Module):
    """A function of ``FUNCTIONS``, which prints as its name."""

    def __init__(self, name):
        super().__init__()
        self.name = name

    def forward(self, x):
        return FUNCTIONS[self.name](x)

    def extra_repr(self):
        return self.name


def divided_by_peak(x):
    with torch.no_grad():
        peak = 1 + x.abs().amax(-1, keepdim=True)
    return x / peak


POINTWISE = {
    "clamp": lambda x: x.clamp(-0.5, 1.0),
    "abs": torch.abs,
    "sin": torch.sin,
    "squared relu": lambda x: x.relu().square(),
    "normalize": lambda x: F.normalize(x, dim=-1),
    "log softmax": lambda x: x.log_softmax(-1),
    "softmax over time": lambda x: x.softmax(1),
}
CUTS = {
    "detached gate": lambda x: x * x.detach().sigmoid(),
    "detached mean": lambda x: x - x.mean(1, keepdim=True).detach(),
    "mostly detached": lambda x: 0.1 * x + 0.9 * x.detach(),
    "peak under no_grad": divided_by_peak,
}
FUNCTIONS = POINTWISE | CUTS
ACTIVATIONS = [nn.ReLU, nn.ReLU, nn.LeakyReLU, nn.PReLU, nn.GELU, nn.ELU, nn.Mish, nn.Hardswish, nn.Hardtanh]


class ChannelsFirst(nn.Sequential):
    def forward(self, x):
        return super().forward(x.transpose(1, 2)).transpose(1, 2)


class Attention(nn.Module):
    def __init__(self, rng, width):
        super().__init__()
        self.heads, self.causal, self.dropout = rng.choice([1, 2, 4]), rng.random() < 0.5, rng.choice([0, 0, 0.1])
        self.query, self.key, self.value = (nn.Sequential(nn.Linear(width, width), Tap()) for _ in range(3))
        self.out = nn.Linear(width, width)

    def forward(self, x):
        parts = [part(x).unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in (self.query, self.key, self.value)]
        mixed = F.scaled_dot_product_attention(*parts, dropout_p=self.dropout, is_causal=self.causal)
        return self.out(mixed.transpose(1, 2).flatten(2))

    def extra_repr(self):
        return f"heads={self.heads}, causal={self.causal}, dropout={self.dropout}"


class StockAttention(nn.Module):
    def __init__(self, rng, width):
        super().__init__()
        self.attention = nn.MultiheadAttention(width, rng.choice([1, 2, 4]), rng.choice([0, 0, 0.1]), batch_first=True)
        self.need_weights = rng.random() < 0.5

    def forward(self, x):
        return self.attention(x, x, x, need_weights=self.need_weights)[0]


class Recurrent(nn.Module):
    def __init__(self, rng, width):
        super().__init__()
        kind, directions = rng.choice([nn.GRU, nn.LSTM, nn.RNN]), rng.choice([1, 1, 2])
        self.cell = kind(width, width // directions, batch_first=True, bidirectional=directions == 2)

    def forward(self, x):
        return self.cell(x)[0]


class Experts(nn.Module):
    def __init__(self, rng, width):
        super().__init__()
        self.k, self.renormalise = rng.choice([(1, False), (2, False), (2, True)])
        self.router = nn.Sequential(nn.Linear(width, 3), Tap())
        self.experts = nn.ModuleList(nn.Linear(width, width) for _ in range(3))

    def forward(self, x):
        scores = self.router(x).softmax(-1)
        top, chosen = scores.topk(self.k)
        gates = torch.zeros_like(scores).scatter(-1, chosen, top)
        if self.renormalise:
            gates = gates / gates.sum(-1, keepdim=True)
        return sum(gates[..., i, None] * expert(x) for i, expert in enumerate(self.experts))

    def extra_repr(self):
        return f"k={self.k}, renormalise={self.renormalise}"


class Gated(nn.Module):
    def __init__(self, rng, width):
        super().__init__()
        self.gate = nn.Sequential(nn.Linear(width, width), Tap(), draw_curve(rng))
        self.value = nn.Linear(width, width)

    def forward(self, x):
        return self.gate(x) * self.value(x)


class Noise(nn.Module):
    def __init__(self, rng, width):
        super().__init__()
        self.level = rng.choice([0.01, 0.1, 0.5])
        self.drawn_as = None  # the same seed gives other numbers in another dtype, so the oracle pins this

    def forward(self, x):
        return x + self.level * torch.randn_like(x, dtype=self.drawn_as).to(x.dtype)


class SelfTaught(nn.Module):
    """A cut: the same layer is used with and without a gradient."""

    def __init__(self, rng, width):
        super().__init__()
        self.layer = nn.Sequential(nn.Linear(width, width), nn.Tanh())

    def forward(self, x):
        student = self.layer(x)
        with torch.no_grad():
            teacher = self.layer(x.flip(1))
        return student - 0.5 * teacher


class Residual(nn.Module):
    def __init__(self, branch, scale=None):
        super().__init__()
        self.branch = branch
        self.scale = None if scale is None else nn.Parameter(scale)

    def forward(self, x):
        return x + (self.branch(x) if self.scale is None else self.scale * self.branch(x))

    def extra_repr(self):
        return "" if self.scale is None else f"scale={self.scale.flatten()[0].item():.2g}"


def activation(rng, width):
    if rng.random() < 0.45:
        return draw_curve(rng)
    return rng.choice(ACTIVATIONS)() if rng.random() < 0.6 else Named(rng.choice(list(POINTWISE)))


def bare_activation(rng, width):
    return nn.Sequential(activation(rng, width))  # if the layer is shared, a fault in it is shared too


def dense(rng, width):
    return nn.Sequential(nn.Linear(width, width, bias=rng.random() < 0.8), activation(rng, width))


def mlp(rng, width):
    hidden = rng.randint(8, 32)
    return nn.Sequential(nn.Linear(width, hidden), activation(rng, hidden), Tap(), nn.Linear(hidden, width))


def convolution(rng, width):
    conv = nn.Conv1d(width, width, rng.choice([1, 3, 5]), padding="same", groups=rng.choice([1, 1, 2, width]))
    return nn.Sequential(ChannelsFirst(conv, Tap()), activation(rng, width))


def norm(rng, width):
    """Batch norm, and group norm of single channels, make the true gradient of a bias before them zero."""
    groups = nn.GroupNorm(rng.choice([1, 2, width]), width)
    layer = rng.choice(
        [nn.LayerNorm(width), nn.RMSNorm(width, 1e-6), ChannelsFirst(nn.BatchNorm1d(width)), ChannelsFirst(groups)]
    )
    return nn.Sequential(nn.Linear(width, width), Tap(), layer) if rng.random() < 0.6 else layer


def pooling(rng, width):
    return ChannelsFirst(rng.choice([nn.MaxPool1d, nn.AvgPool1d])(3, stride=1, padding=1))


def dropout(rng, width):
    rate = rng.choice([0.1, 0.3, 0.5])
    return rng.choice([nn.Dropout(rate), nn.Dropout(rate), ChannelsFirst(nn.Dropout1d(rate))])


def cut(rng, width):
    return SelfTaught(rng, width) if rng.random() < 0.25 else Named(rng.choice(list(CUTS)))


def zero_initialised(rng, width):
    if rng.random() < 0.5:
        return Residual(mlp(rng, width), torch.zeros(1))
    branch = mlp(rng, width)
    nn.init.zeros_(branch[-1].weight)
    return Residual(branch)


def layer_scaled(rng, width):
    branch = rng.choice([mlp, convolution, Attention, Gated])(rng, width)
    return Residual(branch, torch.full((width,), log_uniform(rng, 1e-6, 1)))


LAYERS = {
    dense: 5,
    mlp: 3,
    convolution: 3,
    norm: 5,
    bare_activation: 2,
    Attention: 1.5,
    StockAttention: 1,
    Recurrent: 1.5,
    pooling: 1.5,
    Experts: 1,
    Gated: 1.5,
    dropout: 2.5,
    Noise: 1,
    cut: 1.5,
    zero_initialised: 1,
    layer_scaled: 2,
}


def draw_layer(rng, width):
    layer = rng.choices(list(LAYERS), list(LAYERS.values()))[0](rng, width)
    return Residual(layer) if rng.random() < 0.3 and not isinstance(layer, Residual) else layer
