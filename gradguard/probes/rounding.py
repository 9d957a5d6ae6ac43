"""How far rounding alone can move a gradient, measured without running the backward under test."""

from dataclasses import replace

from gradguard.probes.gaps import Gap, exact_gaps
from gradguard.replay.plan import Plan
from gradguard.replay.replay import Replay
from gradguard.step.capture import Gradients


class Rounding:
    """Repeats of the wide forward and backward, with each result rounded as coarsely as the real step rounded it."""

    def __init__(self, replay: Replay, plan: Plan, loss: float, gradients: Gradients) -> None:
        self._replay, self._plan, self._loss, self._gradients = replay, plan, loss, gradients
        self.gaps: dict[str, list[Gap]] = {name: [] for name in gradients}
        self.loss = 0.0
        """The furthest that the loss has moved."""

    def sample(self, count: int) -> None:
        for _ in range(count):
            outcome = self._replay.run(replace(self._plan, backward=True, rounding_seed=self._replay.next_seed()))
            self.loss = max(self.loss, abs(outcome.loss - self._loss))
            rounded = {name: outcome.gradients[name] for name in self._gradients}
            for name, gap in exact_gaps(rounded, self._gradients, self._replay.peers).items():
                self.gaps[name].append(gap)
