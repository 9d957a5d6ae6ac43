"""Check backprop against finite differences, during training or in a unit test."""

from typing import TYPE_CHECKING, Any

from gradguard.errors import BrokenGradientError, GradGuardWarning
from gradguard.outputs.webhook import Webhook
from gradguard.replay.context import is_checking
from gradguard.report import Cut, Report, Site
from gradguard.standalone.checks import check_function, check_model
from gradguard.standalone.compare import compare
from gradguard.standalone.jacobians import gradcheck, jacobian, numerical_jacobian
from gradguard.standalone.vjp import check_vjp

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
    "check_function",
    "check_model",
    "check_vjp",
    "compare",
    "gradcheck",
    "is_checking",
    "jacobian",
    "numerical_jacobian",
    "recheck",
]


def __getattr__(name: str) -> Any:
    """Lightning is imported only when the callback is asked for."""
    if name in ("GradGuard", "recheck"):
        from gradguard import callbacks

        return getattr(callbacks, name)
    raise AttributeError(f"module 'gradguard' has no attribute {name!r}")
