"""Describe the cuts that change the gradient."""

from dataclasses import replace

from gradguard.decide.findings import findings_in
from gradguard.decide.inquiry import Inquiry
from gradguard.measurement import Gap, Link, Question, Reference
from gradguard.methods.apart import estimate_gaps
from gradguard.methods.cuts import Reconnected, effect
from gradguard.replay.sites import SAMPLE
from gradguard.report import Cut

SMALL_MODEL, DIRECTIONS_IF_SMALL, MOST_TRIED = 200_000, 8, 48
"""Below that many entries, replays are cheap enough to measure a cut's share more closely."""


def cuts_that_matter(inquiry: Inquiry) -> list[tuple[Cut, Gap]]:
    """Largest first. A cut's share is measured when it is first met."""
    reference, known = inquiry.decisive, inquiry.hints.cuts
    held = inquiry.bench.held_loud_cuts(reference) if reference else []
    findings = [f for ruling in inquiry.judgement.rulings.values() for f in ruling.findings if f.link is Link.CUT]
    for question, differs in {f.question: f.differs for f in findings if not f.question.setting}.items():
        for site in question.sites:
            if not differs:
                known.pop(site, None)
            elif len(question.sites) == 1 and site not in known:
                known[site] = _measure(inquiry, question)
    found = [known[site] for site in held if site in known]
    return sorted(found + (_samples(inquiry, reference) if reference else []), key=lambda pair: -pair[0].share)


def _samples(inquiry: Inquiry, reference: Reference) -> list[tuple[Cut, Gap]]:
    """The verdict holds these draws, as a policy gradient means it to. They are only listed."""
    bench, known = inquiry.bench, inquiry.hints.samples
    sites = [s for s in sorted(bench.silent_cuts, key=str) if s.operation == SAMPLE and not bench.excuses(s)]
    if inquiry.judgement.verdict != "pass":
        return []
    for site in (site for site in sites if site not in known):
        names = [name for name in bench.behind([site]) if name in inquiry.sample.tensors]
        for question in inquiry.ask(Link.CUT, names, reference):
            question = replace(question, sites=(site,))
            matters = any(found[0].differs for found in findings_in(effect(bench, question)).values())
            known[site] = _measure(inquiry, question) if matters else None
    return [measured for site in sites if (measured := known.get(site))]


def _measure(inquiry: Inquiry, question: Question) -> tuple[Cut, Gap]:
    bench, (site,) = inquiry.bench, question.sites
    names, profile = bench.behind([site]), bench.profile().without(question.null)
    if site.operation.startswith(("autograd.grad", ".grad")) and len(names) <= MOST_TRIED:
        # A derivative need not depend on every parameter that the differentiated value does.
        names = [name for name in names if name not in question.tensors or _reaches(inquiry, question, name)]
    sampled = [name for name in names if name in question.tensors]
    right = inquiry.judgement.verdict == "pass" and not question.reference.balanced
    reader = Reconnected(bench.loss_reader(question.reference), [site], None if right else profile.gradients)
    directions = DIRECTIONS_IF_SMALL if right and sum(profile.count.values()) < SMALL_MODEL else 2
    gaps = estimate_gaps(reader, profile, sampled, directions, question.null, with_error=False) if sampled else {}
    gap = next(iter(gaps.values()), Gap(0, 0, 0))
    share = min(1.0, gap.size / gap.true) if gap.true else float(gap.size > 0)
    return Cut(site.module, site.operation, site.location, tuple(names), share), gap


def _reaches(inquiry: Inquiry, question: Question, name: str) -> bool:
    return not findings_in(effect(inquiry.bench, replace(question, tensors=(name,))))[name][0].agrees
