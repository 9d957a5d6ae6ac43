"""What a passing check costs, and what a default run does."""

from statistics import median

import torch

from benchmarks.measure import Stopwatch, counting_replays, header, now, row, spread
from benchmarks.models import MODELS, Lit, fit
from gradguard import GradGuard

CHECKS = 5


def check_cost() -> None:
    """Checked and plain batches alternate, so that both meet the same machine."""
    header(
        "Model", "Tensors", "Step, ms", "Check, in steps", "First check", "Float64 forwards", "Check under bf16-mixed"
    )
    for name, model in MODELS.items():
        large = "GPT-2" in name or "gpt2" in name
        cells: list[object] = []
        for precision in ("32-true",) if large or "times" in name else ("32-true", "bf16-mixed"):
            torch.manual_seed(0)
            guard, watch = GradGuard(every_n_steps=2, watch_nonfinite=False), Stopwatch()
            count = 2 * (3 if large else CHECKS) + 2
            with counting_replays() as plans:
                fit(Lit(model.build()), [model.batch() for _ in range(count)], [watch, guard], precision=precision)
            assert all(guard.reports), guard.reports
            step = median(watch.seconds[1::2])
            first, *later = (seconds / step - 1 for seconds in watch.seconds[::2])
            if precision == "32-true":
                wide = sum(plan.dtype == torch.float64 for plan in plans) / len(guard.reports)
                cells += [
                    len(guard.reports[-1].checked),
                    f"{1e3 * step:.0f}",
                    spread(later),
                    f"{first:.1f}",
                    f"{wide:.1f}",
                ]
            else:
                cells.append(spread(later))
        row(name, *cells, *[""] * (6 - len(cells)))


def _bare_read(model: torch.nn.Module, batch: tuple[torch.Tensor, ...]) -> float:
    model.zero_grad()
    model(*batch).backward()
    gradients, began = [parameter.grad for parameter in model.parameters()], now()
    torch.nn.utils.get_total_norm(gradients).item()
    return now() - began


def default_overhead() -> None:
    """By the guard's own clock: between two whole runs, this machine's noise is larger than 1%."""
    header("Model", "Step, ms", "Checks", "Checks' share", "NaN watch's share", "Together", "A bare read")
    for name in ("Transformer", "Llama"):
        torch.manual_seed(0)
        guard, model = GradGuard(), MODELS[name]
        fit(module := Lit(model.build()), [model.batch() for _ in range(20)], [guard], max_epochs=100)
        read = median(_bare_read(module.model, model.batch()) for _ in range(20))
        spent = guard.state_dict()["schedule"]["seconds"]
        checks, watch = (spent[part] / spent["training"] for part in ("checks", "watch"))
        row(
            name,
            f"{spent['training'] / 2:.0f}",
            len(guard.reports),
            f"{checks:.2%}",
            f"{watch:.2%}",
            f"{checks + watch:.2%}",
            f"{2000 * read / spent['training']:.2%}",
        )
