"""The real gradient against the reference backward's, with the real step's rounding as the error bar.

That rounding is imitated in the wider dtype, so the backward under test cannot excuse itself.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from math import hypot, inf

import torch

from gradguard.constants import ACCUMULATION, COARSE_TOLERANCE, DRIFT, MARGIN, ROUNDING_SAMPLES, TARGET, TOLERANCE
from gradguard.errors import Abort
from gradguard.measurement import Gap, Link, Measurement, Probe, Question, Reference, Weight
from gradguard.methods.bench import Bench
from gradguard.methods.gaps import differences, exact_gaps
from gradguard.replay.plan import Plan
from gradguard.step.capture import Gradients
from gradguard.tensors import EPSILON


def compare(bench: Bench, question: Question) -> Iterator[Measurement]:
    """The setting is the number of imitations. With none, the rounding is recalled from earlier."""
    truth = bench.profile(Link.RULE, question.reference).gradients
    real = bench.folded if question.reference.lean else bench.backprop.gradients
    gaps = exact_gaps(_of(question, real), truth, bench.replay.peers)
    bench.compared[Link.RUN, question.reference] = real, truth
    gaps = _with_rounding(bench, question.reference, gaps, question.setting)
    weight = Weight.DOUBT if question.setting >= ROUNDING_SAMPLES else Weight.GLANCE
    yield Measurement(question, gaps, Probe.EXACT, weight, bench.standard)


def compare_nearby(bench: Bench, question: Question) -> Iterator[Measurement]:
    """A gap counts as far as it survives a nudge of the weights, or lies between the real step and its replay.

    A fault changes little with the nudge, and rounding starts afresh. So the change in the gap also measures
    rounding that the imitation lacks, such as that of a kernel's partial sums.
    """
    replay, peers, reference = bench.replay, bench.replay.peers, question.reference.backward
    real, wide = _of(question, bench.backprop.gradients), bench.backward(reference).gradients
    gaps = exact_gaps(real, wide, peers)
    unrepeated = exact_gaps(real, replay.record_backward().gradients, peers)
    strays = {name for name, gap in gaps.items() if unrepeated[name].size > gap.size / 2}
    if strays and not _repeats_the_forward(bench):
        raise Abort("running the step again does not give the same loss and gradient.", ways_out=True)
    with replay.nudged(min(DRIFT * peers.max(replay.recording.epsilon), TARGET)):
        native = _of(question, replay.record(Plan(backward=True)).gradients)
        truth = replay.run(replace(bench.plan(reference), backward=True)).gradients
    nearby = exact_gaps(native, truth, peers)
    changes = exact_gaps(differences(real, wide), differences(native, truth), peers)
    gaps = _with_rounding(bench, reference, gaps, ROUNDING_SAMPLES)
    for name in gaps.keys() - strays:
        gap = gaps[name]
        factor = min(max(1.0, changes[name].size / 2**0.5 / (gap.error or inf)), ACCUMULATION)
        gaps[name] = bench.rounding[name] = replace(
            gap, error=factor * gap.error, length_error=factor * gap.length_error
        )
    here = replace(question, reference=reference, setting=ROUNDING_SAMPLES + 1)
    yield Measurement(here, dict(gaps), Probe.EXACT, Weight.GLANCE, bench.standard)
    for name in gaps.keys() - strays:
        if nearby[name].size <= gaps[name].size / 2:
            gaps[name] = replace(nearby[name], error=gaps[name].error, length_error=gaps[name].length_error)
    yield Measurement(question, gaps, Probe.EXACT, Weight.PROOF, bench.standard)


def _repeats_the_forward(bench: Bench) -> bool:
    """Watching a step can change a kernel's layout, and with it later draws. Compiled code rounds in its own way."""
    replay, recording, real = bench.replay, bench.replay.recording, bench.backprop.loss
    if bench.bit_exact or replay.peers.any(recording.compiled):
        return True
    if not replay.peers.any(bool(recording.checkpoints)):
        return False
    scatter = abs(replay.run_compiled(Plan()).loss - real)  # unwatched, so this is what atomics alone do
    drift = max(MARGIN * MARGIN * scatter, DRIFT * EPSILON[torch.float32] * abs(real))
    return not replay.peers.any(not abs(recording.loss - real) <= drift)


def with_recalled_rounding(bench: Bench, gaps: Mapping[str, Gap]) -> dict[str, Gap]:
    """Rounding grows with the gradient, except around a true zero."""
    recalled, negligible = dict(gaps), COARSE_TOLERANCE if bench.coarse else TOLERANCE
    for name in gaps.keys() & bench.rounding.keys():
        gap, earlier = gaps[name], bench.rounding[name]
        if earlier.true > negligible * earlier.error:
            growth = gap.true / earlier.true
            errors = hypot(gap.error, growth * earlier.error), hypot(gap.error, growth * earlier.length_error)
            recalled[name] = replace(gap, error=errors[0], length_error=errors[1])
        elif gap.true <= negligible * earlier.error:
            recalled[name] = replace(gap, error=hypot(gap.error, earlier.error))
    return recalled


def _with_rounding(bench: Bench, reference: Reference, gaps: dict[str, Gap], samples: int) -> dict[str, Gap]:
    if not samples:
        return with_recalled_rounding(bench, gaps)
    imitations = _imitations(bench, reference, samples)
    for name, gap in gaps.items():
        size, excess = (max(getattr(found[name], part) for found in imitations) for part in ("size", "excess"))
        coarse = replace(gap, error=size, length_error=max(excess, size / MARGIN))
        gaps[name] = bench.rounding[name] = coarse if bench.coarse else replace(gap, error=ACCUMULATION * size)
    return gaps


def _imitations(bench: Bench, reference: Reference, samples: int) -> list[dict[str, Gap]]:
    replay, wide, found = bench.replay, bench.backward(reference), bench.imitations.setdefault(reference, [])
    # Compiled code rounds in other places, so its branches may differ from the recorded ones.
    plan = replace(bench.backward_plan(reference), free_branches=reference.free_branches or replay.recording.compiled)
    while len(found) < samples:
        outcome = replay.run(replace(plan, rounding_seed=replay.next_seed()))
        found.append((abs(outcome.loss - wide.loss), exact_gaps(outcome.gradients, wide.gradients, replay.peers)))
    drift = abs(wide.loss - replay.recording.loss)
    explained = MARGIN * (MARGIN * max(moved for moved, _ in found) + replay.recording.epsilon * abs(wide.loss))
    if samples >= ROUNDING_SAMPLES and replay.peers.any(not drift <= explained):
        raise Abort(f"the loss changes by {drift:.1e} in a wider dtype, which is more than rounding explains.")
    return [gaps for _, gaps in found]


def _of(question: Question, gradients: Gradients) -> Gradients:
    return {name: gradients[name] for name in question.tensors}
