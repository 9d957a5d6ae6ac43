"""Stop a backward pass at chosen kernels, to try each on its own. No other layer's rounding reaches such a trial."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

from gradguard.constants import KERNEL_TARGET, KERNEL_TOLERANCE
from gradguard.errors import is_out_of_memory
from gradguard.measure.bench import Bench
from gradguard.measure.comparison import backward_steps
from gradguard.measure.findings import Finding, finding_of
from gradguard.measure.kernels import slopes, twins
from gradguard.measure.kernels.trial import Answer, Trial
from gradguard.measurement import FINE, Link, Measurement, Probe, Standard
from gradguard.tape.evaluate import Evaluation, Pass
from gradguard.tape.patterns import Noise
from gradguard.tape.schedule import Tap
from gradguard.tape.tape import Entry, Kernel, Step
from gradguard.tensors import is_coarse, is_dense, to_floats

T = TypeVar("T")
IN_16_BITS = Standard(KERNEL_TOLERANCE, KERNEL_TARGET)
Measure = Callable[[Trial], dict[int, Answer]]


class Visit(Generic[T]):
    """A kernel need not take other values than its own. One that raises has no result."""

    def __init__(self, bench: Bench, kernels: Collection[Kernel], attempt: Callable[[Trial], T]) -> None:
        self._bench, self._kernels, self._attempt = bench, kernels, attempt
        self._noise = Noise(bench.replay.next_seed()) if kernels else None
        self.results: dict[Kernel, T] = {}

    def tap(self, step: Step) -> Tap | None:
        if type(step) is not Entry or step.kernel not in self._kernels:
            return None
        return Tap(partial(self._visit, step), [*step.kernel.operands, *filter(None, step.cotangents)])

    def run(self) -> dict[Kernel, T]:
        """In a pass of its own."""
        if self._bench.peers.any(bool(self._kernels)):
            self._bench.run(backward_steps(self._bench, self.tap), Pass(), is_frugal=True)
        return self.results

    def _visit(self, step: Entry, evaluation: Evaluation) -> None:
        launcher = evaluation.launcher(step.kernel)
        cotangents = [view and evaluation.value(view).to(view.dtype) for view in step.cotangents]
        assert self._noise is not None
        try:
            if all(map(is_dense, launcher.operands)):
                self.results[step.kernel] = self._attempt(Trial(launcher, launcher.narrow(), cotangents, self._noise))  # type: ignore[arg-type]
        except Exception as error:
            if is_out_of_memory(error):
                raise
        finally:
            evaluation.after_launches()


@dataclass(frozen=True)
class Asked:
    place: int
    """Among the kernel's tensors."""
    is_rule: bool
    """False for its own dtype against float32."""
    standard: Standard
    answer: Answer


def _is_noisy(kernel: Kernel) -> bool:
    """Rounding swamps a difference of its outputs if it sums many entries into each, as a loss does."""
    taken = max((view.entries for view, moves in zip(kernel.operands, kernel.moving, strict=True) if moves), default=0)
    return max((view.entries for view in kernel.outputs if view), default=0) ** 2 <= taken


def _ask(twin: Measure, rule: Measure, trial: Trial) -> list[Asked]:
    """Its own dtype against float32 where it takes that, and its rule where no pass could read its differences."""
    launcher, asked = trial.launcher, []
    finest = launcher.finest()
    if is_coarse(launcher.epsilon) and finest is not launcher:
        asked += [Asked(launcher.places[i], False, IN_16_BITS, answer) for i, answer in twin(trial).items()]
    if is_coarse(finest.epsilon) or _is_noisy(launcher.kernel):
        standard = IN_16_BITS if is_coarse(finest.epsilon) else FINE
        asked += [
            Asked(launcher.places[i], True, standard, answer) for i, answer in rule(trial.through(finest)).items()
        ]
    return asked


QUICKLY = partial(_ask, twins.quickly, slopes.quickly)
"""At a few launches, and with no wait for the device."""
WITH_CURVATURE = partial(_ask, twins.quickly, partial(slopes.quickly, curved=True))
CAREFULLY = partial(_ask, twins.carefully, slopes.carefully)
"""With error bars for rounding, kinks and jumps, at a few hundred launches."""

Results = dict[Kernel, list[tuple[Asked, Finding]]]


def read(asked: dict[Kernel, list[Asked]], *, is_confirmed: bool) -> Results:
    figures = iter(to_floats(figure for each in asked.values() for one in each for figure in one.answer.figures))
    results: Results = {kernel: [] for kernel in asked}
    for kernel, each in asked.items():
        for one in each:
            if (gap := one.answer.gap(*(next(figures) for _ in one.answer.figures))) is not None:
                alone = Measurement(Link.KERNEL, {}, Probe.APART, is_confirmed, one.standard, sites=(kernel.site,))
                results[kernel].append((one, finding_of(alone, gap)))
    return results


def spoken_for(bench: Bench, kernel: Kernel, results: list[tuple[Asked, Finding]]) -> dict[str, Finding]:
    """One finding for each tensor behind it.

    An operand is known as well as its bluntest finding says. Of those that agree the sharpest speaks, as a tiny one
    carries little.
    """

    def gravity(pair: tuple[Asked, Finding], *, of_bluntness: int) -> tuple[bool, bool, float]:
        finding = pair[1]
        resolution = finding.limit / finding.gap.unit if finding.agrees and finding.gap.unit else 0.0
        return not finding.agrees, finding.is_fault, of_bluntness * resolution

    of_operand = {pair[0].place: pair for pair in sorted(results, key=partial(gravity, of_bluntness=1))}
    speaks: dict[str, Finding] = {}
    for one, finding in sorted(of_operand.values(), key=partial(gravity, of_bluntness=-1)):
        speaks.update(dict.fromkeys(behind_operands(bench, kernel, [one.place]), finding))
    return speaks


def behind_operands(bench: Bench, kernel: Kernel, places: Collection[int]) -> list[str]:
    slots, tape = {kernel.operands[place].slot for place in places}, bench.tape
    edges = tape.nodes[kernel.node].edges if kernel.node in tape.nodes else []
    return bench.groups.behind_edges(e for e in edges if e and (e not in tape.edges or tape.edges[e].slot in slots))


def measurements_of(bench: Bench, kernel: Kernel, results: list[tuple[Asked, Finding]]) -> Iterator[Measurement]:
    speaks = spoken_for(bench, kernel, results)
    for finding in {id(finding): finding for finding in speaks.values()}.values():
        gaps = {name: finding.gap for name, own in speaks.items() if own is finding and name in bench.real.gradients}
        yield Measurement(Link.KERNEL, gaps, Probe.APART, finding.is_confirmed, finding.standard, sites=(kernel.site,))
