"""The Lightning callback. No other part of gradguard imports Lightning."""

from gradguard.callbacks.guard import GradGuard
from gradguard.callbacks.restage import recheck

__all__ = ["GradGuard", "recheck"]
