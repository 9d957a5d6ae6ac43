"""One small model and its data, trained by each host. Each function returns the guard, or None without options."""

from contextlib import nullcontext

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import nn

import gradguard
from tests.helpers import Fault, batches, fit


class Model(nn.Module):
    def __init__(self, factor=1.0, middle=None):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.norm, self.drop = nn.Linear(8, 32), nn.BatchNorm1d(32), nn.Dropout(0.1)
        self.middle, self.last, self.calls = middle or Fault(factor), nn.Linear(32, 4), 0

    def forward(self, x, labels):
        self.calls += 1
        return {"loss": F.cross_entropy(self.last(self.middle(self.drop(self.norm(self.first(x).tanh())))), labels)}


def step_of(model):
    return lambda x, labels: model(x, labels)["loss"]


def loop(model, optimizer, options, backward, update, accumulating=nullcontext, data=None):
    guard = None if options is None else gradguard.LoopGuard(model, optimizer, log_dir="logs", **options)
    step = step_of(model)
    with guard or nullcontext():
        for batch in data or batches(4):
            with accumulating():
                backward(guard.run(step, *batch) if guard else step(*batch))
                update()
                optimizer.zero_grad()
            if guard and guard.should_stop:
                break
    return guard


def plain(model, options, data=None):
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)

    def update():
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        scheduler.step()

    return loop(model, optimizer, options, torch.Tensor.backward, update, data=data)


def scaled(model, options):
    optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler("cpu", 256.0)

    def update():
        scaler.step(optimizer)
        scaler.update()

    def backward(loss):
        with torch.autocast("cpu", enabled=False):
            scaler.scale(loss).backward()

    return loop(model, optimizer, options, backward, update, lambda: torch.autocast("cpu", torch.float16))


def fabric(model, options):
    from lightning_fabric import Fabric

    host = Fabric(accelerator="cpu", precision="bf16-mixed")
    model, optimizer = host.setup(model, torch.optim.AdamW(model.parameters()))
    return loop(model, optimizer, options, host.backward, optimizer.step)


def accelerate(model, options):
    from accelerate import Accelerator

    host = Accelerator(cpu=True, gradient_accumulation_steps=2, mixed_precision="bf16")
    model, optimizer = host.prepare(model, torch.optim.AdamW(model.parameters()))
    return loop(model, optimizer, options, host.backward, optimizer.step, lambda: host.accumulate(model))


def trainer_for(model, *guards, kind=None, rows=None, **arguments):
    from transformers import Trainer, TrainingArguments

    rows = rows or [{"x": x, "labels": y} for batch in batches(4) for x, y in zip(*batch, strict=True)]
    defaults = {"num_train_epochs": 1, "per_device_train_batch_size": 16, "save_strategy": "no", "report_to": []}
    arguments = TrainingArguments("logs", use_cpu=True, disable_tqdm=True, **defaults | arguments)
    return (kind or Trainer)(model, arguments, train_dataset=rows, callbacks=list(filter(None, guards)))


def transformers(model, options, **arguments):
    guard = None if options is None else gradguard.TransformersGuard(**options)
    trainer_for(model, guard, **{"report_to": ["tensorboard"], **arguments}).train()
    return guard


def lightning(model, options):
    class Lit(pl.LightningModule):
        def __init__(self):
            super().__init__()
            for name, part in model.named_children():
                setattr(self, name, part)
            self.others = [model]

        def training_step(self, batch, batch_idx):
            return self.others[0](*batch)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    guard = None if options is None else gradguard.GradGuard(**options)
    fit(Lit(), *filter(None, [guard]), data=batches(4), logger=pl.loggers.TensorBoardLogger("logs"))
    return guard


HOSTS = [lightning, plain, scaled, fabric, accelerate, transformers]
