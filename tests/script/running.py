"""Run a script that knows nothing of the guard: in this process under ``watch``, or in its own under the command."""

import contextlib
import io
import json
import os
import runpy
import subprocess
import sys
import textwrap
from pathlib import Path

import gradguard
from tests.helpers import ROOT

HEAD = """
import os, random, sys
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

class Skew(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * float(os.environ["FACTOR"])

class Fused(nn.Module):
    def forward(self, x):
        return Skew.apply(x)

def mlp(inputs, outputs, *middle):
    return nn.Sequential(nn.Linear(inputs, 8), nn.Tanh(), *middle, nn.Linear(8, outputs))

def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

def show(*owners):
    tensors = [t for o in owners for t in (o.state_dict().values() if isinstance(o, nn.Module) else [o])]
    bits = hash(tuple(value for t in tensors for value in t.detach().double().flatten().tolist()))
    print("weights", bits, torch.rand(1).item(), random.random(), np.random.rand())

torch.set_num_threads(1)
torch.manual_seed(0), random.seed(0), np.random.seed(0)
"""


def write(script):
    path = Path("train.py").absolute()
    path.write_text(HEAD + textwrap.dedent(script))
    return path


def line_of(text):
    return next(f"train.py:{n}" for n, line in enumerate(Path("train.py").read_text().splitlines(), 1) if text in line)


def execute(script, factor=1.0):
    """Returns what it has printed."""
    path, os.environ["FACTOR"] = write(script), str(factor)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        runpy.run_path(str(path), run_name="script")
    return printed.getvalue()


def watched(script, factor=1.0, **options):
    with gradguard.watch(**{"on_failure": "warn", "evidence": False, **options}) as guard:
        guard.printed = execute(script, factor)
    return guard


def launch(script, *command, factor=1.0, arguments=("train.py",), through=()):
    """Returns the finished process, and the reports that ``--json`` wrote."""
    write(script)
    (file := Path("reports.json")).unlink(missing_ok=True)
    guard = ["-m", "gradguard", *command, "--json", str(file)] if command else []
    environment = os.environ | {"FACTOR": str(factor), "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    words = [sys.executable, *through, *guard, *arguments]
    done = subprocess.run(words, env=environment, capture_output=True, text=True, timeout=280)
    return done, json.loads(file.read_text())["reports"] if file.exists() else []
