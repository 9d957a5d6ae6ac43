"""Which references each flight of the ladder is climbed for. Each is asked for only once the last one is done."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from gradguard.constants import SEARCH
from gradguard.decide import kernels
from gradguard.decide.inquiry import Inquiry
from gradguard.errors import Abort, Trouble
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
    needs_backward = inquiry.sample.coarse or hints.has_surrogates or any(lean_backward(inquiry))
    if bench.widest == torch.float64 and not (needs_backward or hints.unfinished):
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


def lean_backward(inquiry: Inquiry) -> Iterator[Reference]:
    """Float64 also resolves gradients that 16 bits have lost, so a whole check takes it where it costs little."""
    bench = inquiry.bench
    is_needed = inquiry.sample.coarse or (bench.has_opaque_kernels and bench.can_propagate)
    if is_needed and bench.widest == torch.float64 and not (bench.replay.keep_graph or inquiry.hints.has_surrogates):
        in_full = not (inquiry.hints.admits_shortcuts or bench.has_opaque_kernels or bench.footprint.is_large)
        yield Reference(torch.float64 if in_full or bench.rounds_float32 else torch.float32, lean=True)


def lean(inquiry: Inquiry) -> Iterator[Reference]:
    """A float64 pass would have to keep the operands of all opaque kernels, so with those it comes second."""
    bench = inquiry.bench
    for reference in lean_backward(inquiry) if bench.blocks_repeat else ():
        if not bench.rounds_float32 and (_may_propagate(inquiry) or (bench.can_propagate and bench.has_opaque_kernels)):
            spared = frozenset(call for call, found in inquiry.judgement.calls.items() if kernels.may_be_spared(found))
            yield replace(reference, propagated=True, held=inquiry.cut_choices[0], spared=spared)
        is_futile = inquiry.must_reduce or inquiry.judgement.verdict == "fail" or _only_luck_could_agree(inquiry)
        if not (bench.has_opaque_kernels and is_futile):
            yield reference


def _only_luck_could_agree(inquiry: Inquiry) -> bool:
    """A pass that spares the 16-bit kernels has missed, and one through them would only add their rounding."""
    calls = inquiry.bench.replay.recording.kernels
    findings = (finding for name in inquiry.open() for finding in inquiry.judgement.rulings[name].findings)
    spared = {index for finding in findings if finding.differs for index in finding.reference.spared}
    return any(calls[index].opaque and not calls[index].takes_float32 for index in spared)


def last_lean(inquiry: Inquiry) -> Iterator[Reference]:
    if inquiry.judgement.verdict != "fail":
        yield from [replace(reference, held=inquiry.cut_choices[0]) for reference in lean(inquiry)][-1:]


def backwards(inquiry: Inquiry) -> Iterator[Reference]:
    """From the most accurate to the most like the real step, for as long as none has an answer."""
    bench = inquiry.bench
    if inquiry.passes and (inquiry.must_reduce or inquiry.hints.hopeless.issuperset(inquiry.open())):
        return
    if inquiry.judgement.verdict == "fail":
        return
    if inquiry.must_reduce and inquiry.suspects:
        raise Abort("a closer look at the whole batch would take much memory.", Trouble.SIZE)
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
