"""What the stages of one check have found."""

from dataclasses import dataclass, field

from gradguard.measure.bench import Bench
from gradguard.measure.comparison import Comparison
from gradguard.measure.cuts import Cuts
from gradguard.measure.directions import Direction
from gradguard.measure.exits import Effect
from gradguard.measure.findings import differs
from gradguard.measure.nodes import Inspection
from gradguard.measure.sweeps import Reference
from gradguard.measurement import Found, Link, Measurement, Sample
from gradguard.step.capture import Gradients


@dataclass
class Record:
    """It counts even if the rest never arrives."""

    bench: Bench
    sample: Sample
    found: list[Found] = field(default_factory=list)
    reference: Reference | None = None
    inspections: list[Inspection] = field(default_factory=list)
    comparison: Comparison | None = None
    sides: dict[Link, tuple[Gradients, Gradients]] = field(default_factory=dict)
    """Of each comparison of all entries."""
    cuts: Cuts = field(default_factory=Cuts)
    unseen_exit: Effect | None = None
    missed: Direction | None = None
    """Along which the latest screen was furthest off."""
    is_far_off: bool = False
    """The real gradient has missed its screen by far more than rounding would."""
    is_partial: bool = False
    """Not every tensor behind a fault was measured."""

    @property
    def has_fault(self) -> bool:
        return any(isinstance(item, Measurement) and item.is_confirmed and differs(item) for item in self.found)
