"""Compare a NumPy rule's whole Jacobian with finite differences, accepting any subgradient on a kink."""

from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from gradguard.diagnosis.symptoms import kind_of
from gradguard.probes.gaps import exact_gaps
from gradguard.progress import Progress
from gradguard.report import Distance, Jacobians, Report
from gradguard.standalone.jacobians import default_steps
from gradguard.standalone.numpy_rule import Array, NumpyRule
from gradguard.step.peers import Peers
from gradguard.verdict.standards import TARGET, TOLERANCE


def _one_sided(rule: NumpyRule, step: Array) -> tuple[Array, Array, Array]:
    """Second-order slopes to the left and to the right, per unit of ``step``, and their uncertainty."""
    far_left, left, right, far_right = (rule.forward(rule.x + k * step) - rule.origin for k in (-2, -1, 1, 2))
    rounding = 8 * rule.epsilon * (np.abs(rule.origin) + np.median(np.abs(rule.origin))) * ((left != 0) | (right != 0))
    bend = np.abs((far_right - 2 * right) - (far_left - 2 * left))
    return far_left / 2 - 2 * left, 2 * right - far_right / 2, rounding + bend


def entry_by_entry(rule: NumpyRule, cotangent: Array) -> Report:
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


def _is_subgradient(rule: NumpyRule, analytic: Array, steps: Array, rows: NDArray[np.bool_]) -> bool:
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


def _misdirected_sum(rule: NumpyRule, analytic: Array, numerical: Array) -> str | None:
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


def _worst_entries(rule: NumpyRule, analytic: Array, numerical: Array) -> tuple[str, ...]:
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
