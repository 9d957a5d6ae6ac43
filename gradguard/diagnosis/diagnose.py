"""Turn findings into a report."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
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


def diagnose(case: Case, findings: Findings) -> Report:
    blame, symptom, broken = Blame(), Symptom(""), dict(findings.broken)
    meter, cuts, trouble = CutMeter(case, findings), list[tuple[Cut, Gap]](), list[str]()
    if broken:
        worst = _worst(broken)
        symptom = Symptom(kind_of(broken[worst]))
        with _not_hiding_the_failure(trouble):
            blame = _blame(case, findings)
            symptom = symptom_of(case, findings, worst)
            cuts = meter.cuts()
            for call in list(blame.culprits.values())[:2]:
                if call and call.is_custom and findings.balance and case.replay.peers.size == 1:
                    blame.notes += interrogate(case, findings.balance.ledger.graph.calls, call)
    else:
        cuts = meter.cuts()
        starved = meter.starved()
        for cut, gap in cuts:
            if case.policy.cuts_fail or set(starved) & set(cut.parameters):
                blame.add([Site(cut.module, cut.operation, cut.location)], could_be_meant=True)
            if case.policy.cuts_fail:
                broken |= {
                    name: replace(gap, spread=gap.size) for name in cut.parameters if name in case.backprop.gradients
                }
                symptom = Symptom(
                    symptom.text or f'a cut removes about {cut.share:.0%} of the gradient, and cuts="fail"'
                )
        if starved:
            broken |= dict.fromkeys(starved, Gap(1.0, 0.0, 1.0, 0.0))
            symptom = Symptom("missing: the loss depends on the parameter, but a cut leaves it no gradient")
    by_hooks = blame_parameter_hooks(case, blame)
    if by_hooks and not broken:
        symptom = Symptom(kind_of(by_hooks[_worst(by_hooks)]))
    return _report(case, findings, by_hooks | broken, blame, symptom, [cut for cut, _ in cuts], trouble)


def _worst(gaps: dict[str, Gap]) -> str:
    return max(gaps, key=lambda name: gaps[name].distance.distance)


def _blame(case: Case, findings: Findings) -> Blame:
    if findings.fault == "run":
        return blame_run(case, findings)
    if findings.fault == "precision" or findings.balance is None:
        return blame_precision(case, findings)
    return blame_leaks(case, findings.balance)


@contextmanager
def _not_hiding_the_failure(trouble: list[str]) -> Iterator[None]:
    try:
        yield
    except (Exception, Abort) as error:
        trouble.append(f"The diagnosis was cut short ({type(error).__name__}: {error}).")


def _report(
    case: Case,
    findings: Findings,
    broken: dict[str, Gap],
    blame: Blame,
    symptom: Symptom,
    cuts: list[Cut],
    trouble: list[str],
) -> Report:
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
        cuts=tuple(cuts),
        notes=(*findings.notes, *blame.notes, *trouble),
        _workings=Workings(tuple(blame.allow), each, blame.imbalances, symptom.entries, len(case.names), threshold),
    )
