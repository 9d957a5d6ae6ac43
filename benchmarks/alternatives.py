"""gradguard beside the usual ways of checking a gradient, each helped as a careful user would help it."""

import copy
import importlib
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from statistics import median
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.measure import header, now, row, spread
from benchmarks.models import MODELS, Batch, Scale, plant, residual_mlp, vectors
from gradguard import check_function, check_model
from tests.zoo.faults import CASES
from tests.zoo.healthy import HEALTHY

Finding = tuple[str, str | None]
"""``"pass"``, ``"cut"``, ``"fail"`` or ``"error"``, and the module that is blamed."""
Checker = Callable[[nn.Module, Batch], Finding]


def _repeatable(model: nn.Module, batch: Batch, dtype: torch.dtype) -> tuple[Callable[..., Tensor], list[Tensor]]:
    """The loss as a function of the weights, on a fresh copy of the model and with every generator reseeded."""

    def widen(tensor: Tensor) -> Tensor:
        return (
            tensor.to(dtype.to_complex() if tensor.is_complex() else dtype)
            if tensor.is_floating_point() or tensor.is_complex()
            else tensor
        )

    model = copy.deepcopy(model)._apply(widen)
    weights = {name: p.detach().clone().requires_grad_() for name, p in model.named_parameters() if p.requires_grad}
    stateful = any(isinstance(value, torch.Generator | tuple) for value in vars(model).values()) or any(
        True for _ in model.buffers()
    )

    def loss(*values: Tensor) -> Tensor:
        torch.manual_seed(0)
        np.random.seed(0)
        random.seed(0)
        twin = copy.deepcopy(model) if stateful else model
        return torch.func.functional_call(twin, dict(zip(weights, values, strict=True)), tuple(map(widen, batch)))

    return loss, list(weights.values())


def fast_gradcheck(dtype: torch.dtype, model: nn.Module, batch: Batch, **tolerances: float) -> Finding:
    loss, weights = _repeatable(model, batch, dtype)
    options = {"fast_mode": True, "raise_exception": False, "check_undefined_grad": False, **tolerances}
    return "pass" if torch.autograd.gradcheck(loss, weights, **options) else "fail", None


def sampled_entries(model: nn.Module, batch: Batch) -> Finding:
    loss, weights = _repeatable(model, batch, torch.float32)
    loss(*weights).backward()
    choices, pairs = random.Random(torch.initial_seed()), []
    for weight in choices.choices([w for w in weights if not w.is_complex()], k=32):
        entries, index = weight.data.view(-1), choices.randrange(weight.numel())
        value, sides = entries[index].item(), []
        for step in (1e-3, -1e-3):
            entries[index] = value + step
            sides.append(loss(*weights).item())
        entries[index] = value
        pairs.append((0.0 if weight.grad is None else weight.grad.view(-1)[index].item(), (sides[0] - sides[1]) / 2e-3))
    g, n = np.array(pairs).T
    return "fail" if np.linalg.norm(g - n) > 1e-2 * (np.linalg.norm(g) + np.linalg.norm(n)) else "pass", None


def anomaly(model: nn.Module, batch: Batch) -> Finding:
    with torch.autograd.detect_anomaly():
        model(*batch).backward()
    return "pass", None


def ours(model: nn.Module, batch: Batch) -> Finding:
    report = check_model(model, lambda: model(*batch))
    site = report.culprit or next(iter(report.cuts), None)
    return "cut" if report and report.cuts else {"inconclusive": "error"}.get(
        report.verdict, report.verdict
    ), site and site.module


CHECKERS: dict[str, Checker] = {
    "gradguard's `check_model`": ours,
    "Fast `gradcheck`, float32": partial(fast_gradcheck, torch.float32),
    "The same, eps 1e-2, atol 1e-3, rtol 1e-2": partial(fast_gradcheck, torch.float32, eps=1e-2, atol=1e-3, rtol=1e-2),
    "Fast `gradcheck`, float64": partial(fast_gradcheck, torch.float64),
    "The same, atol 1e-9, rtol 1e-4": partial(fast_gradcheck, torch.float64, atol=1e-9, rtol=1e-4),
    "32 entries, step 1e-3, threshold 1e-2": sampled_entries,
    "`detect_anomaly`": anomaly,
}


def _find(checker: Checker, model: nn.Module, batch: Batch) -> Finding:
    try:
        return checker(model, batch)
    except Exception:
        return "error", None


