"""A wrong gradient that the loss curve does not show, and the message that leads to its line.

python examples/falling_loss.py
"""

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from gradguard import BrokenGradientError, GradGuard


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Dropout(0.2), nn.Linear(128, 64))

    def forward(self, x: Tensor) -> Tensor:
        # The recomputation draws a new dropout mask, so backward differentiates another network.
        return x + checkpoint(self.net, x, use_reentrant=False, preserve_rng_state=False)


class Model(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.block, self.head = Block(), nn.Linear(64, 10)
        self.losses: list[float] = []

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        loss = F.cross_entropy(self.head(self.block(batch[0])), batch[1])
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 3e-3)


def train(*callbacks: pl.Callback) -> Model:
    pl.seed_everything(0, verbose=False)
    images, labels = (torch.tensor(part) for part in load_digits(return_X_y=True))
    data = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(images.float() / 16, labels), 64, shuffle=True)
    model = Model()
    pl.Trainer(callbacks=list(callbacks), max_epochs=5, devices=1, logger=False, enable_checkpointing=False).fit(
        model, data
    )
    return model


if __name__ == "__main__":
    losses = train().losses
    print(f"Unguarded, the loss falls from {losses[0]:.2f} to {losses[-2]:.2f}, and nothing looks wrong.\n")
    try:
        train(GradGuard())
    except BrokenGradientError as error:
        print(f"Guarded: {error}")
