"""The order of a check. Each stage runs at most once, and only the search for an error bar tries another dtype."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace

import torch

from gradguard.constants import AGREEMENT, AUDIT_EVERY, MARGIN, STEP_RATIO, TARGET
from gradguard.errors import Abort
from gradguard.measure.bench import Bench
from gradguard.measure.comparison import Comparison
from gradguard.measure.compiled import through_compiled_code
from gradguard.measure.confirm import against, each_apart, true_gradients, with_error_bars
from gradguard.measure.cuts import Cuts, measure_cuts, unseen_exit
from gradguard.measure.entries import every_entry
from gradguard.measure.excuses import standing_excuses
from gradguard.measure.exits import Effect
from gradguard.measure.findings import differs, findings_of, is_settled
from gradguard.measure.hooks import across_hooks
from gradguard.measure.kernels.opaque import Alone, first_visit, measure_alone
from gradguard.measure.nodes import Inspection, inspect
from gradguard.measure.profile import Profile
from gradguard.measure.screen import screen
from gradguard.measure.sweeps import Reference, sweep
from gradguard.measurement import ALL_WRONG, Found, Gap, Link, Measurement, Probe, Sample
from gradguard.replay.plan import Plan
from gradguard.step.capture import Gradients
from gradguard.tape.record import record
from gradguard.tape.tape import Phase


@dataclass
class Record:
    """What the stages have found so far. It counts even if the rest never arrives."""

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
    is_far_off: bool = False
    """The real gradient has missed its screen by far more than rounding would."""
    is_partial: bool = False
    """Not every tensor behind a fault was measured."""

    @property
    def has_fault(self) -> bool:
        return any(isinstance(item, Measurement) and item.is_confirmed and differs(item) for item in self.found)


def run_stages(state: Record, starving: Collection[str], *, exhaustive: bool) -> None:
    bench, names = state.bench, [name for name in state.sample.tensors if name not in state.sample.outside]
    profile = bench.profile.expecting(idle=_known_as_rounding(bench, names))
    needs_backward = bench.is_coarse or bench.has_opaque_kernels or state.sample.redraws or bench.hints.needs_backward
    if needs_backward or not _screen_the_real_gradient(state, profile, names):
        if not bench.tape.has_backward:
            tape = record(bench.replay, Plan(backward=True))[0]
            state.bench = Bench(bench.replay, tape, bench.profile, bench.real, bench.leeway, bench.hints)
        profile = _check_the_chain(state, names)
    bench, reference = state.bench, state.reference
    state.found += across_hooks(bench)
    if reference is not None and (bench.is_small or not state.has_fault):
        try:
            measure_cuts(bench, reference, profile, starving, state.cuts)
        finally:
            state.found += state.cuts.faults
        if not state.has_fault and _is_audit_due(bench):
            _look_for_an_unseen_exit(state)
        if exhaustive:
            state.sides[Link.WHOLE], measurements = every_entry(bench, reference, profile, state.found)
            state.found += measurements


def _known_as_rounding(bench: Bench, names: list[str]) -> list[str]:
    known, scale = {} if bench.hints.is_audit else bench.hints.only_rounding, abs(bench.replay.scale)
    return [name for name in names if 0 < bench.profile.norm[name] <= MARGIN * scale * known.get(name, 0.0)]


def _screen_the_real_gradient(state: Record, profile: Profile, names: list[str]) -> bool:
    """In float32 or float64 one forward pass is enough, unless it misses."""
    reference, found = screen(state.bench, Reference(None), profile, names, {})
    if is_enough := all(map(is_settled, found)) and not _slopes_without_gradient(profile, found):
        state.reference, state.found = reference, [*state.found, *found]
        idle = {name: Gap(norm, norm, 0.0, error=norm) for name in profile.idle for norm in [profile.norm[name]]}
        state.found.append(Measurement(Link.RUN, idle, Probe.EXACT, is_confirmed=False))
    state.is_far_off = any(TARGET * gap.unit < MARGIN * gap.size for each in found for gap in each.gaps.values())
    return is_enough


def _check_the_chain(state: Record, names: list[str]) -> Profile:
    """The true derivative against the tape's backward, and that against the real gradient."""
    bench, norms = state.bench, dict[str, float]()
    comparison, alone = _compare(state, names)
    state.found += alone.found
    expected = bench.profile.real | {name: gap.true for name, gap in comparison.gaps.items()}
    profile = bench.profile.expecting(expected)
    apart = [name for name in comparison.apart if comparison.gaps[name].size > expected[name] / MARGIN]
    profile = profile.expecting(
        idle=[name for name in apart if profile.is_tiny(name) or (name in state.sample.zero and expected[name])]
    )
    if not state.has_fault:
        state.reference = Reference(bench.wide, excuses=standing_excuses(bench) | alone.excuses)
        if state.is_far_off and not (comparison.apart or state.reference.excuses):  # the rule would miss as well
            state.reference = replace(state.reference, held=bench.exempt_cuts.union(bench.reported_cuts))
            _inspect_and_confirm(state, profile, names, norms, alone)
        else:
            _check_the_rule(state, profile, names, norms, alone)
        _look_closer(state, profile, norms, alone)
    bench.hints.needs_backward = bench.is_coarse or bench.peers.any(bool(state.reference and state.reference.excuses))
    if state.has_fault:
        bystanders = {name: gap for name, gap in comparison.gaps.items() if name not in comparison.apart}
        state.found.append(Measurement(Link.RUN, bystanders, Probe.EXACT, False, bench.standard))
    elif state.sample.redraws:
        assert state.reference is not None
        behind = {*bench.groups.behind(state.reference.excuses), *bench.behind_cuts(state.reference.held)}
        behind.update(_altered_by_design(bench))
        held = bench.in_order(behind)  # which cannot be done inside compiled code
        # Its draws may be the eager ones after all. A gap accuses nobody, since they may also be others.
        alike = {name: gap for name, gap in comparison.gaps.items() if name not in comparison.apart}
        state.found.append(Measurement(Link.RUN, alike, Probe.EXACT, False, bench.standard))
        rest = [name for name in comparison.apart if name not in held]
        state.found += through_compiled_code(bench, _of_real(bench, norms), rest)
    else:
        state.found += comparison.with_rounding(norms)
        state.sides[Link.RUN] = comparison.real, comparison.wide
    return profile


