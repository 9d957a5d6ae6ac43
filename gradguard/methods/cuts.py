"""What cuts take from the gradient."""

from collections.abc import Collection, Iterator

from gradguard.measurement import Measurement, Probe, Question, Weight
from gradguard.methods.bench import Bench
from gradguard.methods.directions import Direction
from gradguard.methods.joint import shared_out, standard_of, tested
from gradguard.methods.readers import LossReader, Reading, SlopeReader, Stencil
from gradguard.methods.steps import is_linear_along, scaling_for
from gradguard.report import Site
from gradguard.step.capture import Gradients


class Reconnected(SlopeReader):
    """The slope that the loss would have if ``gradients`` were right and the ``free`` cuts were not there.

    Gradients that are known to be right need not be given, which halves the replays.
    """

    def __init__(self, held: LossReader, free: Collection[Site], gradients: Gradients | None) -> None:
        self.replay, self.plan, self.loss, self.kernel_epsilon = held.replay, held.plan, held.loss, held.kernel_epsilon
        self._held, self._free, self._gradients = held, free, gradients

    def read(self, direction: Direction, stencil: Stencil) -> Reading:
        free = self._held.read(direction, stencil, self._free)
        if self._gradients is None:
            return free
        held = self._held.misfit(direction, stencil, self._gradients)
        return Reading(free.slope - held.slope, free.error + held.error)


def effect(bench: Bench, question: Question) -> Iterator[Measurement]:
    """Above the first setting, the question is about few enough tensors to speak for each."""
    profile = tested(bench, question)
    reader = Reconnected(bench.loss_reader(question.reference), question.sites, profile.gradients)
    scaling = scaling_for(reader, profile, question.tensors, question.null)
    clean = Stencil.ONE_SIDED if is_linear_along(profile, scaling) else Stencil.CENTRAL
    reading = reader.misfit(
        profile.direction(scaling), clean if reader.exact else Stencil.WITH_ERROR, profile.gradients
    )
    weight = Weight.PROOF if question.setting else Weight.DOUBT
    yield Measurement(question, shared_out(reading, profile, scaling), Probe.RANDOM, weight, standard_of(reader))
