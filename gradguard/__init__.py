"""Check backprop against finite differences, during training or in a unit test."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gradguard.callbacks import GradGuard
    from gradguard.errors import BrokenGradientError, GradGuardWarning
    from gradguard.hosts.loop.guard import LoopGuard
    from gradguard.hosts.recheck import recheck
    from gradguard.hosts.script.watch import watch
    from gradguard.hosts.transformers import TransformersGuard as TransformersGuard
    from gradguard.outputs.webhook import Webhook
    from gradguard.replay.context import is_checking
    from gradguard.report import Cut, Problem, Report, Site
    from gradguard.standalone.checks import check_function, check_model
    from gradguard.standalone.compare import compare
    from gradguard.standalone.jacobians import gradcheck, jacobian, numerical_jacobian
    from gradguard.standalone.vjp import check_vjp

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
    "watch",
]

"""``TransformersGuard`` is public too. It is left out so that ``import *`` works without ``transformers``."""

_CORE = {
    "errors": ("BrokenGradientError", "GradGuardWarning"),
    "hosts.loop.guard": ("LoopGuard",),
    "hosts.recheck": ("recheck",),
    "outputs.webhook": ("Webhook",),
    "replay.context": ("is_checking",),
    "report": ("Cut", "Problem", "Report", "Site"),
    "standalone.checks": ("check_function", "check_model"),
    "standalone.compare": ("compare",),
    "standalone.jacobians": ("gradcheck", "jacobian", "numerical_jacobian"),
    "standalone.vjp": ("check_vjp",),
}
_TRAINERS = {"GradGuard": "callbacks", "TransformersGuard": "hosts.transformers"}


def __getattr__(name: str) -> Any:
    """TensorBoard and the command import this package, and must not wait for PyTorch or for a trainer's package."""
    if name not in __all__ and name not in _TRAINERS:
        raise AttributeError(f"module 'gradguard' has no attribute {name!r}")
    if name == "watch":  # it waits for the script to import PyTorch, which reads the environment
        return importlib.import_module("gradguard.hosts.script.watch").watch
    importlib.import_module("torch")  # the command then imports its guard, which must find none of ours half done
    for home, names in _CORE.items():  # all at once, so that no import is left for the middle of a step
        module = importlib.import_module(f"gradguard.{home}")
        globals().update({each: getattr(module, each) for each in names})
    if name in _TRAINERS:
        return getattr(importlib.import_module(f"gradguard.{_TRAINERS[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
