"""What earlier checks learnt about a model. It saves work, and no failure rests on it."""

from collections.abc import Collection, Hashable
from dataclasses import dataclass, field

from gradguard.probes.gaps import Gap
from gradguard.probes.profile import Profile
from gradguard.report import Cut, Site

REGROWTH = 30
"""Rounding noise varies by less than this factor from batch to batch."""
LONGEST_STREAK = 15
"""Carried checks in a row. A whole float64 forward then looks for what the carrier cannot see."""


@dataclass
class Carrying:
    """Whether carried differences have been shown to be enough for this step."""

    vouched: set[Hashable] = field(default_factory=set)
    """The outlines of all steps that have passed since the last failure."""
    pause: int = 0
    """Checks to go before the next attempt, counting the one under way."""
    _misses: int = 0
    _streak: int = 0

    def passed(self) -> None:
        self._misses, self._streak = 0, (self._streak + 1) % LONGEST_STREAK
        self.pause = 0 if self._streak else 2

    def missed(self, *, for_long: bool = False) -> None:
        """Each miss in a row doubles the pause, so a step that cannot be carried wastes few attempts."""
        self._misses += 6 if for_long else 1
        self.pause = 2**self._misses


@dataclass
class Memory:
    cuts: dict[Site, tuple[Cut, Gap]] = field(default_factory=dict)
    """Cuts that change the gradient, and so are held from the start."""
    null: dict[str, float] = field(default_factory=dict)
    """Tensors whose gradient was largely rounding, with its loudness at the time. Screens skip the quiet ones."""
    rounding: dict[str, tuple[float, float]] = field(default_factory=dict)
    """How far rounding last moved each gradient, as a whole and in length, relative to its size."""
    has_surrogates: bool = False
    carrying: Carrying = field(default_factory=Carrying)
    needs_backward: bool = False
    """The step is coarse, so its first recording may as well include the backward pass."""
    must_copy: set[str] = field(default_factory=set)
    """Large tensors and arrays that the step overwrites after reading them."""

    def still_null(self, profile: Profile) -> set[str]:
        quiet = [name for name in profile.gradients if name in self.null and profile.is_quiet(name)]
        return {name for name in quiet if profile.loudness(name) <= REGROWTH * self.null[name]}

    def note_null(self, profile: Profile, resolved: Collection[str], noisy: Collection[str]) -> None:
        """A tensor keeps the loudness at which it was first found null, so that slow growth adds up."""
        kept = self.still_null(profile).intersection(noisy)
        self.null = {name: level for name, level in self.null.items() if name in kept or name not in resolved}
        self.null |= {name: profile.loudness(name) for name in noisy if name not in kept and profile.norm[name]}
