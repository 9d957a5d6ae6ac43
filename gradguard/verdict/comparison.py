"""Did the real step follow the rule? Compare its gradient with the reference backward's, allowing for rounding."""

from dataclasses import dataclass, replace

from gradguard.errors import Inconclusive
from gradguard.probes.gaps import Gap, exact_gaps
from gradguard.probes.profile import Profile
from gradguard.probes.rounding import Rounding
from gradguard.replay.plan import Plan
from gradguard.verdict.case import Case
from gradguard.verdict.standards import TOLERANCE

CLOSE_IN_16_BITS = 0.04
"""A 16-bit gradient this close to the reference needs no measurement of its rounding."""
NULL = 1e-12
"""A reference gradient below this share of a typical one is float64's rounding around zero."""
FIRST_SAMPLES, MORE_SAMPLES = 2, 10
"""Rounding may act through a single scalar, so that a few samples say little. An accusation takes many."""


@dataclass(frozen=True)
class Comparison:
    gaps: dict[str, Gap]
    allowance: dict[str, float]
    """For the whole difference."""
    length_allowance: dict[str, float]
    """For the difference in length, where errors in many entries cancel."""

    def differing(self, gaps: dict[str, Gap] | None = None) -> list[str]:
        return [
            name
            for name, gap in (gaps or self.gaps).items()
            if not (gap.size <= self.allowance[name] and gap.excess <= self.length_allowance[name])
        ]

    def smallest_fault(self, name: str) -> float:
        gap = self.gaps[name]
        return (
            min(self.allowance[name] + gap.size, self.length_allowance[name] + gap.excess) / gap.true
            if gap.true
            else 1.0
        )


def compare(case: Case, plan: Plan, loss: float, profile: Profile) -> Comparison:
    """``loss`` and ``profile`` are the reference's."""
    replay = case.replay
    coarse = case.is_coarse
    gaps = exact_gaps(case.backprop.gradients, profile.gradients, replay.peers)
    close = CLOSE_IN_16_BITS if coarse else TOLERANCE

    def allowing(noise: dict[str, tuple[float, float]]) -> Comparison:
        whole, length = {}, {}
        for name, gap in gaps.items():
            size, excess = noise.get(name, (0.0, 0.0))
            whole[name] = max(close * gap.true, (3 if coarse else 30) * size)
            length[name] = max(close * gap.true, 5 * excess, size) if coarse else whole[name]
            null = gap.true <= max(3 * size, NULL * profile.typical(name))
            if null or (name in case.memory.null and profile.is_quiet(name)):
                # Around a true zero there is nothing but rounding, and its imitation is only a rough guide.
                whole[name] = length[name] = max(10 * whole[name], close * profile.typical(name))
        return Comparison(gaps, whole, length)

    known = case.memory.rounding
    comparison = allowing(
        {name: (known[name][0] * gap.true, known[name][1] * gap.true) for name, gap in gaps.items() if name in known}
    )
    # Compiled code rounds in other places, so its branches may differ from the recorded ones.
    rounding = Rounding(
        replay, replace(plan, free_branches=plan.free_branches or replay.recording.compiled), loss, profile.gradients
    )
    for count in (FIRST_SAMPLES, MORE_SAMPLES if coarse else 1):
        if not comparison.differing():
            return comparison
        rounding.sample(count)
        noise = {
            name: (max(g.size for g in found), max(g.excess for g in found)) for name, found in rounding.gaps.items()
        }
        known.update(
            {
                n: (size / gaps[n].true, excess / gaps[n].true)
                for n, (size, excess) in noise.items()
                if size < 0.1 * gaps[n].true
            }
        )
        comparison = allowing(noise)
    drift = abs(loss - replay.recording.loss)
    unfaithful = not drift <= 10 * rounding.loss + 4 * replay.recording.epsilon * abs(loss)
    if comparison.differing() and replay.peers.any(unfaithful):
        raise Inconclusive(f"the loss changes by {drift:.1e} in a wider dtype, which is more than rounding explains.")
    return comparison
