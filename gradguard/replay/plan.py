"""How one replay is to run."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor

from gradguard.report import Site

Run = Callable[..., Any]


def discard(gradient: Tensor) -> Tensor:
    """The fold for a backward pass whose gradients are of no interest."""
    return torch.zeros((), device="cpu")


class Shift(Protocol):
    @property
    def stride(self) -> float:
        """Scales the local steps of native-dtype kernels, so that two readings along one direction err differently."""

    def apply(self, name: str, values: Tensor, gain: float = 1.0) -> None:
        """Move a fresh copy of the parameter ``name``, in place, by ``gain`` times this shift."""

    def moves(self, name: str) -> bool: ...


class Observer:
    """Sees a replay's calls, above autograd. This one does nothing."""

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], run: Callable[[], Any]) -> Any:
        return run()

    def before_backward(self, loss: Tensor) -> None:
        pass


class KernelWatch:
    """Sees the user's kernels, each as a ``KernelCall`` or its ``Launcher``. This one does nothing."""

    def forward(self, kernel: Any, run: Run, arguments: Any) -> Any:
        """It is about to run in the replay's own dtype."""
        return run(*arguments[0], **arguments[1])

    def after_backward(
        self, launcher: Any, cotangents: Sequence[Tensor | None], gradients: Sequence[Tensor | None]
    ) -> None:
        """Of an opaque one, in a lean replay."""

    def differences(
        self, launcher: Any, known: Sequence[Tensor | None], outputs: Sequence[Tensor]
    ) -> Sequence[Tensor | None] | None:
        """What to propagate from the outputs of a noisy one, if anything."""
        return None


@dataclass(frozen=True)
class Plan:
    dtype: torch.dtype | None = None
    """What everything coarser is promoted to. None keeps the dtypes of the real step."""
    shift: Shift | None = None
    propagated: bool = False
    """Leave the values as they are, and propagate the difference that ``shift`` makes beside them."""
    grad: bool = True
    backward: bool = False
    cotangent: float = 1.0
    """A factor on the real step's."""
    wanted: Collection[str] | None = None
    """The parameters whose gradients the backward pass computes. None means all that are sampled."""
    fold: Callable[[Tensor], Tensor] | None = None
    """Makes the replay lean: only this is kept of each gradient, checkpoints stay on, and no wide weight lasts."""
    modules_are_blocks: bool = False
    """A lean replay computes modules again too."""
    keep_graph: bool = False
    """Keep saved tensors, for steps that call autograd themselves."""
    resident: bool = True
    """Build all stand-ins at once and put them into the modules. Otherwise each is built when it is used."""
    shortcuts: bool = False
    """Calls that the recording found plain bypass the operator mode."""
    held: frozenset[Site] = frozenset()
    """Cuts whose values stay as they were at the unshifted parameters."""
    native_kernels: bool = False
    """Run every custom ``Function`` and fused attention in its own dtype, and not only the opaque ones."""
    repaired: frozenset[Site] = frozenset()
    """Custom backwards and hooks to leave out, so that autograd differentiates the forward itself."""
    recomputed: Callable[[Site], bool] | None = None
    """Which activation checkpoints recompute. The others become plain calls."""
    rounding_seed: int | None = None
    """Imitate the real step's rounding, with errors that depend on this seed."""
    round_finely: bool = False
    """Imitate the rounding of ``dtype`` itself instead."""
    free_branches: bool = False
    free_in_kernels: bool = False
    """Hold no branch inside a custom ``Function``."""
    staircases: frozenset[Site] = frozenset()
    """Except in these, whose forward would jump."""
    observer: Observer | None = None
    watch: KernelWatch = field(default_factory=KernelWatch)

    @property
    def lean(self) -> bool:
        return self.fold is not None
