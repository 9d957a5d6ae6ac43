"""The public address of the Lightning callback."""

from gradguard.hosts.lightning.callback import GradGuard
from gradguard.hosts.recheck import recheck

__all__ = ["GradGuard", "recheck"]
