"""What earlier checks learnt about a model. It saves work. It never excuses a gap, or widens an error bar."""

from dataclasses import dataclass, field

from gradguard.constants import AUDIT_EVERY
from gradguard.measure.convention import Convention
from gradguard.replay.replay import Needs
from gradguard.report import Cut, Site
from gradguard.tape.launcher import KernelFacts


@dataclass
class Hints:
    cuts: dict[Site, Cut | None] = field(default_factory=dict)
    """The cuts that changed the gradient, and so are held first. None for a ``sample()`` that the loss ignores."""
    only_rounding: dict[str, float] = field(default_factory=dict)
    """The unscaled norm of each gradient that was nothing else. While it stays there, it is not looked into again."""
    whole: set[str] = field(default_factory=set)
    """The paths of large things that the step overwrites after reading them."""
    kernel_facts: KernelFacts = field(default_factory=KernelFacts)
    needs: Needs = field(default_factory=Needs)
    needs_backward: bool = False
    """The last check needed the backward pass on its tape, so the next may as well begin with that."""
    audited_constants: int = -1
    """How many constants the step made when it was last found to have no unseen exit."""
    checks: int = 0
    convention: Convention | None = None
    """Among ranks whose steps communicate, the latest that a check went by."""
    partners: dict[str, list[str]] | None = None
    """Of the vectors that began constant."""

    @property
    def is_audit(self) -> bool:
        return self.checks % AUDIT_EVERY == 0
