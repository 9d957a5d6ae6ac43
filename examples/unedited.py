"""A script that knows nothing of gradguard.

gradguard check examples/unedited.py
gradguard run examples/unedited.py --broken
"""

import sys

import torch
from torch import nn


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x.sigmoid()

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        gate = x.sigmoid()
        return grad * (gate if "--broken" in sys.argv else gate * (1 + x * (1 - gate)))


torch.manual_seed(0)
encoder, head = nn.Linear(8, 32), nn.Linear(32, 1)
optimizer = torch.optim.AdamW([*encoder.parameters(), *head.parameters()], 0.01)
for step in range(200):
    x = torch.randn(64, 8)
    loss = (head(Swish.apply(encoder(x))) - x[:, :1].sin()).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 50 == 0:
        print(f"step {step}: loss {loss.item():.3f}")
