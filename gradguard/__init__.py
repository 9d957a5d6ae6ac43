"""Check backprop against finite differences, during training or in a unit test."""

import importlib
from typing import TYPE_CHECKING, Any

from gradguard.errors import BrokenGradientError, GradGuardWarning
from gradguard.hosts.loop.guard import LoopGuard
from gradguard.hosts.recheck import recheck
from gradguard.outputs.webhook import Webhook
from gradguard.replay.context import is_checking
from gradguard.report import Cut, Problem, Report, Site
from gradguard.standalone.checks import check_function, check_model
from gradguard.standalone.compare import compare
from gradguard.standalone.jacobians import gradcheck, jacobian, numerical_jacobian
from gradguard.standalone.vjp import check_vjp

if TYPE_CHECKING:
    from gradguard.callbacks import GradGuard
    from gradguard.hosts.transformers import TransformersGuard as TransformersGuard

__all__ = [
    "BrokenGradientError",
    "Cut",
    "GradGuard",
    "GradGuardWarning",
    "LoopGuard",
    "Problem",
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

"""``TransformersGuard`` is public too. It is left out so that ``import *`` works without ``transformers``."""


def __getattr__(name: str) -> Any:
    """A trainer's package is imported only when its callback is asked for."""
    homes = {"GradGuard": "gradguard.callbacks", "TransformersGuard": "gradguard.hosts.transformers"}
    if name in homes:
        return getattr(importlib.import_module(homes[name]), name)
    raise AttributeError(f"module 'gradguard' has no attribute {name!r}")
