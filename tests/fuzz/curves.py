"""Smooth functions, as stock operations, as custom autograd Functions and as opaque NumPy kernels."""

from collections import namedtuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

# ``xp`` is torch or NumPy. ``mistake`` is a slip that the author of ``vjp`` could make.
Formula = namedtuple("Formula", "stock forward vjp mistake")


def sigmoid(xp, x):
    return xp.exp(-xp.logaddexp(xp.zeros_like(x), -x))


def total(x):
    return x.sum(-1)[..., None]


def softmax(xp, x):
    exp = xp.exp(x - xp.amax(x, -1)[..., None])
    return exp / total(exp)


def rms(x):
    return (total(x * x) / x.shape[-1] + 1e-5) ** 0.5


FORMULAS = {
    "tanh": Formula(
        torch.tanh,
        lambda xp, x: xp.tanh(x),
        lambda xp, x, y, g: g * (1 - y * y),
        lambda xp, x, y, g: g * (1 - y),
    ),
    "sigmoid": Formula(
        torch.sigmoid,
        sigmoid,
        lambda xp, x, y, g: g * y * (1 - y),
        lambda xp, x, y, g: g * y * (1 - y * y),
    ),
    "silu": Formula(
        F.silu,
        lambda xp, x: x * sigmoid(xp, x),
        lambda xp, x, y, g: g * (sigmoid(xp, x) + y * sigmoid(xp, -x)),
        lambda xp, x, y, g: g * sigmoid(xp, x),
    ),
    "softplus": Formula(
        F.softplus,
        lambda xp, x: xp.logaddexp(xp.zeros_like(x), x),
        lambda xp, x, y, g: g * sigmoid(xp, x),
        lambda xp, x, y, g: g * sigmoid(xp, y),
    ),
    "softmax": Formula(
        lambda x: x.softmax(-1),
        softmax,
        lambda xp, x, y, g: y * (g - total(g * y)),
        lambda xp, x, y, g: g * y * (1 - y),
    ),
    "rms": Formula(
        lambda x: F.rms_norm(x, x.shape[-1:], eps=1e-5),
        lambda xp, x: x / rms(x),
        lambda xp, x, y, g: (g - y * total(g * y) / x.shape[-1]) / rms(x),
        lambda xp, x, y, g: g / rms(x),
    ),
}
# The last two compute in one dtype: one converts what it is given, and the other refuses it.
OPAQUE = ("numpy", "numpy-converting", "numpy-strict")


def widened(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


class Custom(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, forward, vjp):
        ctx.save_for_backward(x)
        ctx.rules = forward, vjp
        return forward(torch, widened(x)).to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        (forward, vjp), x = ctx.rules, widened(ctx.saved_tensors[0])
        return vjp(torch, x, forward(torch, x), widened(grad)).to(grad.dtype), None, None


class Kernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, forward, vjp, dtype, strict):
        if strict and x.dtype != dtype:
            raise TypeError(f"this kernel takes {dtype}, not {x.dtype}")
        ctx.save_for_backward(x)
        ctx.rules = forward, vjp, dtype
        return torch.from_numpy(forward(np, x.detach().to("cpu", dtype).numpy())).to(x)

    @staticmethod
    def backward(ctx, grad):
        forward, vjp, dtype = ctx.rules
        x, g = (t.detach().to("cpu", dtype).numpy() for t in (*ctx.saved_tensors, grad))
        return torch.from_numpy(vjp(np, x, forward(np, x), g)).to(grad), None, None, None, None


class Curve(nn.Module):
    def __init__(self, name, style):
        super().__init__()
        self.name, self.style = name, style
        self.kernel_dtype = torch.float32

    def vjp(self, xp, x, y, grad):
        return FORMULAS[self.name].vjp(xp, x, y, grad)

    def forward(self, x):
        formula = FORMULAS[self.name]
        if self.style == "stock":
            return formula.stock(x)
        if self.style == "custom":
            return Custom.apply(x, formula.forward, self.vjp)
        if self.style == "numpy-strict":
            return Kernel.apply(x.to(self.kernel_dtype), formula.forward, self.vjp, self.kernel_dtype, True).to(x.dtype)
        dtype = torch.promote_types(x.dtype, torch.float32) if self.style == "numpy" else self.kernel_dtype
        return Kernel.apply(x, formula.forward, self.vjp, dtype, False)

    def extra_repr(self):
        return f"{self.name}, {self.style}"


def draw_curve(rng):
    return Curve(rng.choice(list(FORMULAS)), rng.choices(["stock", "custom", *OPAQUE], [18, 6, 1, 1, 1])[0])
