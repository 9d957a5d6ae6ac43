"""Peak memory with and without the guard, each in a process of its own."""

import subprocess
import sys
from pathlib import Path
from statistics import median

import torch

from benchmarks.measure import header, row, spread
from benchmarks.models import DEVICE, MODELS, Lit, be_quiet, fit
from gradguard import GradGuard

REPEATS = 3


def peak_megabytes() -> float:
    """Not ``ru_maxrss``, which a new process inherits from its parent."""
    if DEVICE == "cuda":
        return torch.cuda.max_memory_allocated() / 1e6
    return resident_megabytes("VmHWM")


def resident_megabytes(field: str) -> float:
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) * 1024 / 1e6


def peak_memory() -> None:
    """The memory of the interpreter and its imports is taken off both sides."""
    header("Model", "Unguarded, MB", "Guarded, MB", "Ratio")
    for name in ("distilgpt2", "GPT-2 with LoRA"):
        command = [sys.executable, "-m", "benchmarks.memory", name]
        plain, guarded = (
            [float(subprocess.check_output([*command, *flag], text=True).split()[-1]) for _ in range(REPEATS)]
            for flag in ([], ["guarded"])
        )
        row(name, spread(plain, 0), spread(guarded, 0), spread([peak / median(plain) for peak in guarded], 2))


if __name__ == "__main__":
    be_quiet()
    model, guards = MODELS[sys.argv[1]], [GradGuard(every_n_steps=2)] * (len(sys.argv) > 2)
    imports = peak_megabytes()
    fit(Lit(model.build()), [model.batch() for _ in range(3)], guards)
    assert all(report for guard in guards for report in guard.reports)
    print(peak_megabytes() - imports)
