"""Turn findings into a report."""

from dataclasses import dataclass, field, replace
from statistics import median

from gradguard.diagnosis.culprits import Blame, blame_leaks, blame_precision
from gradguard.diagnosis.cuts import CutMeter
from gradguard.diagnosis.hooks import blame_parameter_hooks
from gradguard.diagnosis.linearity import interrogate
from gradguard.diagnosis.run_faults import blame_run
from gradguard.diagnosis.symptoms import Symptom, kind_of, symptom_of
from gradguard.errors import Abort
from gradguard.probes.gaps import Gap
from gradguard.report import Cut, Report, Site, Workings
from gradguard.verdict.case import Case, Findings
from gradguard.verdict.standards import TOLERANCE

MOST_INTERROGATED = 2
"""Culprits whose backward is also tried for linearity, at a replay each."""


@dataclass
class _Diagnosis:
    broken: dict[str, Gap]
    blame: Blame = field(default_factory=Blame)
    symptom: Symptom = field(default_factory=lambda: Symptom(""))
    cuts: list[Cut] = field(default_factory=list)


def diagnose(case: Case, findings: Findings) -> Report:
    found = _explain_failure(case, findings) if findings.broken else _judge_cuts(case, findings)
    by_hooks = blame_parameter_hooks(case, found.blame)
    if by_hooks and not found.broken:
        found.symptom = Symptom(kind_of(by_hooks[_worst(by_hooks)]))
    return _report(case, findings, replace(found, broken=by_hooks | found.broken))


def _explain_failure(case: Case, findings: Findings) -> _Diagnosis:
    worst = _worst(findings.broken)
    found = _Diagnosis(findings.broken, symptom=Symptom(kind_of(findings.broken[worst])))
    try:
        found.blame = _blame(case, findings)
        found.symptom = symptom_of(case, findings, worst)
        found.cuts = [cut for cut, _ in CutMeter(case, findings).cuts()]
        for call in list(found.blame.culprits.values())[:MOST_INTERROGATED]:
            if call and call.is_custom and findings.balance and case.replay.peers.size == 1:
                found.blame.notes += interrogate(case, findings.balance.ledger.graph.calls, call)
    except (Exception, Abort) as error:  # trouble here must not hide the failure
        found.blame.notes.append(f"The diagnosis was cut short ({type(error).__name__}: {error}).")
    return found


def _judge_cuts(case: Case, findings: Findings) -> _Diagnosis:
    """Backprop is right but for its cuts. One fails if the user says so, or if it leaves a parameter nothing."""
    meter = CutMeter(case, findings)
    measured, starved = meter.cuts(), meter.starved()
    found = _Diagnosis({}, cuts=[cut for cut, _ in measured])
    for cut, gap in measured:
        if case.policy.cuts_fail or set(starved) & set(cut.parameters):
            found.blame.add([Site(cut.module, cut.operation, cut.location)], could_be_meant=True)
        if case.policy.cuts_fail:
            sampled = [name for name in cut.parameters if name in case.backprop.gradients]
            found.broken |= dict.fromkeys(sampled, replace(gap, spread=gap.size))
    if starved:
        found.broken |= dict.fromkeys(starved, Gap(1.0, 0.0, 1.0, 0.0))
        found.symptom = Symptom("missing: the loss depends on the parameter, but a cut leaves it no gradient")
        found.blame.notes.append("If these parameters are meant to stay fixed, call requires_grad_(False) on them.")
    elif found.cuts and case.policy.cuts_fail:
        found.symptom = Symptom(f'a cut removes about {found.cuts[0].share:.0%} of the gradient, and cuts="fail"')
    return found


def _worst(gaps: dict[str, Gap]) -> str:
    return max(gaps, key=lambda name: gaps[name].distance.distance)


def _blame(case: Case, findings: Findings) -> Blame:
    if findings.fault == "run":
        return blame_run(case, findings)
    if findings.fault == "precision" or findings.balance is None:
        return blame_precision(case, findings)
    return blame_leaks(case, findings.balance)


def _report(case: Case, findings: Findings, found: _Diagnosis) -> Report:
    broken, blame, symptom = found.broken, found.blame, found.symptom
    distances = {name: broken[name].distance for name in sorted(broken, key=lambda n: -broken[n].distance.distance)}
    distance, error_bar = next(iter(distances.values()), (findings.distance, findings.error_bar))
    checked = [name for name in case.names if name in findings.resolution or name in broken]
    unexercised = [name for name in findings.unexercised if name not in broken]
    judged = {*checked, *unexercised}
    sound = [value for name, value in findings.resolution.items() if name not in broken]
    each = (
        dict.fromkeys(checked, 0.0 if broken else distance)
        | findings.distances
        | {n: d.distance for n, d in distances.items()}
    )
    smallest = max(sound) if sound else median(findings.resolution.values() or [float("nan")])
    threshold = min(max(TOLERANCE, smallest) / 2, distance if broken else 1.0)
    return Report(
        "fail" if broken else "pass",
        distance=float(distance),
        error_bar=float(error_bar),
        smallest_fault=float(smallest),
        reason=symptom.text,
        checked=tuple(checked),
        unexercised=tuple(unexercised),
        unresolved=tuple(name for name in case.names if name not in judged),
        broken=distances,
        culprits=tuple(blame.culprits),
        candidates=tuple(blame.candidates),
        cuts=tuple(found.cuts),
        notes=(*findings.notes, *blame.notes),
        _workings=Workings(tuple(blame.allow), each, blame.imbalances, symptom.entries, len(case.names), threshold),
    )
