"""What a later passing check costs on two gloo ranks, beside one device. Run as a module, this file is one rank."""

import subprocess
import sys
import time
from functools import partial
from statistics import median

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

from benchmarks.measure import header, row
from benchmarks.models import be_quiet
from gradguard import LoopGuard
from tests.ranks.llama import Tokens, spread

CHECKS = 5
llama = partial(Tokens, width=256, layers=4, vocabulary=1000)


def _cost(model: nn.Module, seed: int) -> tuple[float, float]:
    """A step's seconds, and a check in steps. Checked and plain batches take turns."""
    optimizer, seconds = torch.optim.AdamW(model.parameters()), []
    batches = torch.randn(4 * CHECKS + 5, 8, 64, generator=torch.Generator().manual_seed(seed))
    with LoopGuard(model, optimizer, every_n_steps=4, watch_nonfinite=False) as guard:
        for batch in batches:
            began = time.process_time()
            guard.run(model, batch, None).backward()
            optimizer.step()
            optimizer.zero_grad()
            seconds.append(time.process_time() - began)
    assert all(guard.reports), guard.reports
    step = median(seconds[6::4] + seconds[7::4])
    return step, median(seconds[8::4]) / step - 1


def _one_rank() -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    be_quiet()

    def on(axis: str) -> nn.Module:
        return spread(llama(), init_device_mesh("cpu", (2,), mesh_dim_names=(axis,)), torch.float32)

    rank = dist.get_rank()
    layouts = {
        "DDP": lambda: _cost(nn.parallel.DistributedDataParallel(llama()), rank),
        "FSDP2": lambda: _cost(on("shard"), rank),
        "`DTensor` tensor parallelism": lambda: _cost(on("tensor"), 0),
    }
    for name, measure in layouts.items():
        step, check = measure()
        if rank == 0:
            row(name, f"{1e3 * step:.0f}", f"{check:.1f}", f"{check / float(sys.argv[1]):.2f}")
    dist.destroy_process_group()


def cost_on_ranks() -> None:
    step, check = _cost(llama(), 0)
    header("Layout", "Step, ms", "Later check, in steps", "Against one device")
    row("One device", f"{1e3 * step:.0f}", f"{check:.1f}", "1")
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    subprocess.run([*launch, "--nproc-per-node=2", "-m", __name__, str(check)], check=True)


if __name__ == "__main__":
    _one_rank()
