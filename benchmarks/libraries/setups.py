"""The list of set-ups, and a small classifier to put one library's layer into."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from torch import Tensor, nn

STEPS, ROWS, WIDTH = 6, 32, 256
TOKENS, IMAGES = (ROWS, 8, 32), (8, 4, 16, 16)
QUIET: dict[str, Any] = {
    "accelerator": "cpu",
    "devices": 1,
    "logger": False,
    "enable_checkpointing": False,
    "enable_model_summary": False,
    "enable_progress_bar": False,
}
Trained = tuple[nn.Module, list[Any]]
"""The model, and the callbacks that its trainer really ran."""


@dataclass(frozen=True)
class Setup:
    library: str
    name: str
    train: Callable[[list[Any]], Trained]
    is_exact: bool = True
    """False for solvers and estimators."""


SETUPS: list[Setup] = []


def fit(model: pl.LightningModule, loader: Any, callbacks: list[Any]) -> Trained:
    trainer = pl.Trainer(max_steps=STEPS, max_epochs=STEPS, callbacks=callbacks, **QUIET)
    trainer.fit(model, loader)
    return model, trainer.callbacks


class Using(nn.Module):
    """``use(x, *parts)``, with the features in the given shape."""

    def __init__(self, shape: tuple[int, ...], use: Callable[..., Tensor], *parts: nn.Module) -> None:
        super().__init__()
        self.shape, self.use, self.parts = shape, use, nn.ModuleList(parts)

    def forward(self, x: Tensor) -> Tensor:
        return self.use(x.view(self.shape), *self.parts)


class Classifier(pl.LightningModule):
    """A core that returns one number for the batch is a term of the loss."""

    def __init__(self, core: nn.Module, optimizer: Callable[..., Any]) -> None:
        super().__init__()
        self.stem, self.core, self._optimizer = nn.Linear(WIDTH, WIDTH), core, optimizer
        self.head = nn.Linear(WIDTH, 10)

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        out = self.core(features := self.stem(batch[0]))
        if out.dim() == 0:
            return out + F.cross_entropy(self.head(features), batch[1])
        pooled = F.adaptive_avg_pool1d(out.reshape(ROWS, -1).to(features.dtype), WIDTH)
        return F.cross_entropy(self.head(pooled), batch[1])

    def configure_optimizers(self) -> Any:
        return self._optimizer(self.parameters())


def layer(library: str, *, is_exact: bool = True, optimizer: Callable[..., Any] = torch.optim.AdamW) -> Any:
    """Registers a function that builds a core. Its name is the set-up's."""

    def register(build: Callable[[], nn.Module]) -> Callable[[], nn.Module]:
        def train(callbacks: list[Any]) -> Trained:
            data = [(x, x[:, :10].argmax(1)) for x in torch.randn(STEPS, ROWS, WIDTH)]
            return fit(Classifier(build(), optimizer), torch.utils.data.DataLoader(data, batch_size=None), callbacks)

        SETUPS.append(Setup(library, build.__name__.replace("_", " "), train, is_exact))
        return build

    return register
