"""Which references each flight of the ladder is climbed for. Each is asked for only once the last one is done."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from gradguard.constants import SEARCH
from gradguard.decide.inquiry import Inquiry
from gradguard.measurement import Link, Reference
from gradguard.methods.bench import Bench


def rivals(bench: Bench) -> list[Reference]:
    """Holding the branches inside a custom ``Function`` can itself make a right backward look wrong.

    On a tie the backward may choose another subgradient than the forward's operators would. And a search such as
    bisection has another derivative once its decisions are fixed, which only large steps in its own dtype reveal.
    """
    widest = Reference(bench.widest, balanced=True)
    ties = [replace(widest, free_in_kernels=True)] if bench.kernel_branches else []
    return ties + ([replace(widest, native_kernels=True)] if bench.kernel_branches >= SEARCH else [])


def once(inquiry: Inquiry) -> Iterator[Reference]:
    yield Reference()


def shortcuts(inquiry: Inquiry) -> Iterator[Reference]:
    bench, hints = inquiry.bench, inquiry.hints
    if bench.widest == torch.float64 and not (inquiry.sample.coarse or hints.has_surrogates or hints.unfinished):
        if _may_propagate(inquiry) and bench.propagation_pays:
            yield Reference(torch.float32, propagated=True, held=inquiry.cut_choices[0])
        for held in inquiry.cut_choices:
            yield Reference(torch.float64, held=held)


def near_misses(inquiry: Inquiry) -> Iterator[Reference]:
    """Propagated differences share the real step's forward rounding, and so tell it from a fault."""
    findings = [finding for name in inquiry.open() for finding in inquiry.judgement.rulings[name].findings]
    near = [
        f for f in findings if f.link is Link.WHOLE and not f.agrees and f.gap.size <= f.standard.tolerance * f.gap.unit
    ]
    if near and inquiry.bench.can_propagate and not any(finding.reference.propagated for finding in findings):
        yield Reference(torch.float32, propagated=True, held=near[0].reference.held)


def propagated_backwards(inquiry: Inquiry) -> Iterator[Reference]:
    if inquiry.sample.coarse and _may_propagate(inquiry):
        yield Reference(torch.float32, propagated=True, held=inquiry.cut_choices[0])


def backwards(inquiry: Inquiry) -> Iterator[Reference]:
    """From the most accurate to the most like the real step, for as long as none has an answer."""
    bench = inquiry.bench
    if inquiry.passes and inquiry.hints.hopeless.issuperset(inquiry.open()):
        return
    widest = Reference(bench.widest)
    yield widest
    fallbacks = [
        (True, replace(widest, free_branches=True)),  # a held clamp may pass on a value that the next step cannot take
        (bench.has_kernels, replace(widest, native_kernels=True)),
        (bench.widest != torch.float32, Reference(torch.float32)),
    ]
    for applies, reference in fallbacks:
        if inquiry.passes or inquiry.doubted(lambda doubt: doubt.reference.balanced or doubt.link is not Link.RULE):
            return
        if applies and (inquiry.lacking(Link.RULE, widest) or inquiry.open(lambda finding: finding.link is Link.RUN)):
            yield reference


def second_opinions(inquiry: Inquiry) -> Iterator[Reference]:
    """A blunt one may lay a doubt without settling anything, so the next is still heard."""
    for reference in inquiry.sample.rivals[1:]:
        if set(inquiry.open()) - set(
            inquiry.open(lambda f: f.link is Link.RULE and f.differs and f.reference.balanced)
        ):
            yield reference


def in_doubt(inquiry: Inquiry) -> Iterator[Reference]:
    """The balanced references under which a doubt stands, until one of them proves it."""
    rulings = inquiry.judgement.rulings.values()
    for reference in dict.fromkeys(d.reference for ruling in rulings for d in ruling.doubts if d.reference.balanced):
        if inquiry.judgement.verdict != "fail":
            yield reference


def runs_in_doubt(inquiry: Inquiry) -> Iterator[Reference]:
    rulings = inquiry.judgement.rulings.values()
    yield from dict.fromkeys(d.reference for ruling in rulings for d in ruling.doubts if d.link is Link.RUN)


def compiled(inquiry: Inquiry) -> Iterator[Reference]:
    if inquiry.bench.draws_when_compiled and inquiry.judgement.verdict != "fail":
        yield Reference(compiled=True)


def decisive(inquiry: Inquiry) -> Iterator[Reference]:
    if inquiry.decisive is not None:
        yield inquiry.decisive


def _may_propagate(inquiry: Inquiry) -> bool:
    bench, hints = inquiry.bench, inquiry.hints
    return bench.can_propagate and not hints.has_surrogates and hints.admits_propagation(bench.outline)
