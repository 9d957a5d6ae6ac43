"""Check backprop against finite differences, during training or in a unit test."""

from typing import TYPE_CHECKING, Any

from gradguard.errors import BrokenGradientError, GradGuardWarning
from gradguard.outputs.webhook import Webhook
from gradguard.replay.context import is_checking
from gradguard.report import Cut, Report, Site

if TYPE_CHECKING:
    from gradguard.callbacks import GradGuard, recheck

__all__ = [
    "BrokenGradientError",
    "Cut",
    "GradGuard",
    "GradGuardWarning",
    "Report",
    "Site",
    "Webhook",
    "is_checking",
    "recheck",
]


def __getattr__(name: str) -> Any:
    """Lightning is imported only when the callback is asked for."""
    if name in ("GradGuard", "recheck"):
        from gradguard import callbacks

        return getattr(callbacks, name)
    raise AttributeError(f"module 'gradguard' has no attribute {name!r}")