def _trained(build: Callable[[], nn.Module], batch: Callable[[torch.Generator], Batch]) -> tuple[nn.Module, Batch]:
    """After 40 steps, since some faults are not there at the start."""
    torch.manual_seed(0)
    model, generator = build(), torch.Generator().manual_seed(0)
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 3e-3)
    for _ in range(40):
        model(*batch(generator)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model, batch(generator)


def _smallest_fault(checker: Checker) -> str:
    def verdicts(size: float) -> Iterator[str]:
        for trial in range(10):
            torch.manual_seed(trial)
            model = residual_mlp(2, 32)
            plant(model.net[1 + trial % 2].up, 1 + size)
            yield _find(checker, model, vectors(32)())[0]

    if list(verdicts(0)).count("pass") < 9:
        return "Accuses the correct model"
    return next(
        (f"{size:.1%}" for size in (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1) if list(verdicts(size)).count("fail") >= 9),
        "None",
    )


@contextmanager
def _tensor_memory() -> Iterator[list[float]]:
    peak: list[float] = []
    with torch.profiler.profile(profile_memory=True) as profile:
        yield peak
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    peak.append(max(np.cumsum([event.nbytes() for event in events if event.name() == "[memory]"])))


def _cost(checker: Checker) -> tuple[str, str]:
    torch.manual_seed(0)
    model, batch = MODELS["MLP"].build(), MODELS["MLP"].batch()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)

    def step() -> None:
        model(*batch).backward()
        optimizer.step()
        optimizer.zero_grad()

    def seconds(work: Callable[[], Any]) -> float:
        began = now()
        work()
        return now() - began

    with _tensor_memory() as training:
        step()
    one_step = median(seconds(step) for _ in range(5))
    times = [seconds(lambda: _find(checker, model, batch)) / one_step for _ in range(3)]
    with _tensor_memory() as checking:
        _find(checker, model, batch)
    return spread(times), f"{checking[0] / training[0]:.1f}"


@contextmanager
def _without_dense_reruns() -> Iterator[None]:
    """After a mismatch, fast gradcheck builds the whole Jacobian for its message, which changes no verdict."""
    module = importlib.import_module("torch.autograd.gradcheck")
    original, module._run_slow_mode_and_get_error = module._run_slow_mode_and_get_error, lambda *args, **kwargs: ""
    try:
        yield
    finally:
        module._run_slow_mode_and_get_error = original


def side_by_side() -> None:
    sound = [_trained(c.build, c.batch) for c in HEALTHY] + [_trained(partial(c.build, False), c.batch) for c in CASES]
    faulty = [_trained(partial(case.build, True), case.batch) for case in CASES]
    header(
        "Checker",
        "Correct models left alone",
        "Faults caught",
        "Culprits named",
        "Smallest fault",
        "Time, in steps",
        "Memory",
    )
    with _without_dense_reruns():
        for name, checker in CHECKERS.items():
            alone = [_find(checker, *pair)[0] in ("pass", "cut") for pair in sound]
            found = [_find(checker, *pair) for pair in faulty]
            # A fault counts as caught only if its fixed twin is left alone.
            caught = sum(
                twin and verdict in ("fail", "cut")
                for twin, (verdict, _) in zip(alone[len(HEALTHY) :], found, strict=True)
            )
            named = sum(module == case.culprit for case, (_, module) in zip(CASES, found, strict=True))
            row(
                name,
                f"{sum(alone)} of {len(sound)}",
                f"{caught} of {len(CASES)}",
                named,
                _smallest_fault(checker),
                *_cost(checker),
            )
        _million_entries()


def _million_entries() -> None:
    def layer(x: Tensor, factor: float, weight: Tensor) -> Tensor:
        return (x @ Scale.apply(weight, factor)).tanh()

    caught, ratios = 0, []
    for trial in range(10):
        torch.manual_seed(trial)
        x, weight = (
            torch.randn(64, 1000, dtype=torch.float64),
            (torch.randn(1000, 1000, dtype=torch.float64) / 32).requires_grad_(),
        )
        marks = [now()]
        caught += check_function(partial(layer, x, 1.1), weight).verdict == "fail"
        marks.append(now())
        torch.autograd.gradcheck(partial(layer, x, 1.0), [weight], fast_mode=True)
        ratios.append((marks[1] - marks[0]) / (now() - marks[1]))
    print(
        f"\nA million-entry weight, 10% off: caught {caught} of 10, "
        f"in {spread(ratios)} times fast gradcheck's time on the correct one."
    )
