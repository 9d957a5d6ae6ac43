"""The order of a check."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from gradguard.constants import AUDIT_EVERY, MARGIN, TARGET
from gradguard.errors import Abort
from gradguard.measure.bench import Bench
from gradguard.measure.comparison import Comparison
from gradguard.measure.compiled import through_compiled_code
from gradguard.measure.cuts import measure_cuts, unseen_exit
from gradguard.measure.entries import every_entry
from gradguard.measure.excuses import standing_excuses
from gradguard.measure.findings import is_settled
from gradguard.measure.hooks import across_hooks
from gradguard.measure.kernels.opaque import Alone, first_visit, measure_alone
from gradguard.measure.profile import Profile
from gradguard.measure.record import Record
from gradguard.measure.rule import check_the_rule, inspect_and_confirm
from gradguard.measure.screen import screen
from gradguard.measure.small_gradients import look_closer, slopes_without_gradient
from gradguard.measure.sweeps import Reference
from gradguard.measurement import ALL_WRONG, Gap, Link, Measurement, Probe
from gradguard.replay.plan import Plan
from gradguard.tape.record import record
from gradguard.tape.tape import Phase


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
    reference, found, state.missed = screen(state.bench, Reference(None), profile, names, {})
    if is_enough := all(map(is_settled, found)) and not slopes_without_gradient(profile, found):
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
            inspect_and_confirm(state, profile, names, norms, alone)
        else:
            check_the_rule(state, profile, names, norms, alone)
        look_closer(state, profile, norms, alone)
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
