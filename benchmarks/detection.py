"""How reliably small faults are caught and named, and how reliably correct models are left alone."""

import random
from collections import Counter
from functools import partial
from statistics import median

import psutil
import torch
from torch import nn
from torch.nn.utils import parametrize

from benchmarks.measure import Stopwatch, header, row, spread
from benchmarks.models import MODELS, Lit, Scale, fit, plant, residual_mlp, vectors
from gradguard import GradGuard, Report
from tests.zoo.faults import CASES
from tests.zoo.healthy import HEALTHY


class _OffByOnePercent(nn.Module):
    def forward(self, weight: torch.Tensor) -> torch.Tensor:
        return Scale.apply(weight, 1.01)


def _one_check(model: nn.Module, steps: int = 1) -> tuple[Report, list[float]]:
    guard, watch = GradGuard(every_n_steps=1000, on_failure="warn", evidence=False, watch_nonfinite=False), Stopwatch()
    fit(Lit(model), [vectors(64)() for _ in range(steps)], [watch, guard])
    return guard.reports[0], watch.seconds


def small_faults() -> None:
    header("Trial", "Result")
    caught = alarms = 0
    for trial in range(100):
        torch.manual_seed(trial)
        model = residual_mlp(17, 32)
        alarms += _one_check(model)[0].verdict != "pass"
        owner, _, leaf = random.Random(trial).choice([name for name, _ in model.named_parameters()]).rpartition(".")
        parametrize.register_parametrization(model.get_submodule(owner), leaf, _OffByOnePercent())
        caught += list(_one_check(model)[0].broken) == [f"model.{owner}.parametrizations.{leaf}.original"]
    row("One of 106 tensors 1% off: caught by one check, and listed alone", f"{caught} of 100")
    row("The same without the fault: not a pass", f"{alarms} of 100")
    for blocks, trials in ((5, 10), (50, 50)):
        named, costs = Counter[str](), []
        for trial in range(trials):
            torch.manual_seed(trial)
            model = residual_mlp(blocks, 64)
            name, module = random.Random(trial).choice(
                [pair for pair in model.named_modules() if not list(pair[1].children())]
            )
            plant(module, 1.01)
            report, seconds = _one_check(model, steps=6)
            blamed = [site.module for site in report.culprits]
            named["right" if blamed == [f"model.{name}"] else "wrong" if blamed else "none"] += 1
            costs.append(seconds[0] / median(seconds[1:]) - 1)
        row(
            f"A 1% fault in one of {4 * blocks + 2} modules: named",
            f"{named['right']} of {trials}, {named['wrong']} wrong",
        )
        row("That check with its diagnosis, in steps", spread(costs, 0))


def architectures() -> None:
    header("Model", "Checks that pass", "Worst distance", "A 2% fault in one layer")
    for name, model in MODELS.items():
        if model.layer:
            torch.manual_seed(0)
            net, guard = model.build(), GradGuard(every_n_steps=1, on_failure="warn", evidence=False)
            fit(Lit(net), [model.batch() for _ in range(3 if name == "distilgpt2" else 10)], [guard])
            sound = guard.reports
            layer, module = next(pair for pair in net.named_modules() if pair[0].endswith(model.layer))
            plant(module, 1.02)
            fit(Lit(net), [tuple(part[:1] if name == "distilgpt2" else part for part in model.batch())], [guard])
            report = guard.reports[-1]
            named = "named" if [site.module for site in report.culprits] == [f"model.{layer}"] else "not named"
            row(
                name,
                f"{sum(map(bool, sound))} of {len(sound)}",
                f"{max(r.distance for r in sound):.0e}",
                f"{report.verdict}, {named}",
            )


def soak() -> None:
    """Every third step of 204 is checked, for each correct model of the zoo and each of four seeds."""
    verdicts, memory = Counter[str](), []
    models = [(case, case.build) for case in HEALTHY] + [(case, partial(case.build, False)) for case in CASES]
    for seed in range(4):
        for case, build in models:
            torch.manual_seed(seed)
            guard, generator = (
                GradGuard(every_n_steps=3, on_failure="warn", evidence=False),
                torch.Generator().manual_seed(seed),
            )
            fit(Lit(build(), 3e-3), [case.batch(generator) for _ in range(204)], [guard], accelerator="cpu")
            verdicts.update(report.verdict for report in guard.reports)
            for report in [report for report in guard.reports if not report][:1]:
                print(f"{case.name}, seed {seed}: {report}")
        memory.append(f"{psutil.Process().memory_info().rss / 1e6:.0f}")
    header("Checks", "Fail", "Inconclusive", "Memory after each quarter, MB")
    row(verdicts.total(), verdicts["fail"], verdicts["inconclusive"], ", ".join(memory))
