"""What earlier checks learnt about a model. It saves work, and never reaches the judge."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from math import isnan

from gradguard.constants import COARSE_TARGET, LONGEST_STREAK
from gradguard.decide.judge import Judgement, Status
from gradguard.errors import Trouble
from gradguard.measurement import Gap, Link, Probe
from gradguard.report import Cut, Site


@dataclass
class Hints:
    cuts: dict[Site, tuple[Cut, Gap]] = field(default_factory=dict)
    """Cuts that changed the gradient, and so are held first."""
    rounding: dict[str, Gap] = field(default_factory=dict)
    """Each tensor's last gap with measured rounding as its error bar."""
    checked: set[str] = field(default_factory=set)
    blurred: set[str] = field(default_factory=set)
    """Tensors that nothing could resolve."""
    seen: set[Hashable] = field(default_factory=set)
    """The outlines of all steps that have passed since the last failure."""
    whole: set[str] = field(default_factory=set)
    """The paths of large things that the step overwrites after reading them."""
    has_surrogates: bool = False
    needs_backward: bool = False
    """The step is coarse, so its first recording may as well include the backward pass."""
    unfinished: bool = False
    """The last check ran out of time after its quick measurements had missed."""
    _checks: int = 0
    _misses: int = 0
    _pause: int = 0

    @property
    def admits_shortcuts(self) -> bool:
        return self._checks % (LONGEST_STREAK + 1) > 0

    def admits_propagation(self, outline: set[Hashable]) -> bool:
        """It does not see outside PyTorch's operators, so new code goes through a whole float64 forward first."""
        return self.admits_shortcuts and not self._pause and outline <= self.seen

    def learn(self, judgement: Judgement, outline: set[Hashable]) -> None:
        findings = {name: ruling.findings for name, ruling in judgement.rulings.items()}
        grounds = [finding for ruling in judgement.rulings.values() for finding in ruling.grounds]
        late = judgement.obstacle is not None and judgement.obstacle.trouble is Trouble.TIME
        self.unfinished = late and any(f.differs and f.link is Link.WHOLE for found in findings.values() for f in found)
        self.has_surrogates |= (
            any(f.reference.balanced and not f.reference.is_partial and f.agrees for f in grounds)
            and judgement.verdict == "pass"
        )
        if judgement.verdict == "fail":
            self.seen.clear()
        elif judgement.verdict == "pass":
            self.seen |= outline
            self.blurred = (self.blurred - findings.keys()) | set(judgement.named(Status.UNRESOLVED))
        self.checked = (self.checked - findings.keys()) | set(judgement.named(Status.CHECKED))
        for name, found in findings.items():
            for finding in (
                f for f in found if f.link in (Link.RUN, Link.ZERO) and f.probe is Probe.EXACT and f.question.setting
            ):
                gap = finding.gap
                self.rounding.pop(name, None)
                if (finding.null and name not in self.checked) or (
                    finding.link is Link.RUN and gap.error < COARSE_TARGET / 2 * gap.true
                ):
                    self.rounding[name] = gap

        # Each miss in a row doubles the pause, so a step that cannot be propagated wastes few attempts.
        propagated = [f for found in findings.values() for f in found if f.reference.propagated]
        served = any(finding.reference.propagated for finding in grounds)
        self._checks, self._pause = self._checks + 1, max(0, self._pause - 1)
        if propagated and not served:
            self._misses += LONGEST_STREAK // 2 if any(isnan(f.gap.size) for f in propagated) else 1
            self._pause = 2**self._misses - 1
        elif served:
            self._misses = 0
