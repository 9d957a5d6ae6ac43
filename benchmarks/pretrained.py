"""What a check costs on pretrained models in bfloat16, healthy and with a fault."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import Any

import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

from benchmarks.bfloat16 import products_in_float32
from benchmarks.measure import counting_work, header, row, spread
from benchmarks.models import DEVICE, Batch, Classifier, LanguageModel, plant
from gradguard import LoopGuard, Report, is_checking
from tests.helpers import Scale

TEXT = (
    "A lighthouse keeper on the north coast kept bees behind the lamp room, out of the wind. Each spring he rowed the "
    "honey to the mainland and traded it for paraffin, rope and a year of newspapers, which he read in order, one a "
    "day. So he heard of the election twelve months late, and was the only man in the county to be surprised by it."
)
FAULT, EVERY, LATER = 1.05, 3, 5


@dataclass(frozen=True)
class Pretrained:
    build: Callable[[], tuple[nn.Module, Batch]]
    faulty: str


def language(name: str, auto: Any = hf.AutoModelForCausalLM, *, lora: bool = False) -> tuple[nn.Module, Batch]:
    import peft

    net = auto.from_pretrained(name, dtype=torch.bfloat16 if lora else torch.float32)
    net = peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["q_proj", "v_proj"]), net) if lora else net
    ids = hf.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt")["input_ids"]
    return LanguageModel(net), (ids[0, :64].view(2, 32),)


def resnet() -> tuple[nn.Module, Batch]:
    images = F.interpolate(torch.randn(8, 3, 8, 8), size=64, mode="bicubic")
    return Classifier(hf.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")), (
        images,
        torch.arange(8),
    )


MODELS = {
    "SmolLM2-135M with LoRA": Pretrained(
        partial(language, "HuggingFaceTB/SmolLM2-135M-Instruct", lora=True), "net.model.layers.20.mlp"
    ),
    "distilgpt2": Pretrained(partial(language, "distilbert/distilgpt2"), "net.transformer.h.3.mlp"),
    "DistilBERT": Pretrained(
        partial(language, "distilbert/distilbert-base-uncased", hf.AutoModelForMaskedLM),
        "net.distilbert.transformer.layer.3.ffn",
    ),
    "ResNet-50": Pretrained(resnet, "net.resnet.encoder.stages.2"),
}


def spoil_the_real_step(module: nn.Module, inputs: Any, output: torch.Tensor) -> torch.Tensor:
    """Like a fault that exists only in 16 bits, it is not in any wider backward."""
    return Scale.apply(output, 1.0 if is_checking() else 1.1)


def train(model: nn.Module, batch: Batch, batches: int) -> tuple[list[Report], list[float]]:
    """The reports, and the time of each batch: the processor's on a CPU."""
    optimizer, seconds = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-5), []
    clock = time.process_time if DEVICE == "cpu" else time.perf_counter
    with LoopGuard(model, optimizer, every_n_steps=EVERY, on_failure="warn", evidence=False) as guard:
        for _ in range(batches):
            began = clock()
            with torch.autocast(DEVICE, torch.bfloat16):
                loss = guard.run(model, *batch)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            loss.item()
            seconds.append(clock() - began)
    return list(guard.reports), seconds


def pretrained_cost() -> None:
    with products_in_float32():
        header(
            "Model",
            "Checked, unresolved",
            "Smallest fault, %",
            "First check",
            "Later check",
            "A 5% fault, named",
            "10% in the real backward alone",
            "Most runs of the step",
        )
        for name, pretrained in MODELS.items():
            torch.manual_seed(0)
            model, batch = pretrained.build()
            model, batch = model.to(DEVICE).train(), tuple(part.to(DEVICE) for part in batch)
            with counting_work() as work:
                passes, seconds = train(model, batch, (1 + LATER) * EVERY)
                with model.get_submodule(pretrained.faulty).register_forward_hook(spoil_the_real_step):
                    (only_real,), _ = train(model, batch, 1)
                del work[-1]
                plant(model.get_submodule(pretrained.faulty), FAULT)
                (failure,), (failing,) = train(model, batch, 1)
            assert all(passes), passes
            assert [site.module for site in failure.culprits] == [pretrained.faulty], failure
            step = median(seconds[EVERY - 1 :: EVERY])
            first, *later, failing = (checked / step - 1 for checked in (*seconds[::EVERY], failing))
            costs = f"{first:.1f}", spread(later), f"{failing:.1f}"
            tensors = f"{len(passes[-1].checked)}, {max(len(report.unresolved) for report in passes)}"
            smallest = spread([100 * report.smallest_fault for report in passes], 0)
            row(name, tensors, smallest, *costs, only_real.verdict, max(runs for runs, _ in work))
