"""A LoRA fine-tune of distilgpt2 in Hugging Face's Trainer, once healthy and once with a wrong backward.

It needs ``pip install transformers accelerate peft``, and downloads the model.
"""

from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from gradguard import BrokenGradientError, TransformersGuard

MODEL = "distilbert/distilgpt2"
LINES = ["A wrong backward pass raises no error at all.", "The loss still falls, and nobody is the wiser."]


class QuickGelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return x * torch.sigmoid(1.702 * x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        gate = torch.sigmoid(1.702 * x)
        return grad * (gate + x * gate * (1 - gate))  # the second term has lost its 1.702


class FusedActivation(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return QuickGelu.apply(x)


def train(name: str, *, broken: bool) -> None:
    model, tokenizer = AutoModelForCausalLM.from_pretrained(MODEL), AutoTokenizer.from_pretrained(MODEL)
    if broken:
        model.transformer.h[4].mlp.act = FusedActivation()
    model = get_peft_model(model, LoraConfig(r=4, fan_in_fan_out=True, task_type="CAUSAL_LM"))
    rows = [{"input_ids": ids, "labels": ids} for ids in tokenizer(LINES * 2).input_ids]
    folder, guard = f"lightning_logs/lora/{name}", TransformersGuard()
    arguments = TrainingArguments(
        folder, per_device_train_batch_size=1, num_train_epochs=1, save_strategy="no", report_to=["tensorboard"]
    )
    Trainer(model, arguments, train_dataset=rows, callbacks=[guard]).train()
    print(f"{name}: {guard.reports[-1]}")


if __name__ == "__main__":
    train("healthy", broken=False)
    try:
        train("broken", broken=True)
    except BrokenGradientError as error:
        print(f"broken: {error}")
