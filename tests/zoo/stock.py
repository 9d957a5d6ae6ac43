"""Wrong gradients from stock PyTorch 2.13 on the CPU: no custom backward is involved."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.zoo.case import Case
from tests.zoo.parts import class_batch, image_batch, mlp, sequence_batch


class Stack(nn.Sequential):
    """``Module.compile`` skips PyTorch's own ``forward`` methods, so this has its own."""

    def forward(self, x):
        for layer in self:
            x = layer(x)
        return x


# Fused attention gives a wrong gradient for query rows whose keys are all masked with a large
# negative number. In float64 both the loss and the fault change.
class MaskedAttention(nn.Module):
    def __init__(self, fused):
        super().__init__()
        self.fused = fused

    def forward(self, q, k, v):
        mask = q.new_zeros(q.shape[-2], q.shape[-2])
        mask[:4] = -1e9
        if self.fused:
            return F.scaled_dot_product_attention(q, k, v, mask)
        return (q @ k.mT / q.shape[-1] ** 0.5).masked_fill(mask < 0, -1e9).softmax(-1) @ v


class PaddedSequences(nn.Module):
    def __init__(self, broken):
        super().__init__()
        self.qkv, self.attention, self.head = nn.Linear(8, 48), MaskedAttention(broken), nn.Linear(16, 4)

    def forward(self, x, y):
        return F.mse_loss(self.head(self.attention(*self.qkv(x)[:, None].chunk(3, -1))[:, 0]), y)


# pytorch/pytorch#198119: the compiled backward of overhanging pooling windows.
class CeilPooling(nn.Module):
    def __init__(self, broken):
        super().__init__()
        torch.compiler.reset()
        self.net = Stack(
            nn.Conv2d(3, 8, 3, padding=1),
            nn.GELU(),
            nn.AvgPool2d(3, 2, ceil_mode=True),
            nn.Flatten(),
            nn.Linear(288, 4),
        )
        if broken:
            self.net.compile()

    def forward(self, x, y):
        return F.cross_entropy(self.net(x), y)


# pytorch/pytorch#190758: under a tight memory budget the compiled backward redraws dropout.
# Both twins are compiled, so neither draws the masks that eager code would.
class BudgetedDropout(nn.Module):
    def __init__(self, broken):
        super().__init__()
        torch.compiler.reset()
        self.net, self.budget = Stack(mlp(20, 64, 32), nn.Dropout(0.3), nn.Linear(32, 10)), 0.0 if broken else 1.0
        self.net.compile()

    def forward(self, x, y):
        with torch._functorch.config.patch(activation_memory_budget=self.budget):
            return F.cross_entropy(self.net(x), y)


STOCK = [
    Case("fully_masked_attention", PaddedSequences, sequence_batch, ("qkv.weight", "qkv.bias"), "attention", "eager"),
    Case("compiled_ceil_pooling", CeilPooling, image_batch, ("net.0.weight", "net.0.bias"), "net", "compiled"),
    Case(
        "compiled_dropout_budget", BudgetedDropout, class_batch, ("net.0.0.weight", "net.0.2.weight"), "net", "compiled"
    ),
]
