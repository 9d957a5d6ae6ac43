"""Train with other people's libraries: unguarded, guarded, and guarded with a planted fault.

python -m benchmarks.libraries [library ...]

The first run downloads distilgpt2. The exit status is 1 if a guarded run is stopped or changed.
"""

import argparse
import contextlib
import logging
import sys
import tempfile
import time
import warnings
from collections import Counter
from dataclasses import dataclass
from importlib.metadata import version
from statistics import median
from typing import Any

import lightning.pytorch as pl
import torch
from torch import nn

from benchmarks.libraries import mathematics, networks, objectives, whole_models  # noqa: F401
from benchmarks.libraries.setups import SETUPS, Setup
from benchmarks.measure import header, row
from gradguard import GradGuard, Report
from tests.helpers import Scale, bits


class Probe(pl.Callback):
    """Times each batch, and finds the first linear layer to run. Given that layer, it plants a fault there."""

    def __init__(self, layer: str = "", factor: float = 1.0) -> None:
        self.layer, self._factor, self.marks = layer, factor, list[float]()

    def on_train_start(self, trainer: pl.Trainer, model: nn.Module) -> None:
        for name, module in model.named_modules():
            if self._factor != 1 and name == self.layer:
                module.register_forward_hook(lambda module, args, out: Scale.apply(out, self._factor))
            elif (
                not self.layer and isinstance(module, nn.Linear) and module.weight.requires_grad and module.weight.any()
            ):
                module.register_forward_hook(lambda *_, name=name: setattr(self, "layer", self.layer or name))

    def on_train_batch_start(self, *args: Any) -> None:
        self.marks.append(time.process_time())

    def on_train_batch_end(self, *args: Any) -> None:
        self.marks[-1] = time.process_time() - self.marks[-1]


@dataclass
class Run:
    weights: list[bytes]
    probe: Probe
    reports: list[Report]


def run(setup: Setup, probe: Probe, *guards: GradGuard) -> Run:
    pl.seed_everything(0, verbose=False)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), contextlib.redirect_stdout(sys.stderr):
        model, ran = setup.train([*guards, probe])
    reports = [report for callback in ran if isinstance(callback, GradGuard) for report in callback.reports]
    weights = [bits(value) for value in model.state_dict().values() if torch.is_tensor(value)]
    return Run(weights, next(callback for callback in ran if isinstance(callback, Probe)), reports)


def guard(every_n_steps: int) -> GradGuard:
    return GradGuard(every_n_steps=every_n_steps, on_failure="warn", evidence=False)


@dataclass
class Result:
    is_harmless: bool
    has_verdict: bool
    is_named: bool
    first: float
    later: float


def measure(setup: Setup) -> Result:
    """The first fit imports the library, which may draw random numbers."""
    layer = run(setup, Probe()).probe.layer
    plain, guarded = run(setup, Probe(layer)), run(setup, Probe(layer), guard(2))
    faulty = run(setup, Probe(layer, 1.02 if setup.is_exact else 2.0), guard(4)).reports
    verdicts, step = Counter(report.verdict for report in guarded.reports), median(plain.probe.marks[1:])
    first, *later = (
        (slow - quick) / step for slow, quick in zip(guarded.probe.marks[::2], plain.probe.marks[::2], strict=True)
    )
    result = Result(
        plain.weights == guarded.weights and "fail" not in verdicts,
        verdicts["inconclusive"] < verdicts.total() / 2,
        any([site.module for site in report.culprits] == [layer] for report in faulty),
        first,
        median(later),
    )
    remarks = {problem.kind for report in guarded.reports for problem in report.problems}
    remarks |= {"cut" for report in guarded.reports if report.cuts}
    remarks |= {"inexact" for report in guarded.reports if "is a solver" in str(report)}
    row(
        f"{setup.library} {version(setup.library)}",
        setup.name,
        ", ".join([*(f"{count} {verdict}" for verdict, count in verdicts.items()), *sorted(remarks)]),
        "yes" if plain.weights == guarded.weights else "NO",
        "yes" if result.is_named else "NO",
        f"{first:.1f}",
        f"{result.later:.1f}",
    )
    for report in [*(r for r in guarded.reports if r.verdict != "pass" or r.problems), *faulty * (not result.is_named)][
        :1
    ]:
        print(f"{setup.name}: {report}", file=sys.stderr)
    return result


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("libraries", nargs="*", help="all by default")
    known = {setup.library for setup in SETUPS}
    chosen = parser.parse_args().libraries or known
    if unknown := set(chosen) - known:
        parser.error(f"unknown: {', '.join(sorted(unknown))}; choose from {', '.join(sorted(known))}")
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    header("Library", "Set-up", "Checks", "Weights equal", "Fault named", "First check", "Later check")
    results = {setup: measure(setup) for setup in SETUPS if setup.library in chosen}
    exact = [result for setup, result in results.items() if setup.is_exact]
    checked = [result for result in exact if result.has_verdict]
    print(
        f"\n{sum(r.is_harmless for r in results.values())} of {len(results)} runs left alone. "
        f"A verdict in {len(checked)} of {len(exact)} exact set-ups, and the fault named in "
        f"{sum(r.is_named for r in checked)} of those. Median cost in steps: "
        f"{median(r.first for r in results.values()):.1f} at first, "
        f"{median(r.later for r in results.values()):.1f} later."
    )
    return 0 if all(result.is_harmless for result in results.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
