"""What a loop pays under ``gradguard run``, beside the same loop under ``LoopGuard``. All in processor time."""

import contextlib
import io
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

import torch

import gradguard
from benchmarks.measure import header, row
from benchmarks.memory import resident_megabytes
from benchmarks.models import MODELS, Model, be_quiet

HOSTS = ("unguarded", "LoopGuard", "the command")
TINY = Model(lambda: _Calls(1), lambda: (torch.randn(8, 32),))
"""So that the guard's share of a step stands clear of the noise."""
CHECKED = {name: MODELS[name] for name in ("MLP", "Transformer", "Llama", "GRU cell in a loop")}
EARLY_STEPS = 40


class _Calls(torch.nn.Module):
    def __init__(self, turns: int) -> None:
        super().__init__()
        self.cell, self.turns = torch.nn.GRUCell(32, 32), turns

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        hidden = x
        for _ in range(self.turns):
            hidden = self.cell(x, hidden) + 0.1 * hidden.sin()
        return hidden.square().mean()


def _steps(host: str, model: Model, steps: int, *, method: str = "__call__", **options: Any) -> Iterator[float]:
    """The seconds of each step."""
    torch.manual_seed(0)
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
        guard: Any = stack.enter_context(gradguard.watch(**options)) if host == "the command" else None
        net, batch = model.build(), model.batch()
        optimizer = torch.optim.AdamW(net.parameters(), 1e-4)
        if host == "LoopGuard":
            guard = stack.enter_context(gradguard.LoopGuard(net, optimizer, **options))
        for _ in range(steps):
            began, step = time.process_time(), getattr(net, method)
            (guard.run(step, *batch) if host == "LoopGuard" else step(*batch)).backward()
            optimizer.step()
            optimizer.zero_grad()
            yield time.process_time() - began
        assert guard is None or (guard.reports and all(guard.reports))


def _peak_between_checks(host: str) -> float:
    """In a process of its own, whose allocator gives back what is freed."""
    command = [sys.executable, "-m", "benchmarks.scripts", host]
    return float(subprocess.check_output(command, env=os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}))


def cost_of_the_command() -> None:
    rounds = [[median(list(_steps(h, TINY, 400, max_overhead=1e-6))[EARLY_STEPS:]) for h in HOSTS] for _ in range(7)]
    header("Between checks", *HOSTS)
    row("A tiny step, µs", *(f"{1e6 * median(seconds):.0f}" for seconds in zip(*rounds, strict=True)))
    row("Peak memory of the Llama, MB", *(f"{_peak_between_checks(host):.0f}" for host in HOSTS))
    print()
    header("A passing check", "LoopGuard, ms", "The command, ms", "Ratio")
    cases = [(name, model, "__call__") for name, model in CHECKED.items()]
    cases.append(("50 calls of a cell in the script", Model(lambda: _Calls(50), TINY.batch), "forward"))
    for name, model, method in cases:
        plain, loop, script = (median(list(_steps(h, model, 8, method=method, every_n_steps=1))[1:]) for h in HOSTS)
        row(
            name,
            f"{1e3 * (loop - plain):.0f}",
            f"{1e3 * (script - plain):.0f}",
            f"{(script - plain) / (loop - plain):.2f}",
        )


if __name__ == "__main__":
    be_quiet()
    gradguard.watch().close(), gradguard.LoopGuard, MODELS["Llama"].build()  # the imports are the same in all three
    before = resident_megabytes("VmRSS")
    for number, _ in enumerate(_steps(sys.argv[1], MODELS["Llama"], EARLY_STEPS, max_overhead=1e-6)):
        if number == EARLY_STEPS - 8:
            Path("/proc/self/clear_refs").write_text("5")  # the peak starts anew
        peak = resident_megabytes("VmHWM")
    print(peak - before)
