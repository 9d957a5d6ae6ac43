"""The models that the benchmarks train. Each ``forward(*batch)`` returns the loss."""

import logging
import os
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
import transformers as hf
from torch import Tensor, nn

Batch = tuple[Tensor, ...]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def be_quiet() -> None:
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    os.environ["KINETO_LOG_LEVEL"] = "6"
    hf.logging.disable_progress_bar()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")


class Lit(pl.LightningModule):
    def __init__(self, model: nn.Module, lr: float = 1e-4) -> None:
        super().__init__()
        self.model, self.lr = model.train(), lr

    def training_step(self, batch: Batch, index: int) -> Tensor:
        return self.model(*batch)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], self.lr)


def fit(module: pl.LightningModule, batches: Iterable[Any], callbacks: list[Any], **options: Any) -> pl.Trainer:
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    trainer = pl.Trainer(
        **{"max_epochs": 1, "accelerator": DEVICE, "devices": 1, **quiet, **options}, callbacks=callbacks
    )
    trainer.fit(module, torch.utils.data.DataLoader(list(batches), batch_size=None))
    return trainer


class Scale(torch.autograd.Function):
    """The planted fault: the identity, with a backward that is ``factor`` times too large."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, factor: float) -> Tensor:
        ctx.factor = factor
        return x.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad * ctx.factor, None


def plant(module: nn.Module, factor: float) -> None:
    module.register_forward_hook(lambda _module, _inputs, output: Scale.apply(output, factor))


class Classifier(nn.Module):
    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        logits = self.net(x)
        return F.cross_entropy(getattr(logits, "logits", logits), y)


class LanguageModel(nn.Module):
    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, tokens: Tensor) -> Tensor:
        return self.net(input_ids=tokens, labels=tokens, use_cache=False).loss


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.up, self.act = nn.LayerNorm(width), nn.Linear(width, width), nn.GELU()
        self.down = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.down(self.act(self.up(self.norm(x))))


def residual_mlp(blocks: int, width: int) -> nn.Module:
    return Classifier(nn.Sequential(nn.Linear(64, width), *(Block(width) for _ in range(blocks)), nn.Linear(width, 10)))


def mlp() -> nn.Module:
    hidden = [layer for _ in range(3) for layer in (nn.Linear(1024, 1024), nn.ReLU())]
    return Classifier(nn.Sequential(nn.Linear(64, 1024), nn.ReLU(), *hidden, nn.Linear(1024, 10)))


class Encoder(nn.Module):
    def __init__(self, *, probe: bool = False) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(1000, 128), nn.Linear(128, 1000)
        self.body = nn.TransformerEncoder(nn.TransformerEncoderLayer(128, 4, 512, 0.1, batch_first=True), 4)
        self.probe = nn.Linear(128, 10) if probe else None

    def forward(self, tokens: Tensor) -> Tensor:
        features = self.body(self.embed(tokens))
        loss = F.cross_entropy(self.head(features).flatten(0, 1), tokens.roll(1, 1).flatten())
        if self.probe is not None:
            loss = loss + F.cross_entropy(self.probe(features.detach().mean(1)), tokens[:, 0] % 10)
        return loss


def resnet18() -> nn.Module:
    sizes = {"depths": [2, 2, 2, 2], "hidden_sizes": [64, 128, 256, 512], "layer_type": "basic", "num_labels": 10}
    return Classifier(hf.ResNetForImageClassification(hf.ResNetConfig(**sizes)))


def mobilenet() -> nn.Module:
    return Classifier(hf.MobileNetV2ForImageClassification(hf.MobileNetV2Config(num_labels=10, depth_multiplier=0.5)))


def convnext() -> nn.Module:
    config = hf.ConvNextConfig(num_labels=10, hidden_sizes=[32, 64, 128, 256], depths=[2, 2, 2, 2])
    return Classifier(hf.ConvNextForImageClassification(config))


class Recurrent(nn.Module):
    """A thousand tiny operators."""

    def __init__(self) -> None:
        super().__init__()
        self.cell, self.head = nn.GRUCell(64, 64), nn.Linear(64, 10)

    def forward(self, x: Tensor) -> Tensor:
        state = None
        for turn in range(60):
            state = self.cell(x.roll(turn, 1), state)
        return self.head(state)


_SMALL = {"vocab_size": 1000, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 4}
_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}


def llama() -> nn.Module:
    return LanguageModel(hf.LlamaForCausalLM(hf.LlamaConfig(**_SMALL, **_HEADS)))


def mixtral() -> nn.Module:
    config = hf.MixtralConfig(**_SMALL, **_HEADS, num_local_experts=4, output_router_logits=True)
    return LanguageModel(hf.MixtralForCausalLM(config))


def distilgpt2() -> nn.Module:
    return LanguageModel(hf.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"))


def gpt2_lora() -> nn.Module:
    import peft

    base = hf.AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
    return LanguageModel(
        peft.get_peft_model(
            base, peft.LoraConfig(r=8, lora_dropout=0.05, fan_in_fan_out=True, target_modules=["c_attn"])
        )
    )


def vectors(size: int) -> Callable[[], Batch]:
    return lambda: (torch.randn(size, 64), torch.randint(10, (size,)))


def images(size: int) -> Callable[[], Batch]:
    return lambda: (torch.randn(size, 3, 64, 64), torch.randint(10, (size,)))


def tokens(size: int, length: int, vocabulary: int) -> Callable[[], Batch]:
    return lambda: (torch.randint(vocabulary, (size, length)),)


@dataclass(frozen=True)
class Model:
    build: Callable[[], nn.Module]
    batch: Callable[[], Batch]
    layer: str = ""
    """The end of the name of a module in which to plant a fault."""
    pretrained: bool = False


MODELS = {
    "MLP": Model(mlp, vectors(256)),
    "ResNet-18": Model(
        resnet18,
        images(16),
        "stages.2.layers.0.layer.1.convolution",
    ),
    "MobileNetV2": Model(mobilenet, images(16), "layer.6.conv_3x3.convolution"),
    "ConvNeXt": Model(convnext, images(16), "stages.2.downsampling_layer.1"),
    "GRU cell in a loop": Model(lambda: Classifier(Recurrent()), vectors(64)),
    "Transformer": Model(Encoder, tokens(16, 64, 1000)),
    "Transformer with a detached probe": Model(lambda: Encoder(probe=True), tokens(16, 64, 1000)),
    "distilgpt2": Model(distilgpt2, tokens(4, 128, 50257), "h.3.mlp.c_fc", pretrained=True),
    "GPT-2 with LoRA": Model(gpt2_lora, tokens(4, 128, 50257), pretrained=True),
    "Llama": Model(llama, tokens(8, 64, 1000), "layers.2.mlp.up_proj"),
    "Mixtral": Model(mixtral, tokens(8, 64, 1000), "layers.2.self_attn.v_proj"),
    "Residual MLP": Model(lambda: residual_mlp(8, 256), vectors(512)),
    "Residual MLP, deep and 32 wide": Model(lambda: residual_mlp(40, 32), vectors(32)),
    "Residual MLP, 10 times the parameters": Model(lambda: residual_mlp(8, 816), vectors(512)),
    "Residual MLP, 10 times the tensors": Model(lambda: residual_mlp(86, 256), vectors(512)),
}