def _check_the_rule(state: Record, profile: Profile, names: list[str], norms: dict[str, float], alone: Alone) -> None:
    assert state.reference is not None
    state.reference, found = screen(state.bench, state.reference, profile, names, norms)
    state.found += found
    if not all(map(is_settled, found)):
        _inspect_and_confirm(state, profile, names, norms, alone)


def _look_closer(state: Record, profile: Profile, norms: dict[str, float], alone: Alone) -> None:
    """At the gradients that have turned out much smaller than the step was chosen for, and yet not zero."""
    bench, comparison, before = state.bench, state.comparison, (len(state.found), state.reference)
    assert comparison is not None
    if not state.has_fault and (slopes := _slopes_without_gradient(profile, state.found)):
        _check_the_rule(state, profile.looking_for(slopes), list(slopes), {}, alone)
        if not state.has_fault:  # they were rounding, so the first look stands
            state.found, state.reference = state.found[: before[0]], before[1]
    small = {n: norm for n, norm in norms.items() if MARGIN * norm < profile.yardstick(n) and profile.norm[n]}
    unknown = [name for name in small if bench.hints.is_audit or name not in bench.hints.only_rounding]
    if unknown and bench.is_small and bench.wide != bench.widest and state.reference and not state.has_fault:
        widest, comparison.dtype_of_norms = replace(state.reference, dtype=bench.widest), bench.widest
        small = dict(sweep(bench, widest, profile.direction(profile.scaling(small))).norms)
        norms.update(small)
    zero = [name for name, norm in small.items() if comparison.may_be_zero(name, norm)]
    if (late := _blurred(state.found, set(zero) - profile.idle)) and not state.has_fault:
        _check_the_rule(state, profile.expecting(idle=[*profile.idle, *late]), late, {}, alone)
    small = {name: norm for name, norm in small.items() if name not in zero}
    if comparison.dtype_of_norms != bench.widest:  # in float32 a tiny one may be rounding too
        small = {name: norm for name, norm in small.items() if name not in profile.idle}
    if small and not state.has_fault:
        first_look, reference = list(state.found), state.reference
        _check_the_rule(state, profile.expecting({**profile.norm, **small}), list(small), norms, alone)
        state.reference = reference
        if not state.has_fault and len(_blurred(state.found, small)) == len(small):
            state.found = first_look


