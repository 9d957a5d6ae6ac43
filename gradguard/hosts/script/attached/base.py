"""What the guards that are attached to trainers share."""

from typing import Any

from gradguard.guard.guard import Guard
from gradguard.guard.host import Host
from gradguard.guard.options import Options
from gradguard.guard.run import Run
from gradguard.hosts.script.names import resolved


class AttachedGuard(Guard):
    def __init__(self, options: Options) -> None:
        super().__init__()
        self._options = options

    def state_dict(self) -> dict[str, Any]:
        return {}

    def _resolve_names(self, model: Any) -> None:
        self._options = resolved(self._options, model)

    def _begin(self, host: Host, *, resumed: bool) -> Run:
        host.is_attached = True  # type: ignore[attr-defined]
        return super()._begin(host, resumed=False)
