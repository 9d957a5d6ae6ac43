"""Check a NumPy function against its hand-written backward rule."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradguard.diagnosis.linearity import linearity_faults
from gradguard.report import Distance, Report, Workings
from gradguard.standalone.checks import check_function
from gradguard.standalone.numpy_rule import NumpyRule, WrongShape
from gradguard.standalone.validation import as_real_array, require_callable, require_small_jacobian
from gradguard.standalone.vjp_entries import (
    entry_by_entry,
)

SMALL = 256
"""With at most this many inputs and outputs, both Jacobians are worked out in full."""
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
    try:
        if not np.isfinite(rule.origin).all():
            return Report(
                "inconclusive", reason="the function's output is not finite at x. Choose an x inside its domain."
            )
        cotangent = np.random.default_rng(0).standard_normal(rule.origin.size)
        faults = linearity_faults(lambda factor: [torch.from_numpy(rule.backward(factor * cotangent))], 1e-5)
        dense = exhaustive or max(rule.origin.size, rule.x.size) <= SMALL
        report = entry_by_entry(rule, cotangent) if dense else _along_directions(rule)
        if report.verdict == "fail" and not rule.backward(cotangent).any():
            report = replace(report, reason="the rule is all zero, and the true gradient is not")
    except WrongShape as error:
        return _failure(Report("fail"), [str(error)])
    finally:
        rule.generators.restore()
    reasons = [f"the rule {fault.replace('upstream gradient', 'cotangent')}" for fault in faults]
    reasons += [report.reason] if report.verdict == "fail" else []
    return _failure(report, reasons) if reasons else report


def _failure(report: Report, reasons: list[str]) -> Report:
    distance = report.broken.get("x", Distance(1.0, 0.0))
    return replace(
        report,
        verdict="fail",
        distance=distance.distance,
        error_bar=distance.error_bar,
        reason="; ".join(reasons),
        broken={"x": distance},
        _workings=_WORKINGS,
    )


def _along_directions(rule: NumpyRule) -> Report:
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

    point = torch.from_numpy(rule.x).to(torch.float64 if rule.epsilon < 1e-10 else torch.float32)
    report = check_function(Wrapped.apply, point.requires_grad_())
    broken = dict(zip("x", report.broken.values(), strict=False))
    reason = f"wrong values: {report.reason}" if broken else report.reason
    return replace(
        report, reason=reason, broken=broken, checked=("x",) * len(report.checked), culprits=(), candidates=(), notes=()
    )
