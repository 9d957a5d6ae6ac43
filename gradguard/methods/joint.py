"""Many tensors at once, along one direction in which each of them weighs the same."""

from collections.abc import Iterator

from gradguard.measurement import Gap, Link, Measurement, Probe, Question, Standard, Weight
from gradguard.methods.bench import Bench
from gradguard.methods.profile import Profile, Scaling
from gradguard.methods.readers import Reading, SlopeReader, Stencil
from gradguard.methods.steps import is_linear_along, scaling_for


def glance(bench: Bench, question: Question) -> Iterator[Measurement]:
    """One replay or two, and no error bar. At a setting other than the first it always looks at both sides."""
    profile, reader = tested(bench, question), bench.reader(question.reference)
    if reader.wide:
        scaling = scaling_for(reader, profile, question.tensors, question.null)
        one_sided = not question.setting and is_linear_along(profile, scaling)
        stencil = Stencil.ONE_SIDED if one_sided else Stencil.CENTRAL
        gaps = shared_out(reader.misfit(profile.direction(scaling), stencil, profile.gradients), profile, scaling)
        yield Measurement(question, gaps, Probe.RANDOM, Weight.GLANCE, standard_of(reader))


def at_random(bench: Bench, question: Question) -> Iterator[Measurement]:
    yield _with_error_bar(bench, question, Probe.RANDOM)


def along_gradients(bench: Bench, question: Question) -> Iterator[Measurement]:
    yield _with_error_bar(bench, question, Probe.ALONG)


def _with_error_bar(bench: Bench, question: Question, probe: Probe) -> Measurement:
    profile, reader = tested(bench, question), bench.reader(question.reference)
    reader.measure_noise()
    scaling = scaling_for(
        reader, profile, question.tensors, question.null, question.setting, aligned=probe is Probe.ALONG
    )
    reading = reader.misfit(profile.direction(scaling), Stencil.WITH_ERROR, profile.gradients)
    return Measurement(question, shared_out(reading, profile, scaling), probe, Weight.DOUBT, standard_of(reader))


def tested(bench: Bench, question: Question) -> Profile:
    """A real gradient that is only rounding claims that the true one is zero."""
    profile = bench.profile(question.link, question.reference)
    return profile if question.link is Link.RULE else profile.without(question.null)


def shared_out(misfit: Reading, profile: Profile, scaling: Scaling) -> dict[str, Gap]:
    """Each tensor's gap, if it alone were to blame for the whole misfit."""
    size, error = abs(float(misfit.slope)), float(misfit.error)
    return {
        name: Gap(
            size / step, profile.norm[name], profile.norm[name], 1.0, error / step, yardstick=scaling.change / step
        )
        for name, step in scaling.steps.items()
    }


def standard_of(reader: SlopeReader) -> Standard:
    return Standard.at(max(reader.epsilon, reader.kernel_epsilon))
