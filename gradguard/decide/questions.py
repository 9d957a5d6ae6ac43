"""The kinds of open question. Each function asks what is still open, given every answer up to that moment."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from gradguard.constants import DIRECTIONS, DRIFT, ROUNDING_SAMPLES
from gradguard.decide import kernels
from gradguard.decide.inquiry import Inquiry
from gradguard.decide.judge import Status
from gradguard.measurement import Link, Question, Reference, Weight
from gradguard.methods.apart import in_groups
from gradguard.methods.steps import SETTINGS
from gradguard.replay.sites import is_built_in
from gradguard.report import Site

Questions = Iterator[Question]


def faint_before(inquiry: Inquiry, reference: Reference) -> Questions:
    """Is a faint gradient within the rounding that it had when it was last found to be nothing else?"""
    yield from inquiry.ask(Link.ZERO, [name for name in _faint(inquiry) if name in inquiry.hints.null], reference)


def faint(inquiry: Inquiry, reference: Reference) -> Questions:
    """Is a faint gradient only rounding? In 16 bits the comparison with a wider backward tells."""
    settled = inquiry.hints.checked | inquiry.hints.hopeless
    yield from inquiry.ask(Link.ZERO, [name for name in _faint(inquiry) if name not in settled], reference, setting=1)


def _faint(inquiry: Inquiry) -> list[str]:
    unknown = [] if inquiry.sample.coarse else inquiry.open(unless=lambda finding: finding.null)
    return [name for name in unknown if name not in inquiry.sample.zero and inquiry.bench.profile().is_faint(name)]


def whole(inquiry: Inquiry, reference: Reference) -> Questions:
    """Is the real gradient the derivative? What the first round is too blunt for gets a second."""
    hopeless = inquiry.hints.hopeless
    yield from _in_rounds(inquiry, Link.WHOLE, reference, lambda: [n for n in inquiry.open() if n not in hopeless])


def _in_rounds(inquiry: Inquiry, link: Link, reference: Reference, pending: Callable[[], list[str]]) -> Questions:
    """A round that misses ends the matter. One that is too blunt for some tensors, or only one-sided, gets a second."""
    bench = inquiry.bench
    for names in _rounds(inquiry, link, reference, pending()):
        yield from inquiry.ask(link, names, reference)
        left = [name for name in pending() if name in names]
        if len(left) < len(names) or inquiry.sample.zero.issuperset(names):
            yield from inquiry.ask(link, filter(bench.is_within_reach, left), reference, setting=1)
        if set(names) <= set(pending()):
            return


def _rounds(inquiry: Inquiry, link: Link, reference: Reference, names: list[str]) -> list[list[str]]:
    """Faint tensors move far, and those whose gradient is zero further still, so each kind goes on its own.

    A propagated difference loses no digits to a faint tensor, and one that the step never uses changes nothing.
    """
    bench, null = inquiry.bench, inquiry.null(link, names, reference)
    small = [n for n in names if bench.profile().is_faint(n) or inquiry.judgement.rulings[n].null]
    zero = [name for name in names if name in inquiry.sample.zero and name in bench.used]
    faint = [] if reference.propagated else [name for name in small if name not in null and name not in zero]
    apart = {*zero, *faint}
    return list(filter(None, ([name for name in names if name not in apart], faint, zero)))


def run(inquiry: Inquiry, reference: Reference) -> Questions:
    """Did the real step follow the reference backward? Rounding is recalled, then measured, then measured well."""
    reference = reference.backward
    yield from inquiry.ask(Link.RUN, inquiry.open(), reference)
    for samples in (2,) if reference.is_shortcut else (2, ROUNDING_SAMPLES):
        apart = inquiry.open(lambda f: f.link is Link.RUN and f.reference == reference and f.agrees)
        yield from inquiry.ask(Link.RUN, inquiry.open() if apart else [], reference, samples)


def rule(inquiry: Inquiry, reference: Reference) -> Questions:
    """Is the reference backward the derivative, with one of the likely sets of cuts held?"""
    has_a_successor = reference.propagated and not inquiry.bench.has_opaque_kernels
    for held in [] if inquiry.hints.has_surrogates else inquiry.cut_choices[: 1 if has_a_successor else None]:
        choice = replace(reference, held=held)
        if not _has_missed_by_far(inquiry, choice):
            yield from _in_rounds(inquiry, Link.RULE, choice, lambda: inquiry.lacking(Link.RULE, reference))


def _has_missed_by_far(inquiry: Inquiry, reference: Reference) -> bool:
    """The real gradient did, and the reference backward's is the same but for rounding."""
    for name in inquiry.open():
        findings = inquiry.judgement.rulings[name].findings
        missed = [f.gap.size for f in findings if f.link is Link.WHOLE and f.reference == reference and f.differs]
        apart = [f.gap.size for f in findings if f.link is Link.RUN and f.reference == reference.backward]
        if not (missed and apart and min(missed) > DRIFT * max(apart)):
            return False
    return True


