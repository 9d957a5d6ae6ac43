"""How far rounding alone can move a gradient, measured without running the backward under test."""

from dataclasses import dataclass, replace

from gradguard.probes.gaps import exact_gaps, rms
from gradguard.replay.plan import Plan
from gradguard.replay.replay import Outcome, Replay
from gradguard.step.capture import Gradients


@dataclass(frozen=True)
class Rounding:
    gradients: dict[str, float]
    loss: float


def measure_rounding(
    replay: Replay, plan: Plan, reference: Outcome, gradients: Gradients, *, samples: int, free_branches: bool
) -> Rounding:
    """Repeat the wide forward and backward, rounding each result as coarsely as the real step did."""
    sizes: dict[str, list[float]] = {name: [] for name in gradients}
    losses = []
    for _ in range(samples):
        outcome = replay.run(
            replace(plan, backward=True, rounding_seed=replay.next_seed(), free_branches=free_branches)
        )
        losses.append(outcome.loss - reference.loss)
        for name, gap in exact_gaps(gradients, outcome.gradients, replay.peers).items():
            sizes[name].append(gap.size)
    return Rounding({name: rms(values) for name, values in sizes.items()}, rms(losses))
