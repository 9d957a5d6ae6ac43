"""Compare two implementations of one function."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from gradguard.diagnosis.symptoms import kind_of
from gradguard.probes.gaps import Gap, exact_gaps
from gradguard.replay.plan import Plan
from gradguard.replay.rehearsal import run_as_written
from gradguard.replay.replay import Outcome, Replay, ReplayError, replaying
from gradguard.report import Distance, Report, Workings
from gradguard.standalone.function_step import FunctionStep
from gradguard.standalone.validation import require_callable
from gradguard.step.peers import Peers
from gradguard.tensors import EPSILON, widest_dtype
from gradguard.verdict.standards import TARGET_16_BIT

MARGIN = 8
"""Another order of operations may err this many times as much as the reference does."""
ROUNDING_SAMPLES = 3


@dataclass(frozen=True)
class _Results:
    outputs: dict[str, Tensor]
    gradients: dict[str, Tensor | None]

    @classmethod
    def of(cls, function: FunctionStep, outcome: Outcome) -> "_Results":
        return cls({f"outputs[{i}]": out.detach() for i, out in enumerate(function.outputs)}, dict(outcome.gradients))

    def gaps(self, truth: "_Results") -> dict[str, Gap]:
        ours, theirs = ({**results.outputs, **results.gradients} for results in (self, truth))
        for name, tensor in ours.items():
            if (
                tensor is not None
                and (other := theirs[name]) is not None
                and tensor.layout == other.layout
                and not tensor.is_sparse
            ):
                alike = (tensor.isinf() & (tensor == other)) | (tensor.isnan() & other.isnan())
                ours[name], theirs[name] = tensor.masked_fill(alike, 0), other.masked_fill(alike, 0)
        return exact_gaps(ours, theirs, Peers())


@torch.inference_mode(False)
def compare(fn: Callable[..., Any], reference: Callable[..., Any], *inputs: Any) -> Report:
    """Compare the outputs and gradients of ``fn`` with those of ``reference``, such as a kernel with its formula.

    The tolerance is a multiple of the reference's own rounding error, measured against a float64 run of it.
    Both functions start from the same random state.
    """
    require_callable("fn", fn)
    require_callable("reference", reference)
    plain, tested = FunctionStep(reference, inputs), FunctionStep(fn, inputs)
    with replaying(plain.step(plain.first_order), 1.0, seed=0) as replay:
        native = _Results.of(plain, _record(replay))
        try:
            truth, noise = _reference_and_rounding(plain, replay, native)
        except ReplayError as error:
            return Report(
                "inconclusive", reason=f"the reference does not run in float64, so its rounding is unknown ({error})."
            )
    tested.ignored, tested.weights = plain.ignored, plain.weights
    with replaying(tested.step(tested.first_order), 1.0, seed=0) as replay:
        results = _Results.of(tested, _record(replay))

    shapes, expected = ([tuple(out.shape) for out in r.outputs.values()] for r in (results, truth))
    if shapes != expected:
        reason = f"the forward differs: the outputs have shapes {shapes}, and the reference's have {expected}"
        return Report("fail", distance=1.0, error_bar=0.0, reason=reason, _workings=_WORKINGS)
    return _judge(results, results.gaps(truth), noise)


_WORKINGS = Workings(headline="the function disagrees with its reference", locates=False)


def _record(replay: Replay) -> Outcome:
    try:
        return run_as_written(replay)
    except ReplayError as error:
        raise error.cause from None


def _reference_and_rounding(plain: FunctionStep, replay: Replay, native: _Results) -> tuple[_Results, dict[str, float]]:
    plan = Plan(widest_dtype(replay.step.device), backward=True, free_branches=True)
    truth = _Results.of(plain, replay.run(plan))
    repeats = [_Results.of(plain, replay.run(replace(plan, rounding_seed=seed))) for seed in range(ROUNDING_SAMPLES)]
    found = [results.gaps(truth) for results in (native, *repeats)]
    digit = max(EPSILON[out.dtype] for out in native.outputs.values())
    return truth, {
        name: max(digit * gap.true / 2, *(gaps[name].size for gaps in found)) for name, gap in found[0].items()
    }


def _judge(results: _Results, gaps: dict[str, Gap], noise: dict[str, float]) -> Report:
    gaps = {name: replace(gap, error=noise[name]) for name, gap in gaps.items()}
    wrong = {name: gap for name, gap in gaps.items() if not gap.size <= MARGIN * gap.error}
    forward = {name: gap for name, gap in wrong.items() if name in results.outputs}
    smallest = {name: MARGIN * gap.error / gap.true for name, gap in gaps.items() if gap.true > 3 * gap.error}
    checked = [name for name in gaps if name in wrong or smallest.get(name, 1.0) <= TARGET_16_BIT]
    if not wrong and len(checked) < len(smallest):
        return Report(
            "inconclusive",
            reason="the reference's own rounding would hide a 30% difference. Use wider or milder inputs.",
        )

    distances = {
        name: gap.distance if gap.size < float("inf") else (1.0, 0.0) for name, gap in gaps.items() if name in checked
    }
    broken = {
        name: Distance(*distances[name]) for name in sorted(forward or wrong, key=lambda name: -distances[name][0])
    }
    reason = ""
    for name in list(broken)[:1]:
        kind = (
            kind_of(gaps[name], missing=results.gradients.get(name) is None)
            if gaps[name].size < float("inf")
            else "not finite"
        )
        reason = f"the forward differs in {name}" if forward else f"the outputs agree, and the backward differs: {kind}"
    distance, error_bar = next(iter(broken.values()), max(distances.values(), default=(0.0, 0.0)))
    return Report(
        "fail" if wrong else "pass",
        distance=distance,
        error_bar=error_bar,
        smallest_fault=max((smallest[name] for name in checked if name in smallest), default=float("nan")),
        reason=reason,
        checked=tuple(checked),
        unexercised=tuple(name for name in gaps if name not in checked),
        broken=broken,
        _workings=replace(_WORKINGS, sampled=len(gaps)),
    )