def each_kernel(inquiry: Inquiry, reference: Reference) -> Questions:
    """Is each kernel right that rounds to 16 bits, or whose differences a whole pass could not read?"""
    bench = inquiry.bench
    if bench.replay.peers.any(bool(bench.kernels_to_visit())):
        yield Question(Link.KERNEL, inquiry.sample.tensors)


def _unsettled_kernels(inquiry: Inquiry) -> tuple[int, ...]:
    return tuple(index for index, operands in inquiry.judgement.calls.items() if not kernels.is_settled(operands))


def kernels_again(inquiry: Inquiry, reference: Reference) -> Questions:
    if calls := _unsettled_kernels(inquiry):
        yield Question(Link.KERNEL, inquiry.sample.tensors, setting=1, kernels=calls)


def kernels_in_doubt(inquiry: Inquiry, reference: Reference) -> Questions:
    """A few at a time, since each takes a few hundred launches."""
    calls = _unsettled_kernels(inquiry)
    while calls and inquiry.judgement.verdict != "fail":
        yield Question(Link.KERNEL, inquiry.sample.tensors, setting=2, kernels=calls[:DIRECTIONS])
        calls = calls[DIRECTIONS:]


def few_suspects(inquiry: Inquiry, reference: Reference) -> Questions:
    """Which few tensors show the gap? A closer look has room for no more. Halves are tried."""
    footprint, names = inquiry.bench.footprint, inquiry.open()
    if inquiry.must_reduce and not inquiry.passes:
        strayed = [name for name in inquiry.lacking(Link.RUN, reference) if name not in inquiry.sample.zero]
        names = strayed or names
        while not footprint.has_room_for(names):
            half = names[: len(names) // 2]
            yield from () if strayed else inquiry.ask(Link.RULE, half, reference)
            names = names[len(half) :] if set(half).isdisjoint(inquiry.open()) else half
    inquiry.suspects = names


def rule_carefully(inquiry: Inquiry, reference: Reference) -> Questions:
    for held in [] if inquiry.hints.has_surrogates else inquiry.cut_choices:
        yield from at_each_step(inquiry, replace(reference, held=held))


def rule_by_size(inquiry: Inquiry, reference: Reference) -> Questions:
    for held in [] if inquiry.hints.has_surrogates else inquiry.cut_choices:
        yield from in_size(inquiry, replace(reference, held=held))


def balance_quickly(inquiry: Inquiry, reference: Reference) -> Questions:
    """The same as ``rule``, for a model that is known to have surrogates."""
    if inquiry.hints.has_surrogates:
        balanced = replace(reference, balanced=True)
        yield from _in_rounds(inquiry, Link.RULE, balanced, lambda: inquiry.lacking(Link.RULE, reference))


def balance(inquiry: Inquiry, reference: Reference) -> Questions:
    """Does a doubt remain once the cuts are settled and the allowed surrogates are counted in?"""
    if inquiry.hints.has_surrogates or inquiry.doubted(lambda doubt: doubt.link is Link.RULE):
        yield from at_each_step(inquiry, replace(reference, balanced=True))


def balance_by_size(inquiry: Inquiry, reference: Reference) -> Questions:
    if inquiry.bench.has_reader(balanced := replace(reference, balanced=True)):
        yield from in_size(inquiry, balanced)


def true_derivative(inquiry: Inquiry, reference: Reference) -> Questions:
    """No hint may keep it from having its say."""
    rival = inquiry.sample.rivals[0]
    if not any(item.question and item.question.reference == rival for item in inquiry.found):
        yield from inquiry.ask(Link.RULE, inquiry.doubted(lambda doubt: doubt.link is Link.RULE), rival)


def between_kernels(inquiry: Inquiry, reference: Reference) -> Questions:
    """Has a 16-bit kernel's rounding hidden a smaller fault elsewhere?"""
    if inquiry.bench.has_coarse_kernels(reference) and not inquiry.doubted(lambda doubt: doubt.link is Link.RULE):
        spared = replace(reference, balanced=True, spares_kernels=True)
        yield from inquiry.ask(Link.RULE, inquiry.sample.tensors, spared)


def _pending(inquiry: Inquiry, reference: Reference) -> list[str]:
    names = _behind_compiled_code(inquiry) if reference.compiled else inquiry.lacking(Link.RULE, reference)
    doubted = inquiry.doubted_on(reference.link, reference)
    return [name for name in names if name not in doubted and inquiry.bench.is_within_reach(name)]


def _behind_compiled_code(inquiry: Inquiry) -> list[str]:
    """Cuts and surrogates cannot be held inside compiled code, so the tensors behind them are left out."""
    rulings, decisive = inquiry.judgement.rulings, inquiry.decisive
    names = [name for name in inquiry.judgement.named(Status.UNRESOLVED) if rulings[name].grounds]
    names += inquiry.doubted(lambda doubt: doubt.link is Link.RUN)
    unholdable = inquiry.bench.differing_by_design(decisive or Reference()) if names else set()
    return [name for name in names if name not in unholdable]


def at_each_step(inquiry: Inquiry, reference: Reference) -> Questions:
    """With an error bar, at one step size after another."""
    for setting in SETTINGS:
        for names in _rounds(inquiry, reference.link, reference, _pending(inquiry, reference)):
            yield from inquiry.ask(reference.link, names, reference, setting)


def in_size(inquiry: Inquiry, reference: Reference) -> Questions:
    """Along the gradient a small step changes the loss much more, most cleanly for a few tensors at a time."""
    link = reference.link

    def pending() -> list[str]:
        idle = [
            name for name, ruling in inquiry.judgement.rulings.items() if ruling.null or name in inquiry.sample.zero
        ]
        names = (
            [] if inquiry.doubted_on(link, reference) else [n for n in _pending(inquiry, reference) if n not in idle]
        )
        return (
            names if names and inquiry.bench.has_reader(reference) and not inquiry.bench.reader(reference).exact else []
        )

    for split in (lambda names: [names] if names[1:] else []), in_groups:
        for group in split(pending()):
            for setting in SETTINGS:
                yield from inquiry.ask(link, [name for name in pending() if name in group], reference, setting)


def _suspects(inquiry: Inquiry, reference: Reference) -> list[str]:
    link = reference.link
    measured = inquiry.open(
        lambda f: f.link is link and f.reference == reference and f.differs and f.weight is Weight.PROOF
    )
    return [name for name in inquiry.doubted_on(link, reference) if name in measured]


def repair(inquiry: Inquiry, reference: Reference) -> Questions:
    """Which tensors are wrong, if autograd can do without the code that is out of balance?"""
    names = _suspects(inquiry, reference)
    sites = inquiry.bench.imbalances(reference, names).sites if names else []
    if sites and inquiry.bench.reader(reference).wide and not any(map(is_built_in, sites)):
        yield from inquiry.ask(Link.RULE, inquiry.sample.tensors, reference)


def bystanders(inquiry: Inquiry, reference: Reference) -> Questions:
    """Are the tensors that lie behind no imbalance right?"""
    names = _suspects(inquiry, reference)
    behind = inquiry.bench.imbalances(reference, names).behind if names else set()
    if behind.intersection(names):
        yield from inquiry.ask(Link.RULE, [name for name in names if name not in behind], reference)


def each_tensor(inquiry: Inquiry, reference: Reference) -> Questions:
    bench, names = inquiry.bench, _suspects(inquiry, reference)
    # Below the widest dtype a built-in is also out of balance where its forward merely saturates.
    narrow = names and reference.dtype not in (None, bench.widest)
    if not (narrow and all(map(is_built_in, bench.imbalances(reference, names).sites))):
        yield from inquiry.ask(reference.link, names, reference)


def spurious(inquiry: Inquiry, reference: Reference) -> Questions:
    """The loss ignores these tensors. Is their gradient more than rounding?"""
    flat = inquiry.doubted(lambda doubt: doubt.weight is Weight.PROOF and doubt.is_flat)
    yield from inquiry.ask(Link.ZERO, flat, Reference(), DIRECTIONS)


def only_noise(inquiry: Inquiry, reference: Reference) -> Questions:
    """The reference has no gradient here. Is the real one rounding that happened inside an operator?"""
    flat = inquiry.doubted(lambda doubt: doubt.link is Link.RUN and doubt.is_flat)
    yield from inquiry.ask(Link.ZERO, flat, Reference(), DIRECTIONS)


def real_gradient(inquiry: Inquiry, reference: Reference) -> Questions:
    """The rule is wrong, and the real step did not even follow it. Is the real gradient wrong too?"""
    strayed = inquiry.doubted_on(Link.RUN, reference.backward)
    proved = inquiry.doubted(lambda doubt: doubt.reference == reference and doubt.weight is Weight.PROOF)
    yield from inquiry.ask(Link.WHOLE, [name for name in proved if name in strayed], reference)


def nearby(inquiry: Inquiry, reference: Reference) -> Questions:
    """The rule is right and the real gradient is not. Does that survive a nudge, as bad luck in rounding would not?"""
    unsure = inquiry.lacking(Link.RULE, reference)
    names = [name for name in inquiry.doubted_on(Link.RUN, reference) if name not in unsure]
    if inquiry.sample.redraws or not inquiry.bench.draws_when_compiled:
        yield from inquiry.ask(Link.RUN, names, replace(reference, nudged=True))


def cuts(inquiry: Inquiry, reference: Reference) -> Questions:
    """Which held cuts change the gradient? Halves are tried. A known cut is asked about only if it could fail."""
    bench = inquiry.bench
    sites = [s for s in bench.held_loud_cuts(reference) if inquiry.policy.cuts_fail or s not in inquiry.hints.cuts]
    pending: list[list[Site]] = [sites] if sites else []
    while pending:
        sites = pending.pop()
        for question in inquiry.ask(
            Link.CUT, [n for n in bench.behind(sites) if n in inquiry.sample.tensors], reference
        ):
            yield (question := replace(question, sites=tuple(sites)))
            if sites[1:] and any(finding.differs for finding in inquiry.answers(question)):
                pending += sites[len(sites) // 2 :], sites[: len(sites) // 2]


def starving(inquiry: Inquiry, reference: Reference) -> Questions:
    """Does the loss depend, through a cut, on a parameter that gets no gradient at all?"""
    sites = inquiry.bench.held_loud_cuts(reference) if inquiry.sample.starving else []
    for group in in_groups([name for name in inquiry.bench.behind(sites) if name in inquiry.sample.starving]):
        yield from (replace(q, sites=tuple(sites)) for q in inquiry.ask(Link.CUT, group, reference, setting=1))


def every_entry(inquiry: Inquiry, reference: Reference) -> Questions:
    yield from inquiry.ask(
        Link.WHOLE, inquiry.judgement.named(Status.CHECKED, Status.BROKEN) if inquiry.exhaustive else (), reference
    )


def hooks(inquiry: Inquiry, reference: Reference) -> Questions:
    yield from inquiry.ask(
        Link.HOOK, [n for n in inquiry.bench.backprop.hooked if n in inquiry.sample.tensors], reference
    )
