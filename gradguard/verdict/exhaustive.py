"""Wiggle every entry in turn, for the exact distance."""

from dataclasses import replace

import torch
from torch import Tensor

from gradguard.probes.directions import Direction, EntryPart
from gradguard.probes.gaps import exact_gaps
from gradguard.probes.gauges import Gauge
from gradguard.probes.profile import Profile
from gradguard.progress import Progress
from gradguard.tensors import real_entries, widest_dtype
from gradguard.verdict.case import Case, Findings
from gradguard.verdict.standards import TOLERANCE


def wiggle_every_entry(case: Case, findings: Findings) -> Findings:
    gauge, replay = findings.gauge, case.replay
    assert gauge is not None
    real = case.backprop.gradients
    profile = Profile(replay, real)
    sizes = {name: len(real_entries(replay.step.local(name))) for name in real}
    replay.progress = Progress("wiggling every entry", total=2 * sum(sizes.values()))
    truth = {name: _differences(gauge, name, replay.step.local(name), profile.size[name]) for name in real}

    gaps = exact_gaps(real, truth, replay.peers)
    judged = {name: gaps[name] for name in [*findings.resolution, *findings.broken]}
    missed = [
        n
        for n, gap in judged.items()
        if gauge.exact and gap.size > max(TOLERANCE, 2 * findings.resolution.get(n, 0)) * gap.true
    ]
    broken = {name: gaps[name] for name in [*findings.broken, *missed]}
    distances = {name: gap.distance.distance for name, gap in judged.items()}
    note = f"Each of the {sum(sizes.values())} entries was wiggled in turn."
    distance = max(distances.values(), default=0.0)
    return replace(
        findings,
        distance=distance,
        distances=distances,
        broken=broken,
        subject=real,
        truth=truth,
        notes=[*findings.notes, note],
    )


def _differences(gauge: Gauge, name: str, weight: Tensor, size: float) -> Tensor:
    entries = real_entries(weight).abs().clamp_min(size / 10).tolist()
    steps = [gauge.epsilon ** (1 / 3) * entry for entry in entries]
    slopes = [gauge.read(Direction({name: EntryPart(i, step)}), 2).slope / step for i, step in enumerate(steps)]
    found = torch.tensor(slopes, dtype=widest_dtype(weight.device), device=weight.device)
    return (torch.view_as_complex(found.view(-1, 2)) if weight.is_complex() else found).view(weight.shape)
