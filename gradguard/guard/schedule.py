"""When to check."""

from collections import deque
from math import ceil
from statistics import median
from typing import Any

EARLY = (0, 3, 15)
"""By default these batches are checked whatever it costs: most faults are there from the start."""
LEAST_SHARE = 0.25
"""However much the NaN watch takes, checks keep this share of the budget."""
AIM = 0.9
"""The share of the budget that is planned for. Timed from outside, a run pays a little more than our clock shows."""
HOOK_SECONDS = 3e-4
"""Set aside for each batch's calls into the callback, which its own clock does not see."""
LEAST_SECONDS, MOST_STEPS = 60.0, 50
MOST_STEPS_ON_A_GPU = 1000
"""Next to 16 bits, products take 15 times as long in float32 on an H100, and 128 times in float64 on an RTX 4090."""


class Schedule:
    def __init__(self, every_n_steps: int | None, max_overhead: float) -> None:
        self._every, self._budget = every_n_steps, max_overhead
        self.next_batch = 0
        self.training_seconds = self.check_seconds = self.watch_seconds = 0.0
        self._steps: deque[float] = deque(maxlen=64)
        self._checks: deque[float] = deque(maxlen=3)
        self._owed = False
        self._idle = 0

    def claim(self, batch: int, *, only_early: bool = False) -> bool:
        """Whether a check is due. It stays due until a batch allows it."""
        if self._every is not None:
            self._owed |= batch % self._every == 0
        elif not only_early or self.next_batch <= EARLY[-1] + self._idle:
            self._owed |= batch >= self.next_batch
        return self._owed

    def is_ripe(self, batch: int) -> bool:
        """Whether this batch would be the first to claim a check that is spaced by the clock."""
        return self._every is None and not self._owed and batch >= self.next_batch > EARLY[-1] + self._idle

    def hurry(self) -> None:
        self._owed = True

    def wait(self) -> None:
        """The batch that was due had no gradient, so the early checks that are left move back by one."""
        self._idle += 1

    def may_claim(self, batch: int) -> bool:
        """Whether a later batch will be due, if the check that is owed now is made."""
        return batch >= self.next_batch if self._every is None else batch % self._every == 0

    def trained(self, seconds: float) -> None:
        self.training_seconds += seconds
        self._steps.append(seconds)

    def checked(self, batch: int, seconds: float) -> None:
        self._owed = False
        self._checks.append(seconds)
        self.next_batch = self.after(batch)

    def after(self, batch: int) -> int:
        if self._every is not None:
            return (batch // self._every + 1) * self._every
        early = [each + self._idle for each in EARLY]
        if batch < early[-1] or not self._steps or not self._checks:
            return next((each for each in early if each > batch), batch + EARLY[1])
        step = max(median(self._steps), 1e-6)
        share = AIM * self._budget - self.watch_seconds / self.training_seconds - HOOK_SECONDS / step
        share = max(share, LEAST_SHARE * self._budget)
        debt = max(0.0, self.check_seconds - share * self.training_seconds)
        return batch + max(1, ceil((debt + median(self._checks)) / (share * step)))

    def patience(self, running: float, *, on_gpu: bool = False) -> float:
        """The default time limit of a check. The batch that is ``running`` stands in until one has ended."""
        step = median(self._steps or [running])
        roomy = MOST_STEPS_ON_A_GPU * step if on_gpu else 0.0
        return max(LEAST_SECONDS, MOST_STEPS * step, roomy)

    @property
    def overhead(self) -> float:
        return (self.check_seconds + self.watch_seconds) / max(self.training_seconds, 1e-9)

    def costs(self) -> tuple[float, float]:
        """Seconds for the latest check, and for a usual step."""
        return self._checks[-1] if self._checks else 0.0, median(self._steps or [0.0])

    @property
    def is_in_debt(self) -> bool:
        """Whether the checks that the default schedule makes at any price have yet to be paid off."""
        return self._every is None and self.check_seconds > self._budget * self.training_seconds

    def state(self) -> dict[str, Any]:
        seconds = {"training": self.training_seconds, "checks": self.check_seconds, "watch": self.watch_seconds}
        return {
            "next_batch": self.next_batch,
            "seconds": seconds,
            "step_costs": list(self._steps),
            "check_costs": list(self._checks),
        }

    def load(self, state: dict[str, Any]) -> None:
        self.next_batch = state["next_batch"]
        self.training_seconds, self.check_seconds, self.watch_seconds = (
            state["seconds"][k] for k in ("training", "checks", "watch")
        )
        self._steps.extend(state["step_costs"])
        self._checks.extend(state["check_costs"])
