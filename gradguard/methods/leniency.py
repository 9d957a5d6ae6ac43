"""Which departures from the derivative are excused without a declaration, and what is known of them so far."""

from dataclasses import dataclass, field
from enum import Enum, auto

from gradguard.report import Site


class Nature(Enum):
    SMOOTH = auto()
    """Or otherwise without an excuse."""
    STAIRCASE = auto()
    SOLVER = auto()
    """Or an estimator."""


@dataclass
class Leniency:
    surrogates: bool = False
    inexact: bool = False
    """Solvers and estimators."""
    natures: dict[Site, Nature] = field(default_factory=dict)
    """Of each kernel that has been tried. They are shared between checks."""

    def is_surrogate(self, site: Site | None) -> bool:
        return self.surrogates and site is not None and self.natures.get(site) is Nature.STAIRCASE

    @property
    def solvers(self) -> list[Site]:
        return [site for site, nature in self.natures.items() if nature is Nature.SOLVER]
