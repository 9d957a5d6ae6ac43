"""Wiggle every entry in turn, for the exact distance."""

from collections.abc import Iterator

import torch
from numpy import cbrt
from torch import Tensor

from gradguard.constants import STEP_RATIO
from gradguard.measurement import Link, Measurement, Probe, Question, Weight
from gradguard.methods.bench import Bench
from gradguard.methods.comparison import with_recalled_rounding
from gradguard.methods.directions import Direction, EntryPart
from gradguard.methods.gaps import exact_gaps
from gradguard.methods.readers import SlopeReader, Stencil
from gradguard.progress import Progress
from gradguard.tensors import real_entries, widest_dtype


def wiggle(bench: Bench, question: Question) -> Iterator[Measurement]:
    replay, sizes = bench.replay, bench.profile().size
    reader = bench.reader(question.reference) if question.reference.balanced else bench.loss_reader(question.reference)
    real = {name: bench.backprop.gradients[name] for name in question.tensors}
    entries = sum(len(real_entries(replay.step.local(name))) for name in real)
    replay.progress = Progress("wiggling every entry", total=2 * entries)
    truth = {name: _differences(reader, name, replay.step.local(name), sizes[name]) for name in real}
    bench.compared[Link.WHOLE, question.reference] = real, truth
    gaps = with_recalled_rounding(bench, exact_gaps(real, truth, replay.peers))
    weight = Weight.PROOF if reader.exact else Weight.GLANCE
    yield Measurement(question, gaps, Probe.EXACT, weight, bench.standard)


def _differences(reader: SlopeReader, name: str, weight: Tensor, size: float) -> Tensor:
    steps = (cbrt(reader.epsilon) * real_entries(weight).abs().clamp_min(size / STEP_RATIO)).tolist()
    directions = (Direction({name: EntryPart(index, step)}) for index, step in enumerate(steps))
    slopes = [
        reader.read(direction, Stencil.CENTRAL).slope / step for direction, step in zip(directions, steps, strict=True)
    ]
    found = torch.tensor(slopes, dtype=widest_dtype(weight.device), device=weight.device)
    return (torch.view_as_complex(found.view(-1, 2)) if weight.is_complex() else found).view(weight.shape)
