"""Check a NumPy function against its hand-written backward rule."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradguard.decide.judge import Policy, judge
from gradguard.decide.reporting import Diagnosis, inconclusive, report_on
from gradguard.diagnosis.linearity import linearity_faults
from gradguard.measurement import Measurement, Obstacle, Sample, malformed
from gradguard.report import Report, Workings
from gradguard.standalone.checks import check_function
from gradguard.standalone.numpy_rule import NumpyRule, WrongShape
from gradguard.standalone.validation import as_real_array, require_callable, require_small_jacobian
from gradguard.standalone.vjp_entries import ON_A_KINK, entry_by_entry
from gradguard.tensors import EPSILON

SMALL = 256
"""With at most this many inputs and outputs, both Jacobians are worked out in full."""
_SAMPLE, _POLICY = Sample(("x",)), Policy()
_WORKINGS = Workings(headline="the rule disagrees with finite differences", locates=False, sampled=1)


def check_vjp(fn: Callable[[Any], Any], vjp: Callable[[Any, Any], Any], x: Any, *, exhaustive: bool = False) -> Report:
    """Check that ``vjp(cotangent, x)`` is the backward rule of the NumPy function ``fn`` at ``x``.

    For small ``x`` and outputs, or with ``exhaustive``, every entry is wiggled and ``report.jacobians`` is set.
    On a kink, such as a tie in a maximum, any subgradient is accepted.
    """
    require_callable("fn", fn)
    require_callable("vjp", vjp)
    rule = NumpyRule(fn, vjp, as_real_array("x", x).astype(np.float64))
    if exhaustive:
        require_small_jacobian(rule.origin.size, rule.x.size, "check_vjp without exhaustive")
    found, diagnosis = list[Measurement | Obstacle](), Diagnosis()
    try:
        if not np.isfinite(rule.origin).all():
            return inconclusive("the function's output is not finite at x. Choose an x inside its domain.")
        cotangent = np.random.default_rng(0).standard_normal(rule.origin.size)
        faults = linearity_faults(lambda factor: [torch.from_numpy(rule.backward(factor * cotangent))])
        faults = [f"the rule {fault.replace('upstream gradient', 'cotangent')}" for fault in faults]
        all_zero = "" if rule.backward(cotangent).any() else "the rule is all zero, and the true gradient is not"
        if exhaustive or max(rule.origin.size, rule.x.size) <= SMALL:
            found, diagnosis = entry_by_entry(rule, cotangent)
        elif not faults:
            return _along_directions(rule, all_zero)
    except WrongShape as error:
        faults, all_zero = [str(error)], ""
    finally:
        rule.generators.restore()
    wrong_values = judge(_SAMPLE, found, _POLICY).verdict == "fail"
    diagnosis.symptom = "; ".join(faults + [all_zero or diagnosis.symptom] * wrong_values)
    diagnosis.notes = diagnosis.notes if wrong_values else [note for note in diagnosis.notes if note == ON_A_KINK]
    diagnosis.workings = _WORKINGS
    return report_on(judge(_SAMPLE, [malformed(["x"] if faults else []), *found], _POLICY), diagnosis)


def _along_directions(rule: NumpyRule, all_zero: str) -> Report:
    class Wrapped(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor) -> Tensor:
            ctx.x = x.detach().numpy().astype(np.float64)
            return torch.from_numpy(rule.forward(ctx.x)).to(x.dtype)

        @staticmethod
        def backward(ctx: Any, grad: Tensor) -> Tensor:
            return (
                torch.from_numpy(rule.backward(grad.numpy().astype(np.float64), ctx.x)).view(ctx.x.shape).to(grad.dtype)
            )

    point = torch.from_numpy(rule.x).to(torch.float64 if rule.epsilon <= EPSILON[torch.float64] else torch.float32)
    report = check_function(Wrapped.apply, point.requires_grad_())
    broken = dict(zip("x", report.broken.values(), strict=False))
    reason = (all_zero or f"wrong values: {report.reason}") if broken else report.reason
    return replace(
        report,
        reason=reason,
        broken=broken,
        checked=("x",) * len(report.checked),
        culprits=(),
        candidates=(),
        notes=(),
        _workings=_WORKINGS,
    )
