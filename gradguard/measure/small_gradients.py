"""A second look at gradients that are missing or tiny, with a step that suits them."""

from collections.abc import Collection, Iterable
from dataclasses import replace

from gradguard.constants import MARGIN
from gradguard.measure.findings import findings_of
from gradguard.measure.kernels.opaque import Alone
from gradguard.measure.profile import Profile
from gradguard.measure.record import Record
from gradguard.measure.rule import check_the_rule
from gradguard.measure.sweeps import sweep
from gradguard.measurement import Found, Link, Measurement, Probe


def look_closer(state: Record, profile: Profile, norms: dict[str, float], alone: Alone) -> None:
    """At the gradients that have turned out much smaller than the step was chosen for, and yet not zero."""
    bench, comparison, before = state.bench, state.comparison, (len(state.found), state.reference)
    assert comparison is not None
    if not state.has_fault and (slopes := slopes_without_gradient(profile, state.found)):
        check_the_rule(state, profile.looking_for(slopes), list(slopes), {}, alone)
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
        check_the_rule(state, profile.expecting(idle=[*profile.idle, *late]), late, {}, alone)
    small = {name: norm for name, norm in small.items() if name not in zero}
    if comparison.dtype_of_norms != bench.widest:  # in float32 a tiny one may be rounding too
        small = {name: norm for name, norm in small.items() if name not in profile.idle}
    if small and not state.has_fault:
        first_look, reference = list(state.found), state.reference
        check_the_rule(state, profile.expecting({**profile.norm, **small}), list(small), norms, alone)
        state.reference = reference
        has_seen_others = len(small) < len(norms) - len(zero)  # or the first look was blind too
        if has_seen_others and not state.has_fault and len(_blurred(state.found, small)) == len(small):
            state.found = first_look


def _blurred(found: Iterable[Found], names: Collection[str]) -> list[str]:
    """Those whose rule agrees, within an error bar that is too wide."""
    rules = (each for each in found if isinstance(each, Measurement) and each.link is Link.RULE) if names else ()
    latest = {name: finding for each in rules for name, finding in findings_of(each).items() if name in names}
    return [name for name, finding in latest.items() if finding.agrees and not finding.is_settled]


def slopes_without_gradient(profile: Profile, found: Iterable[Found]) -> dict[str, float]:
    """Differences keep their own digits, so where the loss ignores a tensor, its slope is exactly zero."""
    screens = [each for each in found if isinstance(each, Measurement) and each.probe is Probe.RANDOM]
    gaps = {name: gap for each in screens for name, gap in each.gaps.items() if not profile.norm[name]}
    return {name: gap.size for name, gap in gaps.items() if gap.size > 0}
