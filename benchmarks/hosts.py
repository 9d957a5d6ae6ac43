"""What a passing check costs in each host: the guard's own processor time, on the same model and batches."""

import contextlib
import io
import tempfile
import time
from collections.abc import Callable
from statistics import median
from typing import Any
from unittest.mock import patch

from torch import nn

from benchmarks.measure import header, row
from gradguard.guard.run import Run
from tests.hosts import loops

REPEATS = 5


def _timed(method: Callable[..., Any], seconds: list[float]) -> Callable[..., Any]:
    def timed(*args: Any) -> Any:
        began, result = time.process_time(), method(*args)
        seconds.append(time.process_time() - began)
        return result

    return timed


def _later_checks(host: Callable[..., Any]) -> list[float]:
    """Saving the state before the step, and the check after its backward pass."""
    wide = nn.Sequential(nn.Linear(32, 1024), *(nn.Linear(1024, 1024) for _ in range(8)), nn.Linear(1024, 32))
    before, after = list[float](), list[float]()
    timers = {"step_begins": _timed(Run.step_begins, before), "backward_ends": _timed(Run.backward_ends, after)}
    with patch.multiple(Run, **timers), contextlib.redirect_stdout(io.StringIO()):
        assert all(host(loops.Model(middle=wide), {"every_n_steps": 1}).reports)
    return [first + second for first, second in zip(before[1:], after[1:], strict=True)]


def cost_by_host() -> None:
    hosts = {"Lightning": loops.lightning, "A plain loop": loops.plain, "Hugging Face's Trainer": loops.transformers}
    seconds: dict[str, list[float]] = {name: [] for name in hosts}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for _ in range(REPEATS):
            for name, host in hosts.items():
                seconds[name] += _later_checks(host)
    header("Host", "Check, ms", "Against Lightning")
    for name, found in seconds.items():
        row(name, f"{1000 * median(found):.0f}", f"{median(found) / median(seconds['Lightning']):.2f}")
