"""What a guard keeps in a checkpoint: plain types only, under a format version."""

from typing import Any

from gradguard.guard.announcements import Announcements
from gradguard.guard.coverage import Coverage
from gradguard.guard.options import Options
from gradguard.guard.schedule import Schedule

FORMAT_VERSION = 1


class State:
    def __init__(self, options: Options) -> None:
        self.schedule = Schedule(options.every_n_steps, options.max_overhead)
        self.coverage = Coverage(options.max_tensors)
        self.announcements = Announcements()

    def save(self) -> dict[str, Any]:
        parts = {
            "schedule": self.schedule.state(),
            "coverage": self.coverage.state(),
            "said": self.announcements.state(),
        }
        return {"format_version": FORMAT_VERSION, **parts}

    @classmethod
    def load(cls, options: Options, saved: dict[str, Any]) -> "State":
        """Raises ``ValueError`` for a state that this release cannot read."""
        state = cls(options)
        try:
            if saved["format_version"] > FORMAT_VERSION:
                raise ValueError(
                    f"it has format version {saved['format_version']}, and this gradguard reads up to {FORMAT_VERSION}"
                )
            state.schedule.load(saved["schedule"])
            state.coverage.load(saved["coverage"])
            state.announcements.load(saved["said"])
        except (KeyError, TypeError) as error:
            raise ValueError(f"it is damaged ({type(error).__name__}: {error})") from error
        return state