def _blurred(found: Iterable[Found], names: Collection[str]) -> list[str]:
    """Those whose rule agrees, within an error bar that is too wide."""
    rules = (each for each in found if isinstance(each, Measurement) and each.link is Link.RULE) if names else ()
    latest = {name: finding for each in rules for name, finding in findings_of(each).items() if name in names}
    return [name for name, finding in latest.items() if finding.agrees and not finding.is_settled]


def _slopes_without_gradient(profile: Profile, found: Iterable[Found]) -> dict[str, float]:
    """Differences keep their own digits, so where the loss ignores a tensor, its slope is exactly zero."""
    screens = [each for each in found if isinstance(each, Measurement) and each.probe is Probe.RANDOM]
    gaps = {name: gap for each in screens for name, gap in each.gaps.items() if not profile.norm[name]}
    return {name: gap.size for name, gap in gaps.items() if 0 < gap.size < AGREEMENT * MARGIN * gap.unit}


def _altered_by_design(bench: Bench) -> Iterator[str]:
    """Weights that the step rewrites, and tables whose gradient PyTorch alters."""
    for call in bench.tape.calls(Phase.FORWARD):
        is_altered = call.traits.name == "embedding" and (call.args[2:3] not in ((), (-1,)) or any(call.args[3:4]))
        yield from bench.dataflow.behind(call.reads[:1] if is_altered else call.written * call.passes_difference)


def _of_real(bench: Bench, true_norms: dict[str, float]) -> Profile:
    return bench.profile.expecting(idle=[n for n, norm in true_norms.items() if norm < bench.profile.real[n] / 1000])


def _compare(state: Record, names: list[str]) -> tuple[Comparison, Alone]:
    bench = state.bench
    comparison = state.comparison = Comparison(bench, names, (visit := first_visit(bench)).tap)
    trusted = [kernel for kernel in bench.tape.kernels if kernel.is_users and not kernel.opaque]
    is_another = comparison.terms.keeps_values and not bench.repeats(comparison.loss, bench.tape.loss_value)
    if bench.peers.any(bool(trusted)) and (is_another or _has_hidden_work(bench, comparison)):
        for kernel in trusted:  # an extension has written to their tensors unseen
            kernel.opaque = True
        bench.has_opaque_kernels = True
        return _compare(state, names)
    if is_another:
        raise Abort(
            "PyTorch's operators do not account for the loss: other code writes to the step's tensors.", ways_out=True
        )
    return comparison, measure_alone(bench, visit) if bench.has_opaque_kernels else Alone()


def _has_hidden_work(bench: Bench, comparison: Comparison) -> bool:
    far = [
        name for name in comparison.apart if not bench.profile.is_tiny(name) and name not in bench.hints.only_rounding
    ]
    is_explained = bench.peers.any(bool(bench.facts.reentrant)) or not comparison.repeats_forward
    return bool(far) and not is_explained and bool(comparison.strays(far))


