"""What the numbers show about a wrong gradient."""

import random

import torch
from torch import Tensor

from gradguard.measure.entries import slope_at
from gradguard.measure.findings import Finding
from gradguard.measure.record import Record
from gradguard.measurement import Gap, Link, Probe
from gradguard.tensors import real_entries

ENTRIES_PLOTTED, ENTRIES_WIGGLED = 300, 16


def kind_of(gap: Gap, *, missing: bool = False, extent: str | None = None) -> str:
    if gap.backprop == 0:
        return "missing: backprop gives no gradient" if missing else "zero, where the true gradient is not"
    if gap.true <= max(1e-3 * gap.backprop, 3 * gap.error):
        return "not zero, though the loss does not depend on it"
    if gap.across * gap.true <= max(0.05 * gap.size, 2 * gap.error) and gap.along:
        times = abs(1 / gap.along)
        size = f"{times:.{3 if abs(times - 1) < 0.05 else 2}f}" if 0.1 <= times < 1000 else f"{times:.2g}"
        if gap.along > 0:
            return f"right direction, {size} times the true size"
        return "wrong sign" if abs(times - 1) < 0.005 else f"wrong sign, and {size} times the true size"
    if extent:
        return extent
    cosine = gap.along * gap.backprop / gap.true
    return (
        "unrelated to the true gradient"
        if abs(cosine) < 0.3
        else f"partly wrong, at a cosine of {min(cosine, 0.9999):.4g} to the true gradient"
    )


def extent_of(gradient: Tensor, truth: Tensor, noise: float) -> str | None:
    """Which rows, columns or entries are wrong, if many are right."""
    gradient, truth = (t.to_dense() if t.is_sparse else t for t in (gradient, truth))
    error, active = (gradient - truth).abs(), (gradient != 0) | (truth != 0)
    wrong = error > max(1e-3 * float(error.max()), 10 * noise / error.numel() ** 0.5)
    if noise > 0.01 * float(error.norm()):  # small errors would pass for right entries
        return None
    views = [("entries", wrong.flatten(), active.flatten())]
    if wrong.dim() >= 2:
        wrong, active = wrong.flatten(1), active.flatten(1)
        views = [("rows", wrong.any(1), active.any(1)), ("columns", wrong.any(0), active.any(0)), *views]
    for unit, bad, used in views:
        if 0 < int(bad.sum()) <= 0.75 * int(used.sum()):
            some = ", ".join(map(str, bad.nonzero().flatten()[:5].tolist())) + (", ..." if bad.sum() > 5 else "")
            return f"wrong only in some {unit}: {int(bad.sum())} of {len(bad)} ({some})"
    return None


def symptom_of(state: Record, name: str, proof: Finding) -> tuple[str, tuple[tuple[float, float], ...]]:
    """The words, and (backprop, true) for some entries."""
    bench, gap, sides = state.bench, proof.gap, state.sides.get(proof.link) if proof.probe is Probe.EXACT else None
    gradient, truth = (sides[0][name], sides[1][name]) if sides else (bench.real.gradients[name], None)
    if proof.link is Link.RUN and gradient is not None and truth is not None:  # only a short one is kept whole
        shape = bench.replay.step.local(name).shape
        gradient, truth = (
            (t.view(shape) for t in (gradient, truth)) if truth.numel() == shape.numel() else (gradient, None)
        )
    extent, entries = None, []
    if truth is not None:
        g, n = real_entries(torch.zeros_like(truth) if gradient is None else gradient), real_entries(truth)
        chosen = (
            _some_entries(n.abs() + g.abs(), ENTRIES_PLOTTED) + (g - n).abs().topk(min(20, len(g))).indices.tolist()
        )
        entries = list(zip(g[chosen].tolist(), n[chosen].tolist(), strict=True))
        extent = None if gradient is None else extent_of(gradient, truth, gap.error)
    elif gradient is not None and proof.link is Link.RULE and _may_wiggle(state):
        entries = _wiggle_entries(state, name, gradient)
        typical = gap.size / len(real_entries(gradient).nonzero()) ** 0.5 if gap.backprop else 0.0
        right = sum(abs(g - n) < 0.01 * typical for g, n in entries)
        if len(entries) == ENTRIES_WIGGLED and right >= len(entries) / 4:
            extent = f"wrong only in some entries: {right} of the {len(entries)} that were wiggled are right"
    scale = bench.real.scale
    return kind_of(gap, missing=gradient is None, extent=extent), tuple((g / scale, n / scale) for g, n in entries)


def _some_entries(weights: Tensor, count: int) -> list[int]:
    active = weights.nonzero().flatten()
    return list(active[random.Random(0).sample(range(len(active)), min(count, len(active)))].tolist())


def _may_wiggle(state: Record) -> bool:
    return state.bench.is_small and state.bench.peers.size == 1 and not state.bench.is_coarse


def _wiggle_entries(state: Record, name: str, gradient: Tensor) -> list[tuple[float, float]]:
    entries, reference = real_entries(gradient), state.inspections[0].reference
    chosen = _some_entries(entries, ENTRIES_WIGGLED)
    return [(float(entries[index]), slope_at(state.bench, reference, name, index)) for index in chosen]
