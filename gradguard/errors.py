"""The exceptions and warnings that gradguard raises."""

import re
from enum import Enum, auto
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


class Trouble(Enum):
    """The kinds of obstacle."""

    MEMORY = auto()
    TIME = auto()
    """The time limit, or a signal."""
    PEER = auto()
    """Another rank has left the check."""
    THIS_BATCH = auto()
    """A later batch will do."""
    LAYOUT = auto()
    """The way in which the run is spread over ranks. No later batch will do."""
    OTHER = auto()


class Abort(BaseException):
    """Ends a measurement or a check, also through user code that catches ``Exception``. Never reaches the user."""

    def __init__(self, reason: str = "", trouble: Trouble = Trouble.OTHER, *, ways_out: bool = False) -> None:
        super().__init__(reason)
        self.trouble, self.ways_out = trouble, ways_out


_NO_MEMORY = re.compile(
    r"out[ _]of[ _]memory|_ALLOC(ATION)?_FAILED|can't allocate memory|not enough memory|bad_alloc", re.IGNORECASE
)


def is_out_of_memory(error: BaseException) -> bool:
    """Only PyTorch's caching allocator has a class for it. The CPU's, CUDA's libraries and Triton say it in words."""
    return any(
        isinstance(each, torch.OutOfMemoryError | MemoryError)
        or (isinstance(each, RuntimeError) and _NO_MEMORY.search(str(each)) is not None)
        for each in (error, error.__cause__)
    )
