"""Differences through compiled code that draws its own random numbers. No tape can follow those draws.

They are taken in the step's own dtypes, with no branch held, so their error bars are wide.
"""

from collections.abc import Collection, Iterator
from dataclasses import replace
from statistics import median

from numpy import cbrt

from gradguard.constants import DIRECTIONS, LONGEST_STEP, MARGIN, STEP_RATIO
from gradguard.errors import Abort
from gradguard.measure.bench import Bench
from gradguard.measure.confirm import estimate_gaps
from gradguard.measure.directions import Direction
from gradguard.measure.findings import differs, is_settled
from gradguard.measure.profile import Profile, in_groups
from gradguard.measure.screen import pooled
from gradguard.measurement import Link, Measurement, Probe, Standard
from gradguard.replay.domains import OF_VALUES
from gradguard.replay.plan import Observer, Plan
from gradguard.tensors import EPSILON

STRIDES = (1, STEP_RATIO, 1 / STEP_RATIO)


class _Compiled:
    def __init__(self, bench: Bench, profile: Profile) -> None:
        self._bench, self._profile, self._replay = bench, profile, bench.replay
        local, real = bench.replay.run_compiled(Plan()).loss, bench.real.loss
        if bench.peers.any(not abs(local - real) <= MARGIN * bench.epsilon * abs(real)):
            raise Abort("the compiled step gives a different loss when it runs again.", ways_out=True)
        self._origin = self._total(local)
        reaches = [profile.reach(name) for name in bench.names if profile.norm[name]]
        self._digit = EPSILON[bench.tape.loss.dtype] * abs(self._origin)  # type: ignore[union-attr]
        self._rounding = max([self._digit, *(bench.epsilon * reach for reach in reaches)])
        self._may_assert = bench.peers.any(bench.replay.step.device.type != "cpu" and _may_assert(bench))

    def _total(self, loss: float) -> float:
        return self._bench.peers.total(loss * self._replay.scale)

    def _at(self, shift: Direction) -> float:
        if self._may_assert:  # compiled code cannot be kept in range, so this raises if the shift leaves it
            self._replay.watch(Plan(shift=shift), Observer)
        return self._total(self._replay.run_compiled(Plan(shift=shift)).loss) - self._origin

    def slopes(self, direction: Direction) -> tuple[float, float, float]:
        """At whichever step first gives a small error, or else the least."""
        epsilon, predicted = self._bench.epsilon, self._bench.peers.total(direction.dot(self._profile.gradients))
        moves = median(
            abs(part.step) / self._profile.extent(n, aligned=hasattr(part, "gradient"))
            for n, part in direction.parts.items()
        )
        usual = max(self._rounding / epsilon**0.5 / 2 / direction.change, cbrt(epsilon) / STEP_RATIO / moves)
        readings = []
        longest = LONGEST_STEP * max(1, 0.1 / moves)
        steps = [min(usual * stride, longest) for stride in STRIDES]
        # In 16 bits a small tensor, such as a bias, has to move much further to stand clear of the rounding.
        steps += [longest * STEP_RATIO, longest * STEP_RATIO**2] * bool(self._bench.is_coarse and usual > longest)
        for step in dict.fromkeys(steps):
            far_left, left, right, far_right = (self._at(direction.times(k * step)) / abs(k) for k in (-2, -1, 1, 2))
            near, far = (right - left) / 2, (far_right - far_left) / 2
            kink = (right + left) - (far_right + far_left) / 2  # curvature cancels in this, a corner does not
            error = max(abs(near - far) + abs(kink) / 2, self._digit / 2) / step
            # So long a step may agree with backprop. It cannot accuse it.
            readings.append((near / step, predicted, max(error, abs(near / step - predicted) / 2 * (step > longest))))
            if MARGIN * readings[-1][2] < Standard.at(epsilon).tolerance * direction.change:
                break
        return min(readings, key=lambda reading: reading[2])

    def misfit(self, direction: Direction) -> tuple[float, float]:
        slope, predicted, error = self.slopes(direction)
        return slope - predicted, error


def _may_assert(bench: Bench) -> bool:
    """A float may also become an index."""
    calls = bench.tape.calls()
    return any(call.traits.name in OF_VALUES or (call.traits.name == "_to_copy" and call.rule) for call in calls)


def through_compiled_code(bench: Bench, profile: Profile, names: Collection[str]) -> Iterator[Measurement]:
    if not (names := [name for name in names if profile.norm[name] and name not in profile.idle]):
        return
    code, standard = _Compiled(bench, profile), Standard.at(bench.epsilon)
    for aligned in (False, True):
        found = pooled(Link.WHOLE, profile, profile.scaling(names, aligned=aligned), code.misfit, standard)
        if is_settled(found) or differs(found):
            break
    yield found
    for group in () if is_settled(found) else in_groups(list(names)):
        gaps = estimate_gaps(code.slopes, profile, group, DIRECTIONS if differs(found) else 1)
        yield replace(found, gaps=gaps, probe=Probe.APART, is_confirmed=True)
