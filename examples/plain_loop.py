"""A loop in plain PyTorch, once healthy and once with a wrong backward."""

from typing import Any

import torch
from torch import Tensor, nn

from gradguard import BrokenGradientError, LoopGuard


class Softsign(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, power: int) -> Tensor:
        ctx.save_for_backward(x)
        ctx.power = power
        return x / (1 + x.abs())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad / (1 + ctx.saved_tensors[0].abs()) ** ctx.power, None  # right for a power of 2


class Activation(nn.Module):
    def __init__(self, power: int) -> None:
        super().__init__()
        self.power = power

    def forward(self, x: Tensor) -> Tensor:
        return Softsign.apply(x, self.power)


def train(name: str, power: int) -> None:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), Activation(power), nn.Linear(32, 1))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)

    def step(x: Tensor) -> Tensor:
        return (model(x) - x.sum(1, keepdim=True).sin()).square().mean()

    with LoopGuard(model, optimizer, log_dir=f"lightning_logs/plain_loop/{name}") as guard:
        for batch in torch.randn(50, 64, 8):
            loss = guard.run(step, batch)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    print(f"{name}: {guard.reports[-1]}")


if __name__ == "__main__":
    train("healthy", power=2)
    try:
        train("broken", power=1)
    except BrokenGradientError as error:
        print(f"broken: {error}")
