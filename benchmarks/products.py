"""A check's matrix FLOPs by dtype, and what they would take on two GPUs: python -m benchmarks.products [MODEL ...]

The counts are those of a GPU's code paths, on the simulator if there is no GPU. The times are estimates.
"""

import sys
from collections import Counter
from typing import Any

import pytorch_lightning as pl
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from benchmarks.measure import header, row
from benchmarks.models import MODELS, Lit, be_quiet, fit, plant, tokens
from gradguard import GradGuard

Flops = Counter[torch.dtype]
DTYPES = {"bfloat16": torch.bfloat16, "float32": torch.float32, "float64": torch.float64}
TERAFLOPS = {
    "H100 SXM": {torch.bfloat16: 989.4, torch.float32: 66.9, torch.float64: 66.9},
    "RTX 4090": {torch.bfloat16: 165.2, torch.float32: 82.6, torch.float64: 1.29},
}
"""The published peaks for dense matrices, without TF32."""
FAULTY = {"distilgpt2": "h.3.mlp.c_fc", "GPT-2 with LoRA": "h.6.mlp.c_fc"}
FAULT, BATCH = 1.05, tokens(1, 128, 50257)


class Products(TorchDispatchMode):
    """Counts below the guard's own modes, so it sees the dtypes that really run."""

    __module__ = "logging"  # whose objects no check rewinds

    def __init__(self) -> None:
        super().__init__()
        self.flops: Flops = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        if "flash_attention_for_cpu" in name:  # PyTorch has no formula for it: two products forwards, five backwards
            self.flops[args[0].dtype] += (5 if "backward" in name else 2) * 2 * args[0].numel() * args[2].shape[-2]
        elif formula := flop_registry.get(getattr(torch.ops.aten, name.removesuffix("_"), None)):
            self.flops[args[0].dtype] += formula(*args, **(kwargs or {}), out_val=result)
        return result


class Marks(pl.Callback):
    def __init__(self, products: Products) -> None:
        self._products, self.batches = products, list[Flops]()

    def on_train_batch_end(self, *args: Any) -> None:
        self.batches.append(self._products.flops.copy())
        self._products.flops.clear()


def count(name: str, batches: int, factor: float) -> list[Flops]:
    """Of each batch. Every other one is checked."""
    torch.manual_seed(0)
    model, guard = MODELS[name].build(), GradGuard(every_n_steps=2, on_failure="warn", evidence=False, max_seconds=3600)
    if factor != 1:
        plant(next(module for path, module in model.named_modules() if path.endswith(FAULTY[name])), factor)
    with Products() as products:
        data, marks = [BATCH() for _ in range(batches)], Marks(products)
        fit(Lit(model), data, [guard, marks], precision="bf16-mixed", accelerator="cuda")
    assert {report.verdict for report in guard.reports} == {"pass" if factor == 1 else "fail"}, guard.reports
    return marks.batches


def seconds(flops: Flops, card: str) -> float:
    return sum(number / TERAFLOPS[card][dtype] / 1e12 for dtype, number in flops.items())


def estimate(names: list[str]) -> None:
    print("Counted FLOPs, and ESTIMATED times of the matrix products alone at peak rates. All are in training steps.\n")
    header("Model", "Check", *DTYPES, *(f"{card}, estimated" for card in TERAFLOPS))
    for name in names:
        (first, step, later), (failing,) = count(name, 3, 1.0), count(name, 1, FAULT)
        for label, batch in {"First": first, "Later": later, "Failing": failing}.items():
            assert batch.total() > step.total(), "the check's work was not counted"
            counts = (f"{(batch - step)[dtype] / step.total():.2f}" for dtype in DTYPES.values())
            row(name, label, *counts, *(f"{seconds(batch - step, c) / seconds(step, c):.0f}" for c in TERAFLOPS))


if __name__ == "__main__":
    from tests.devices import simdevice

    if unknown := set(sys.argv[1:]) - set(FAULTY):
        sys.exit(f"unknown models {sorted(unknown)}; choose from {list(FAULTY)}")
    sys.modules["bitsandbytes"] = None  # type: ignore[assignment]  # PEFT would load its real CUDA backend
    simdevice.install()
    be_quiet()
    estimate(sys.argv[1:] or list(FAULTY))
