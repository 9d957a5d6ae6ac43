"""What the user has asked of the command, or of ``watch``."""

import os
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Request:
    options: dict[str, Any] = field(default_factory=dict)
    """Those of ``GradGuard``."""
    log_dir: str | None = None
    json: str | None = None
    flags: list[str] | None = None
    """The command and its options, as they were typed."""
    is_preflight: bool = False
    folder: str = field(default_factory=os.getcwd)
    """Where the script began. It may go elsewhere."""


class WrongOption(ValueError):
    """One that names something which the script turns out not to have."""
