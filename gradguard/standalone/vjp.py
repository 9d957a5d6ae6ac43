"""Check a NumPy function against its hand-written backward rule."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gradguard.diagnosis.symptoms import kind_of, linearity_faults
from gradguard.probes.gaps import exact_gaps
from gradguard.progress import Progress
from gradguard.report import Distance, Jacobians, Report, Workings
from gradguard.standalone.checks import check_function
from gradguard.standalone.jacobians import default_steps, from_numpy
from gradguard.standalone.validation import as_real_array, require_callable, require_small_jacobian
from gradguard.step.generators import GlobalGenerators
from gradguard.step.peers import Peers
from gradguard.verdict.case import TARGET, TOLERANCE

Array = NDArray[np.float64]

SMALL = 256
"""With at most this many inputs and outputs, both Jacobians are worked out in full."""
_WORKINGS = Workings(headline="the rule disagrees with finite differences", locates=False, sampled=1)


class _WrongShape(Exception):
    pass


class _Rule:
    """The user's two functions, with private copies of their arguments and the same random numbers on every call."""

    def __init__(self, fn: Callable[[Any], Any], vjp: Callable[[Any, Any], Any], x: Array) -> None:
        self._fn, self._vjp, self.x, self.generators = from_numpy(fn), vjp, x, GlobalGenerators(())
        out = self._forward(x)
        self.shape, self.epsilon = tuple(out.shape), torch.finfo(out.dtype).eps
        self.origin = out.double().numpy().ravel()
        if not self.origin.size:
            raise ValueError("the function's output is empty, so there is nothing to differentiate")

    def _forward(self, x: Array) -> Tensor:
        self.generators.restore()
        return self._fn(torch.from_numpy(np.array(x)))

    def forward(self, x: Array) -> Array:
        return self._forward(x).double().numpy().ravel()

    def backward(self, cotangent: Array, x: Array | None = None) -> Array:
        self.generators.restore()
        try:
            result = self._vjp(np.array(cotangent).reshape(self.shape), np.array(self.x if x is None else x))
        except (ValueError, IndexError) as error:
            if not any(word in str(error) for word in ("shape", "broadcast", "axis", "dimension")):
                raise
            raise _WrongShape(f"wrong shape: the rule raised {type(error).__name__}: {str(error).strip()}") from error
        if result is None:
            raise _WrongShape("wrong shape: the rule returned None")
        result = np.array(result, dtype=np.float64)
        if result.shape != self.x.shape:
            missing = ", so a sum over broadcast axes is missing or wrong" if self.is_broadcast(result.shape) else ""
            raise _WrongShape(f"wrong shape: the rule returns {result.shape}, and x has {self.x.shape}{missing}")
        return result.ravel()

    def is_broadcast(self, shape: tuple[int, ...]) -> bool:
        """Whether x grows by broadcasting, into the output or into a result of ``shape``."""
        grows = self.origin.size > self.x.size
        return any(
            _broadcasts(self.x.shape, s) and np.prod(s) > self.x.size for s in (shape, self.shape if grows else ())
        )


def _broadcasts(small: tuple[int, ...], large: tuple[int, ...]) -> bool:
    return len(small) <= len(large) and all(a in (1, b) for a, b in zip(small[::-1], large[::-1], strict=False))


def check_vjp(fn: Callable[[Any], Any], vjp: Callable[[Any, Any], Any], x: Any, *, exhaustive: bool = False) -> Report:
    """Check that ``vjp(cotangent, x)`` is the backward rule of the NumPy function ``fn`` at ``x``.

    For small ``x`` and outputs, or with ``exhaustive``, every entry is wiggled and ``report.jacobians`` is set.
    On a kink, such as a tie in a maximum, any subgradient is accepted.
    """
    require_callable("fn", fn)
    require_callable("vjp", vjp)
    rule = _Rule(fn, vjp, as_real_array("x", x).astype(np.float64))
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
        report = _entry_by_entry(rule, cotangent) if dense else _along_directions(rule)
        if report.verdict == "fail" and not rule.backward(cotangent).any():
            report = replace(report, reason="the rule is all zero, and the true gradient is not")
    except _WrongShape as error:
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


def _along_directions(rule: _Rule) -> Report:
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


def _one_sided(rule: _Rule, step: Array) -> tuple[Array, Array, Array]:
    """Second-order slopes to the left and to the right, per unit of ``step``, and their uncertainty."""
    far_left, left, right, far_right = (rule.forward(rule.x + k * step) - rule.origin for k in (-2, -1, 1, 2))
    rounding = 8 * rule.epsilon * (np.abs(rule.origin) + np.median(np.abs(rule.origin))) * ((left != 0) | (right != 0))
    bend = np.abs((far_right - 2 * right) - (far_left - 2 * left))
    return far_left / 2 - 2 * left, 2 * right - far_right / 2, rounding + bend


