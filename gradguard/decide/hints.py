"""What earlier checks learnt about a model. It saves work, and never reaches the judge."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from math import isnan

from gradguard.constants import COARSE_TARGET, LONGEST_STREAK
from gradguard.decide.judge import Judgement, Ruling, Status
from gradguard.errors import Trouble
from gradguard.measurement import Gap, Link
from gradguard.methods.leniency import Nature
from gradguard.replay.recording import KernelFacts
from gradguard.report import Cut, Site


@dataclass
class Hints:
    cuts: dict[Site, tuple[Cut, Gap]] = field(default_factory=dict)
    """Cuts that changed the gradient, and so are held first."""
    samples: dict[Site, tuple[Cut, Gap] | None] = field(default_factory=dict)
    """The calls of ``sample()`` that have been measured. None where the loss does not move with the draw."""
    rounding: dict[str, Gap] = field(default_factory=dict)
    """Each tensor's last gap with measured rounding as its error bar."""
    null: set[str] = field(default_factory=set)
    """Tensors whose gradient was only rounding."""
    checked: set[str] = field(default_factory=set)
    blurred: set[str] = field(default_factory=set)
    """Tensors that nothing could resolve."""
    seen: set[Hashable] = field(default_factory=set)
    """The outlines of all steps that have passed since the last failure."""
    whole: set[str] = field(default_factory=set)
    """The paths of large things that the step overwrites after reading them."""
    kernel_facts: KernelFacts = field(default_factory=KernelFacts)
    natures: dict[Site, Nature] = field(default_factory=dict)
    has_surrogates: bool = False
    keeps_graph: bool = False
    """The step calls autograd itself."""
    needs_backward: bool = False
    """The last check made do with a lean recording of the backward pass, so the next may as well begin with one."""
    reduction: tuple[Sequence[str], float] = (), 1.0
    """The tensors and the share of the batch on which to look for what the last check could not settle."""
    unfinished: bool = False
    """The last check ran out of time after its quick measurements had missed."""
    _checks: int = 0
    _misses: int = 0
    _pause: int = 0

    @property
    def admits_shortcuts(self) -> bool:
        return self._checks % (LONGEST_STREAK + 1) > 0

    @property
    def hopeless(self) -> set[str]:
        """Tensors that this check need not try to resolve."""
        return self.blurred if self.admits_shortcuts else set()

    def admits_propagation(self, outline: set[Hashable]) -> bool:
        """It does not see outside PyTorch's operators, so new code goes through a whole float64 forward first."""
        return self.admits_shortcuts and not self._pause and outline <= self.seen

    def learn(self, judgement: Judgement, outline: set[Hashable]) -> None:
        findings = [finding for ruling in judgement.rulings.values() for finding in ruling.findings]
        grounds = [finding.reference for ruling in judgement.rulings.values() for finding in ruling.grounds]
        late = judgement.obstacle is not None and judgement.obstacle.trouble is Trouble.TIME
        self.unfinished = late and any(finding.differs and finding.link is Link.WHOLE for finding in findings)
        if judgement.verdict == "fail":
            self.seen.clear()
        elif judgement.verdict == "pass":
            self.seen |= outline
            self.blurred = (self.blurred - judgement.rulings.keys()) | set(judgement.named(Status.UNRESOLVED))
            self.has_surrogates |= any(reference.balanced for reference in grounds)
        self.checked = (self.checked - judgement.rulings.keys()) | set(judgement.named(Status.CHECKED))
        for name, ruling in judgement.rulings.items():
            self._learn_rounding(name, ruling)
        tried = [finding.gap.size for finding in findings if finding.reference.propagated]
        self._learn_propagation(tried, served=any(reference.propagated for reference in grounds))

    def _learn_rounding(self, name: str, ruling: Ruling) -> None:
        for finding in ruling.findings:
            if finding.link in (Link.RUN, Link.ZERO) and finding.question.setting:
                null, gap = finding.null and ruling.status is Status.UNEXERCISED, finding.gap
                (self.null.add if null else self.null.discard)(name)
                self.rounding.pop(name, None)
                self.rounding.update({name: gap} if null or gap.error < COARSE_TARGET / 2 * gap.true else {})

    def _learn_propagation(self, gaps: list[float], *, served: bool) -> None:
        """Each miss in a row doubles the pause, so a step that cannot be propagated wastes few attempts."""
        self._checks, self._pause = self._checks + 1, max(0, self._pause - 1)
        if served:
            self._misses = 0
        elif gaps:
            self._misses += LONGEST_STREAK // 2 if any(map(isnan, gaps)) else 1
            self._pause = 2**self._misses - 1
