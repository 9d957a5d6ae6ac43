"""The real gradient against the tape's backward in a wider dtype, on the values that the real forward had.

A wide forward would drift from the real one, and take the gradient along. With the real values kept, only the rounding
of the backward is left. Its error bar comes from imitating it, so the backward under test cannot excuse itself.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from gradguard.constants import ACCUMULATION, DIRECTIONS, MARGIN, ROUNDING_SAMPLES
from gradguard.errors import Abort
from gradguard.measure.bench import Bench
from gradguard.measure.findings import findings_of, is_only_rounding
from gradguard.measure.gaps import exact_gaps
from gradguard.measure.sweeps import arrivals
from gradguard.measurement import Gap, Link, Measurement, Probe
from gradguard.step.capture import Gradients
from gradguard.tape.evaluate import Evaluation, Pass
from gradguard.tape.patterns import Projection
from gradguard.tape.rounding import Imitation
from gradguard.tape.schedule import Tap
from gradguard.tape.tape import SEED, Arrival, Call, Flow, Step, View
from gradguard.tensors import EPSILON

Taps = Callable[[Step], Tap | None]


def backward_steps(bench: Bench, *taps: Taps) -> Iterator[Call | Tap]:
    for step in bench.tape.steps:
        yield from [step] if isinstance(step, Call) else filter(None, (tap(step) for tap in taps))


class Comparison:
    """Only a projection of each gradient is kept."""

    def __init__(self, bench: Bench, names: Collection[str], taps: Taps = lambda step: None) -> None:
        self._bench, self._project = bench, Projection(bench.replay.next_seed())
        self.real = self._project.each({name: bench.real.gradients[name] for name in names})
        self.repeats_forward = not bench.peers.any(bench.tape.loss_value != bench.real.loss) and not bench.is_compiled
        """Otherwise the tape's values are not the real ones to the last bit, and nothing is gained by keeping them."""
        self._has_no_wider = bench.epsilon <= EPSILON[bench.wide]
        """Then the backward is compared with one that rounds otherwise."""
        self.terms = Pass(
            bench.wide,
            keeps_values=self.repeats_forward or not bench.is_coarse,
            imitation=Imitation(bench.replay.next_seed()) if self._has_no_wider else None,
        )
        self.loss, self.dtype_of_norms = 0.0, bench.wide
        self.wide = self._gradients(names, self.terms, taps, is_first=True)
        self.gaps = exact_gaps(self.real, self.wide, bench.peers)

    def _gradients(self, names: Collection[str], terms: Pass, *taps: Taps, is_first: bool = False) -> Gradients:
        bench, found, losses = self._bench, dict[str, Tensor | None].fromkeys(names), list[Tensor]()
        arrival = arrivals(bench.tape, names, lambda name, gradient: found.update({name: self._project(gradient)}))

        def at_the_loss(evaluation: Evaluation) -> None:
            losses.append(evaluation.value(loss).sum())

        def tap(step: Step) -> Tap | None:
            if is_first and type(step) is Flow and step.sender == SEED:
                return Tap(at_the_loss, [loss])
            return arrival(step) if type(step) is Arrival else None

        assert bench.tape.loss is not None
        loss: View = bench.tape.loss
        is_frugal = bench.has_opaque_kernels or (terms.dtype is not None and not terms.keeps_values)
        bench.run(backward_steps(bench, tap, *taps), terms, is_frugal=is_frugal)
        self.loss = (float(losses[0]) if losses else bench.tape.loss_value) if is_first else self.loss
        return found

    @cached_property
    def apart(self) -> list[str]:
        """The tensors whose gap is beyond the tolerance."""
        found = findings_of(Measurement(Link.RUN, self.gaps, Probe.EXACT, False, self._bench.standard))
        return [name for name, finding in found.items() if finding.is_suspect]

    @cached_property
    def _repeated(self) -> Gradients:
        return self._gradients(self.apart, Pass())

    def strays(self, names: Collection[str]) -> list[str]:
        """Those whose gap the tape does not share, even in the step's own dtypes."""
        gaps = exact_gaps({name: self.real[name] for name in names}, self._repeated, self._bench.peers)
        return [name for name, gap in gaps.items() if gap.size > self.gaps[name].size / 2]

    def with_rounding(self, true_norms: Mapping[str, float]) -> Iterator[Measurement]:
        """``true_norms`` are from a wide forward too, where a gradient that cancels does so to the last digits."""
        bench, errors = self._bench, {name: list[Gap]() for name in self.apart}

        def measured(*, is_confirmed: bool) -> Measurement:
            gaps = {n: self._bounded(n, errors.get(n, []), true_norms.get(n)) for n in self.gaps}
            return Measurement(Link.RUN, gaps, Probe.EXACT, is_confirmed, bench.standard)

        def still_apart() -> list[str]:
            return [name for name, finding in findings_of(measured(is_confirmed=False)).items() if finding.is_suspect]

        for _ in range(ROUNDING_SAMPLES):
            if not (names := still_apart()):
                break
            terms = replace(self.terms, imitation=Imitation(bench.replay.next_seed()))
            for name, gap in exact_gaps(self._imitated(names, terms), self.wide, bench.peers).items():
                errors[name].append(self._for_partial_sums(gap))
        if names := still_apart():
            yield measured(is_confirmed=False)
            if self.strays(names) and not (self.repeats_forward or bench.is_compiled or self._is_close()):
                raise Abort("running the step again does not give the same loss and gradient.", ways_out=True)
            for name, noise in self._noise(names).items():
                # In a kernel that no tape sees into, noise could also be a race.
                most = max(gap.size for gap in errors[name]) * ACCUMULATION if bench.has_opaque_kernels else noise
                is_zero = true_norms.get(name, noise) <= bench.standard.tolerance * noise
                errors[name].append(Gap(size := noise if is_zero else min(noise, most), 0.0, size))
        yield measured(is_confirmed=True)

    def may_be_zero(self, name: str, true_norm: float) -> bool:
        """Whether this is no more than the wider dtype would leave of a gradient that is all rounding in the step's."""
        bench = self._bench
        finer = EPSILON[self.dtype_of_norms]
        coarser = min(bench.epsilon, EPSILON[torch.float32]) if self.dtype_of_norms == torch.float64 else bench.epsilon
        return bool(true_norm <= MARGIN**4 * bench.profile.real[name] * finer / coarser)

    def _imitated(self, names: Collection[str], terms: Pass) -> Gradients:
        """Compiled code rounds in other places, so its branches may differ from the recorded ones."""
        bench = self._bench
        if not bench.is_compiled:
            return self._gradients(names, terms)
        return self._gradients(names, replace(terms, keeps_values=False, free_branches=True))

    def _is_close(self) -> bool:
        bench = self._bench
        return not bench.peers.any(abs(bench.tape.loss_value - bench.real.loss) > 1e-6 * abs(bench.real.loss))

    def _for_partial_sums(self, gap: Gap) -> Gap:
        return gap if self._bench.is_coarse else Gap(ACCUMULATION * gap.size, gap.true, gap.true, 1.0)

    def _noise(self, names: Collection[str]) -> dict[str, float]:
        """A backward is linear, so with a scaled cotangent only the rounding inside its kernels changes."""
        bench, noise = self._bench, dict.fromkeys(names, 0.0)
        seeds = [step.gradient.slot for step in bench.tape.steps if type(step) is Flow and step.sender == SEED]
        for turn in range(DIRECTIONS):
            factor = 0.5 + (turn + 0.5) / DIRECTIONS / 2
            again = self._gradients(names, Pass(inputs={slot: factor * bench.tape.inputs[slot] for slot in seeds}))
            scaled = {name: g if g is None or not seeds else g / factor for name, g in again.items()}
            for name, gap in exact_gaps(scaled, self._repeated, bench.peers).items():
                noise[name] = max(noise[name], gap.size / 2**0.5)
        return noise

    def _bounded(self, name: str, errors: list[Gap], true_norm: float | None) -> Gap:
        gap, bench = self.gaps[name], self._bench
        size = max((error.size for error in errors), default=0.0)
        known = 0.0 if bench.hints.is_audit else bench.hints.only_rounding.get(name, 0.0) * abs(bench.replay.scale)
        if true_norm is not None and gap.backprop and (not bench.is_coarse or self.may_be_zero(name, true_norm)):
            if not (self._has_no_wider or name in self.apart) and self.may_be_zero(name, true_norm):
                size = gap.backprop  # it is what the forward's rounding makes of zero
            true_norm *= not (self._has_no_wider and true_norm <= MARGIN * size)
            zero = Gap(gap.backprop, gap.backprop, true_norm, error=size or min(gap.backprop, known / MARGIN))
            if is_only_rounding(zero, bench.standard):
                return zero
        if true_norm is not None and true_norm < size:  # where rounding is most of it, it is only roughly known
            return replace(gap, error=MARGIN * size)
        if not (errors and bench.is_coarse):
            return replace(gap, error=size)
        return replace(gap, error=size, length_error=max(*(error.excess for error in errors), size / MARGIN))
