"""Megatron-style code adds up gradients in a buffer beside each parameter: in a hook, or in the kernel itself."""

from collections.abc import Callable

import torch
from torch import Tensor

from gradguard import _torch


def main_grad_of(parameter: Tensor) -> Tensor | None:
    main = parameter.__dict__.get("main_grad")
    return main if isinstance(main, Tensor) and main.shape == parameter.shape else None


def hollow_like(main: Tensor) -> Tensor:
    """What a replay's kernels find in its place. It has memory only while one's backward runs."""
    return main.new_zeros(()).expand(main.shape)


def sent_through(main: Tensor | None, returned: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """The gradient that a kernel's backward has given a weight, whose ``main_grad`` was zero."""
    with _torch.unobserved():
        is_written = main is not None and bool(main.any())
    return main.to(dtype, copy=True) if main is not None and is_written else returned


class MainGrad:
    """What the kernels of one backward pass write there."""

    def __init__(self, main: Tensor, copy: Callable[[Tensor], Tensor]) -> None:
        self._main, self._before = main, copy(main)
        self._written: Tensor | None = None
        self.is_written = False

    def look(self) -> None:
        """When autograd has the gradient, and no hook has moved or reduced it."""
        self._written = self._main - self._before.to(self._main.device) if self._written is None else self._written

    def together_with(self, passed: Tensor | None) -> Tensor | None:
        """What such a kernel has ``passed`` to autograd is a dummy, unless a hook has gone on to add it."""
        self.look()
        assert self._written is not None
        self.is_written = bool(self._written.any())
        if not self.is_written or passed is None:
            return self._written if self.is_written else passed
        rest = self._main - self._before.to(self._main.device) - self._written
        is_added = torch.linalg.vector_norm(rest - passed) < torch.linalg.vector_norm(rest) / 2
        return self._written + passed if is_added else self._written
