"""Kernels that PyTorch cannot see into and that take only 16 bits, with the faults that such kernels have."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.helpers import Net


def hidden(tensor):
    """A float32 copy that has been outside PyTorch."""
    return torch.from_numpy(tensor.detach().float().cpu().numpy().copy()).to(tensor.device)


class Opaque(torch.autograd.Function):
    """It computes ``formula`` in float32 and rounds the result. ``fault`` changes what its backward returns."""

    @staticmethod
    def forward(ctx, formula, fault, dtypes, *operands):
        if operands[0].dtype not in dtypes:
            raise TypeError(f"this kernel takes {dtypes}")
        ctx.formula, ctx.fault = formula, fault
        ctx.save_for_backward(*operands)
        with torch.autocast(operands[0].device.type, enabled=False):
            return formula(*map(hidden, operands)).to(operands[0].dtype)

    @staticmethod
    def backward(ctx, grad):
        operands = ctx.saved_tensors
        with torch.enable_grad():
            leaves = [hidden(operand).requires_grad_() for operand in operands]
            out = ctx.formula(*leaves)

        def rule(upstream):
            return torch.autograd.grad(out, leaves, upstream, retain_graph=True)

        found = ctx.fault(rule, hidden(grad)) if grad.element_size() == 2 else rule(hidden(grad))
        return None, None, None, *(g.to(x.dtype) for g, x in zip(found, operands, strict=True))


def right(rule, grad):
    return rule(grad)


def too_large(share):
    return lambda rule, grad: [(1 + share) * gradient for gradient in rule(grad)]


_LOST_ROWS = {}
"""Chosen once for each fault. A global, so that no check puts it back."""


def lost_tail(share):
    """The last rows never reach the last operand's gradient: as few as change it by ``share``."""

    def without(rule, grad, rows):
        return rule(torch.cat([grad[:-rows], torch.zeros_like(grad[-rows:])]))[-1]

    def fault(rule, grad):
        whole = rule(grad)
        if fault not in _LOST_ROWS:
            changes = ((rows, (without(rule, grad, rows) - whole[-1]).norm()) for rows in range(1, len(grad) + 1))
            _LOST_ROWS[fault] = next(rows for rows, change in changes if change >= share * whole[-1].norm())
        return [*whole[:-1], without(rule, grad, _LOST_ROWS[fault])]

    return fault


def attention(x):
    query, key, value = x.view(-1, 16, 32)[..., :30].chunk(3, -1)
    return F.pad(F.scaled_dot_product_attention(3 * query, 3 * key, value, is_causal=True), (0, 22)).view(x.shape)


FORMULAS = {
    "swish": (F.silu, None),
    "squared relu": (lambda x: x.relu().square(), None),
    "softmax": (lambda x: 8 * (4 * x).softmax(-1), None),
    "attention": (attention, None),
    "rms norm": (lambda x, weight: F.rms_norm(x, (32,), weight), lambda: 1 + torch.randn(32) / 8),
    "product": (F.linear, lambda: torch.randn(32, 32) / 32**0.5),
}
KINKED = {
    "clamp": (lambda x: x.clamp(-0.5, 0.5), None),
    "largest of four": (lambda x: x.view(-1, 8, 4).amax(-1).repeat(1, 4), None),
    "shifted relu": (lambda x, bias: (x + bias).relu(), lambda: torch.zeros(32)),
}
SIXTEEN_BITS = (torch.bfloat16, torch.float16)


class Kernel(nn.Module):
    def __init__(self, name, fault=right, dtypes=SIXTEEN_BITS):
        super().__init__()
        self.formula, make_weight = (FORMULAS | KINKED)[name]
        self.fault, self.dtypes = fault, dtypes
        self.weight = make_weight and nn.Parameter(make_weight())

    def forward(self, x):
        return Opaque.apply(self.formula, self.fault, self.dtypes, x, *[self.weight] * (self.weight is not None))


def around(name, fault=right, **options):
    """The kernel is ``middle``."""
    return Net(Kernel(name, fault, **options))
