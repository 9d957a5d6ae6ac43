"""The exceptions and warnings that gradguard raises."""

from typing import Any

import torch

from gradguard.report import Report


class BrokenGradientError(RuntimeError):
    """Backprop did not give the derivative of the loss. ``report`` has the details."""

    def __init__(self, report: Report) -> None:
        super().__init__(str(report))
        self.report = report

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.report,)


class GradGuardWarning(UserWarning):
    """The category of every warning from gradguard."""


class Inconclusive(Exception):
    """Ends a check without a verdict. The message gives the reason and the remedy. Never reaches the user."""


class Unresolved(Inconclusive):
    """Noise would hide a fault in too many tensors."""


class TooFaint(Unresolved):
    """The differences were clean, so no coarser reference will do better."""


class TryAgain(Inconclusive):
    """This step could not be checked, but the next one can, with what has been learnt."""


class Abort(BaseException):
    """Unwinds a replay through user code that may catch ``Exception``. Never reaches the user."""

    def __init__(self, reason: str = "", *, ways_out: bool = False) -> None:
        super().__init__(f"{reason} {WAYS_OUT}" if ways_out else reason)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)


WAYS_OUT = (
    "Skip side effects while gradguard.is_checking() is true, or supply the loss to check with GradGuard(loss_fn=...)."
)
