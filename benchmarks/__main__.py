"""Print the tables of ``docs/benchmark.md``.

python -m benchmarks [pretrained] [cost] [mixed] [updates] [hosts] [overhead] [memory] [large] [kernels] [soak16]
                     [steps] [detection] [architectures] [alternatives] [soak] [products] [ranks] [scripts]
"""

import platform
import subprocess
import sys
from functools import partial

import torch

from benchmarks import (
    alternatives,
    cost,
    detection,
    hosts,
    kernels,
    large,
    memory,
    optimizer_steps,
    overhead,
    pretrained,
    ranks,
    scripts,
)
from benchmarks.models import DEVICE, be_quiet

PARTS = {
    "pretrained": pretrained.pretrained_cost,
    "cost": cost.check_cost,
    "mixed": cost.mixed_precision,
    "updates": cost.following_updates,
    "steps": optimizer_steps.cost_of_steps,
    "hosts": hosts.cost_by_host,
    "scripts": scripts.cost_of_the_command,
    "ranks": ranks.cost_on_ranks,
    "overhead": overhead.default_overhead,
    "memory": memory.peak_memory,
    "large": large.large_runs,
    "kernels": kernels.kernel_faults,
    "soak16": kernels.sixteen_bit_soak,
    "detection": detection.small_faults,
    "architectures": detection.architectures,
    "alternatives": alternatives.side_by_side,
    "soak": detection.soak,
    "products": partial(subprocess.check_call, [sys.executable, "-m", "benchmarks.products"]),  # for its simulator
}

if unknown := set(sys.argv[1:]) - set(PARTS):
    sys.exit(f"unknown parts {sorted(unknown)}; choose from {list(PARTS)}")
be_quiet()
print(f"torch {torch.__version__} on {DEVICE}, {torch.get_num_threads()} threads, {platform.machine()}")
for name in sys.argv[1:] or PARTS:
    print(f"\n## {name}\n", flush=True)
    PARTS[name]()