def _inspect_and_confirm(
    state: Record, profile: Profile, names: list[str], norms: dict[str, float], alone: Alone
) -> None:
    for band in profile.bands(names):
        inspection, joint = _best_attempt(state, profile, band, norms)
        state.inspections.append(inspection)
        state.reference = (
            replace(inspection.reference, stride=1.0, is_careful=False)
            if not differs(joint) or not state.has_fault
            else state.reference
        )
        state.found += [*inspection.excused, joint]
        if not is_settled(joint):
            state.found += [m for m in alone.suspicions if not differs(joint) and not set(band).isdisjoint(m.gaps)]
        if any(finding.is_suspect for finding in findings_of(joint).values()):
            _confirm(state, inspection, profile, joint, norms)
        if state.has_fault and not state.bench.is_small:
            state.is_partial = True
            return


def _best_attempt(
    state: Record, profile: Profile, band: list[str], norms: dict[str, float]
) -> tuple[Inspection, Measurement]:
    bench, reference, attempts = state.bench, state.reference, list[tuple[Inspection, Measurement]]()
    assert reference is not None
    variants: list[dict[str, object]] = [] if bench.is_small or bench.wide == bench.widest else [{"dtype": bench.wide}]
    variants += [{"dtype": bench.widest}]
    if bench.has_opaque_kernels or bench.widest != torch.float64:
        variants += [{"dtype": bench.widest, "stride": stride} for stride in (STEP_RATIO**2, 1 / STEP_RATIO)]
    # A held clamp may pass on a value that the next operator cannot take.
    variants += [{"dtype": bench.widest, "free_branches": True}]
    excused = []
    for variant in variants:
        inspection = inspect(bench, replace(reference, is_careful=True, **variant), profile, band)  # type: ignore[arg-type]
        excused += inspection.excused
        inspection = replace(inspection, excused=list(excused))
        reference = replace(inspection.reference, stride=1.0, free_branches=False)
        attempts.append((inspection, joint := with_error_bars(bench, inspection, profile, band, norms)))
        is_certain = inspection.reference.dtype == bench.widest or bench.peers.any(inspection.has_users_code)
        if is_settled(joint) or (differs(joint) and is_certain):
            return attempts[-1]
    return min(attempts, key=lambda attempt: _width(attempt[1]))


def _width(joint: Measurement) -> float:
    gap = next(iter(joint.gaps.values()))
    return width if (width := gap.error + gap.size) == width else float("inf")


def _confirm(
    state: Record, inspection: Inspection, profile: Profile, joint: Measurement, norms: dict[str, float]
) -> None:
    bench = state.bench
    is_builtin = not bench.peers.any(inspection.has_users_code)
    if is_builtin and not bench.is_coarse and not bench.repeats(inspection.reading.loss, bench.tape.loss_value):
        raise Abort("the loss has a different value in float64, as when a sigmoid saturates before a logarithm.")
    truth = true_gradients(bench, inspection)
    if truth is not None and (exact := against(truth, bench, inspection, profile)) is not None:
        state.found.append(exact)
        earlier = state.sides.get(Link.RULE, ({}, {}))
        tested = {name: inspection.reading.gradients.get(name) for name in exact.gaps}
        state.sides[Link.RULE] = {**earlier[0], **tested}, {**earlier[1], **truth}
    else:
        for measurement in each_apart(bench, inspection, profile, joint, norms):
            state.found.append(measurement)


def _is_audit_due(bench: Bench) -> bool:
    """An unseen exit comes back as a constant, so a step with more of those than before is looked at anew.

    Beside opaque kernels it takes one at least. In training it waits for a check that has run the step only once.
    """
    hints = bench.hints
    hints.audited_constants = -1 if hints.is_audit else hints.audited_constants
    is_new = bench.peers.any(bench.dataflow.constants > max(hints.audited_constants, bench.has_opaque_kernels - 1))
    return is_new and (bench.replay.runs < 2 or not bench.leeway.solvers or hints.checks % AUDIT_EVERY == 1)


def _look_for_an_unseen_exit(state: Record) -> None:
    state.unseen_exit = unseen_exit(state.bench)
    if state.unseen_exit is None:
        state.bench.hints.audited_constants = state.bench.dataflow.constants
    else:
        state.found.append(Measurement(Link.CUT, dict.fromkeys(state.bench.names, ALL_WRONG), Probe.EXACT, True))
