"""A check under way: what has been found so far, and which tensors each kind of question is still open for."""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property

from gradguard.decide.findings import Finding
from gradguard.decide.hints import Hints
from gradguard.decide.judge import Policy, Status, judge
from gradguard.measurement import Link, Measurement, Obstacle, Question, Reference, Sample
from gradguard.methods.bench import Bench
from gradguard.report import Site


class Inquiry:
    def __init__(
        self,
        bench: Bench,
        sample: Sample,
        policy: Policy,
        hints: Hints,
        *,
        exhaustive: bool,
        may_reduce: bool,
        insists: bool,
    ) -> None:
        self.must_reduce = may_reduce and sample.coarse and bench.footprint.is_large
        """What the lean references miss is first looked for on a part of the batch and a few tensors."""
        self.insists = insists
        self.suspects: list[str] = []
        self.bench, self.sample, self.policy, self.hints, self.exhaustive = bench, sample, policy, hints, exhaustive
        self.found: list[Measurement | Obstacle] = []
        self.judgement = judge(sample, (), policy)

    def take(self, found: Iterable[Measurement | Obstacle]) -> None:
        """What has arrived counts, even if the rest never does."""
        try:
            self.found.extend(found)
        finally:
            self.judgement = judge(self.sample, self.found, self.policy)

    def ask(self, link: Link, tensors: Iterable[str], reference: Reference, setting: int = 0) -> Iterator[Question]:
        """The question, unless it is about no tensor or its reference has already met an obstacle."""
        tensors = tuple(tensors)
        obstacles = [item.question for item in self.found if isinstance(item, Obstacle) and item.question]
        alike = [
            other.reference
            for other in obstacles
            if (other.link is Link.WHOLE) == (link is Link.WHOLE) and other.link is not Link.ZERO
        ]
        if tensors and not any(
            reference == other or (not (other.balanced or other.nudged) and reference.backward == other.backward)
            for other in alike
        ):
            null = self.null(link, tensors, reference)
            # An exact zero has no rounding to fear, so it moves far, except at the step that must miss any jump.
            null -= self.sample.zero if setting >= 0 else frozenset()
            yield Question(link, tensors, reference, setting, null=null)

    def null(self, link: Link, names: Iterable[str], reference: Reference) -> frozenset[str]:
        """Those whose gradient is only rounding. A wider backward may resolve what the real one has lost."""
        return frozenset(
            name
            for name in names
            if (errors := [finding.gap.error for finding in self.judgement.rulings[name].findings if finding.null])
            and not (link is Link.RULE and self.bench.resolves(reference, name, max(errors)))
        )

    def open(self, unless: Callable[[Finding], bool] = lambda finding: False) -> list[str]:
        rulings = self.judgement.rulings.items()
        return [name for name, ruling in rulings if ruling.is_open and not any(map(unless, ruling.findings))]

    def lacking(self, link: Link, reference: Reference) -> list[str]:
        """The open tensors for which this link is not yet shown to hold."""
        rulings = self.judgement.rulings

        def holds(name: str, finding: Finding) -> bool:
            at_zero = (rulings[name].null or name in self.sample.zero) and finding.is_sharp_at_zero
            here = finding.link is link and finding.reference.backward == reference.backward
            return here and not finding.reference.is_partial and (finding.is_sharp or at_zero)

        return [name for name in self.open() if not any(holds(name, finding) for finding in rulings[name].findings)]

    def doubted(self, such_that: Callable[[Finding], bool]) -> list[str]:
        rulings = self.judgement.rulings
        return [name for name in self.judgement.named(Status.DOUBTED) if any(map(such_that, rulings[name].doubts))]

    def doubted_on(self, link: Link, reference: Reference) -> list[str]:
        return self.doubted(lambda doubt: doubt.link is link and doubt.reference == reference)

    def answers(self, question: Question) -> list[Finding]:
        rulings = self.judgement.rulings
        return [
            finding
            for name in question.tensors
            for finding in rulings[name].findings[-1:]
            if finding.question == question
        ]

    def is_promising(self, question: Question) -> bool:
        answers = self.answers(question)
        if self.insists and any(finding.agrees for finding in answers):
            return True  # it may be luck
        return any(finding.promising for finding in answers) and not any(f.is_sharp_at_zero for f in answers)

    @property
    def passes(self) -> bool:
        """With redrawn masks, the eager step does."""
        return self.judgement.verdict == "pass" or not self.open()

    @cached_property
    def cut_choices(self) -> list[frozenset[Site]]:
        """Which cuts to hold, likeliest first."""
        bench = self.bench
        known = bench.silent_cuts | bench.loud_cuts.intersection(self.hints.cuts)
        return list(dict.fromkeys((known, bench.silent_cuts | bench.loud_cuts, bench.silent_cuts)))

    @property
    def decisive(self) -> Reference | None:
        """The reference under which the derivative was found, with the most cuts held."""
        grounds = [finding for ruling in self.judgement.rulings.values() for finding in ruling.grounds]
        links = Link.WHOLE, Link.RULE, Link.CUT
        references = [f.reference for f in grounds if f.link in links and not f.reference.compiled]
        return max(references, key=lambda reference: (reference.balanced, len(reference.held)), default=None)
