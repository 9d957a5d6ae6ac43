"""The rounding error of the terms that are summed into a gradient, from the step's own backward."""

import random
from collections.abc import Iterator

from gradguard.measurement import Gap, Measurement, Probe, Question, Weight
from gradguard.methods.bench import Bench
from gradguard.methods.gaps import exact_gaps
from gradguard.replay.plan import Plan


def repeated(bench: Bench, question: Question) -> Iterator[Measurement]:
    """A backward is linear, so with a scaled cotangent only its rounding changes. The setting is how often."""
    replay, norm = bench.replay, bench.profile().norm
    errors, factors = dict.fromkeys(question.tensors, 0.0), random.Random(0)
    # The real gradient may hold more than the backward gave it, so it is the yardstick only for a single repeat.
    first = bench.backprop.gradients if question.setting == 1 else None
    for _ in range(question.setting):
        factor = factors.uniform(0.5, 1)
        plan = Plan(backward=True, wanted=question.tensors, cotangent=factor, recomputed=lambda site: True)
        again = {name: g if g is None else g / factor for name, g in replay.run_unrecorded(plan).gradients.items()}
        first = first or again
        for name, gap in exact_gaps(again, first, replay.peers).items():
            errors[name] = max(errors[name], gap.size)
    gaps = {name: Gap(norm[name], norm[name], 0.0, error=error) for name, error in errors.items()}
    bench.rounding |= gaps
    yield Measurement(question, gaps, Probe.EXACT, Weight.PROOF if question.setting > 1 else Weight.GLANCE)


def recalled(bench: Bench, question: Question) -> Iterator[Measurement]:
    norm = bench.profile().norm
    gaps = {name: Gap(norm[name], norm[name], 0.0, error=bench.rounding[name].error) for name in question.tensors}
    yield Measurement(question, gaps, Probe.EXACT, Weight.GLANCE)
