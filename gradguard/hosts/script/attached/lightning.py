"""For Lightning's ``Trainer``."""

from typing import Any

from gradguard.hosts.lightning.callback import GradGuard
from gradguard.hosts.script.attached.base import AttachedGuard


class Attached(AttachedGuard, GradGuard):
    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        self._resolve_names(pl_module)

    def detach(self) -> None:
        """Lightning has sent its last event."""