def _entry_by_entry(rule: _Rule, cotangent: Array) -> Report:
    steps = (
        default_steps(
            lambda x: torch.from_numpy(rule.forward(x.numpy())), torch.from_numpy(rule.x), rule.epsilon, 1 / 3
        )
        .numpy()
        .ravel()
    )
    progress, columns = Progress("check_vjp", rule.x.size, "entries"), []
    for index, step in enumerate(steps):
        progress()
        columns.append(
            np.stack(_one_sided(rule, (step * (np.arange(len(steps)) == index)).reshape(rule.x.shape))) / step
        )
    left, right, error = np.stack(columns, axis=-1)
    if not np.isfinite([left, right]).all():
        return Report(
            "inconclusive", reason="the function is not finite right beside x. Choose an x inside its domain."
        )
    analytic = np.stack([rule.backward(np.eye(1, len(cotangent), row)) for row in range(len(cotangent))])
    numerical = (left + right) / 2
    kinked = np.abs(left - right) > 4 * error + TOLERANCE * np.abs(numerical)
    accepted = np.where(kinked, analytic.clip(np.minimum(left, right), np.maximum(left, right)), numerical)
    if kinked.any() and not _is_subgradient(rule, analytic, steps, kinked.any(axis=1)):
        accepted = numerical

    # A rule can be right for each unit cotangent and wrong for their mixture.
    pair = [
        {"x": torch.from_numpy(np.vstack([j, mixed]))}
        for j, mixed in ((analytic, rule.backward(cotangent)), (accepted, cotangent @ accepted))
    ]
    if np.allclose(pair[0]["x"][-1], cotangent @ analytic, rtol=1e-5, atol=1e-5 * np.abs(analytic).max()):
        pair = [{"x": part["x"][:-1]} for part in pair]
    gap = replace(exact_gaps(pair[0], pair[1], Peers())["x"], error=float(np.linalg.norm(error)))
    jacobians = Jacobians(analytic, numerical, analytic - numerical)
    smallest = max(TOLERANCE, 3 * gap.error / gap.true) if gap.true else TOLERANCE
    report = Report("pass", None, *gap.distance, smallest, checked=("x",), jacobians=jacobians)
    # A small output's row is judged by its own size, and not by that of the largest.
    off, size, noise = (np.linalg.norm(part, axis=1) for part in (analytic - accepted, accepted, error))
    if (
        not gap.size <= max(TOLERANCE * gap.true, 3 * gap.error)
        or ((size > 30 * noise) & (off > TARGET * size + 10 * noise)).any()
    ):
        finite = np.isfinite(gap.size)
        reason = (
            _misdirected_sum(rule, analytic, accepted) or f"wrong values: {kind_of(gap) if finite else 'not finite'}"
        )
        distance = gap.distance if finite else Distance(1.0, 0.0)
        return replace(
            report,
            verdict="fail",
            reason=reason,
            broken={"x": distance},
            notes=_worst_entries(rule, analytic, accepted),
        )
    if smallest > TARGET:
        return Report(
            "inconclusive",
            reason="the function is too noisy or too steep at x to show a 1% fault.",
            jacobians=jacobians,
        )
    return replace(
        report, notes=("x lies on a kink, where the rule gives a valid subgradient.",) if kinked.any() else ()
    )


def _is_subgradient(rule: _Rule, analytic: Array, steps: Array, rows: NDArray[np.bool_]) -> bool:
    """Along any direction it lies between the two slopes. Giving each of several ties the whole gradient does not."""
    random = np.random.default_rng(1)
    for direction in (np.ones(len(steps)), *random.standard_normal((8, len(steps)))):
        step = steps.min() * direction
        left, right, error = _one_sided(rule, step.reshape(rule.x.shape))
        slack = 4 * error + TOLERANCE * (np.abs(analytic) @ np.abs(step))
        slope = analytic @ step
        if ((slope < np.minimum(left, right) - slack) | (slope > np.maximum(left, right) + slack))[rows].any():
            return False
    return True


def _misdirected_sum(rule: _Rule, analytic: Array, numerical: Array) -> str | None:
    """A result of the right shape that averages the copies of x, or collects the wrong ones."""
    if not rule.is_broadcast(rule.x.shape):
        return None
    sources = np.broadcast_to(np.arange(rule.x.size).reshape(rule.x.shape), rule.shape).ravel()
    copies = sources[:, None] == np.arange(rule.x.size)
    scale = 1e-6 * np.abs(numerical).max()
    if (np.abs(numerical[~copies]) > scale).any() or not analytic.any():
        return None
    if np.allclose(analytic * len(sources) / rule.x.size, numerical, rtol=1e-4, atol=scale):
        return "the sum over broadcast axes is wrong: the rule takes their mean"
    if ((np.abs(analytic) > scale) != (np.abs(numerical) > scale)).any():
        return (
            "the sum over broadcast axes is missing or wrong: "
            "the rule collects other outputs than those that an entry of x feeds"
        )
    return None


def _worst_entries(rule: _Rule, analytic: Array, numerical: Array) -> tuple[str, ...]:
    errors = np.nan_to_num(np.abs(analytic - numerical), nan=np.inf)
    notes = []
    for flat in np.argsort(-errors, axis=None)[:3]:
        row, column = divmod(int(flat), rule.x.size)
        if errors[row, column] > 1e-3 * min(errors.max(), np.abs(numerical).max() or 1.0):
            output, entry = (
                list(map(int, np.unravel_index(i, shape))) for i, shape in ((row, rule.shape), (column, rule.x.shape))
            )
            notes.append(
                f"d out{output or ''} / d x{entry or ''}: the rule gives {analytic[row, column]:.6g}, "
                f"and differences {numerical[row, column]:.6g}."
            )
    return tuple(notes)
