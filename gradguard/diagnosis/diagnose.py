"""Say what a judgement means: where the fault is, of what kind, and which cuts there are."""

from dataclasses import replace

from gradguard.decide.judge import Judgement, Status
from gradguard.decide.reporting import Diagnosis, proof_of
from gradguard.diagnosis.culprits import Blame, blame_suspects
from gradguard.diagnosis.linearity import interrogate
from gradguard.diagnosis.run_faults import blame_precision, blame_run
from gradguard.diagnosis.symptoms import kind_of, symptom_of
from gradguard.errors import Abort
from gradguard.measure.findings import Finding
from gradguard.measure.record import Record
from gradguard.measurement import Kind, Link, Obstacle
from gradguard.report import Cut, Site, Workings

MOST_INTERROGATED = 2
"""Culprits whose backward is also tried for linearity."""
_BESIDE_THE_CHAIN = (Link.CUT, Link.HOOK, Link.KERNEL)


def diagnose(state: Record, judgement: Judgement, *, exhaustive: bool) -> Diagnosis:
    diagnosis, blame = Diagnosis(), Blame()
    proofs = {name: proof_of(judgement, name) for name in judgement.named(Status.BROKEN)}
    of_chain = {name: proof for name, proof in proofs.items() if proof.link not in _BESIDE_THE_CHAIN}
    worst = max(of_chain or proofs, key=lambda name: proofs[name].gap.distance, default=None)
    diagnosis.symptom = "" if worst is None else kind_of(proofs[worst].gap)
    stops = [item.reason for item in state.found if isinstance(item, Obstacle)] * bool(proofs)
    try:
        if worst in of_chain:
            _explain(state, judgement, worst, of_chain, diagnosis, blame)
    except (Exception, Abort) as error:  # trouble here must not hide the verdict
        stops.append(str(error) if isinstance(error, Abort) else f"{type(error).__name__}: {error}.")
    blame.notes += [f"The diagnosis was cut short: {stop}" for stop in stops[:1]]
    if judgement.verdict != "inconclusive":
        diagnosis.cuts = [*state.cuts.listed, *_surrogates(judgement)]
    _blame_beside_the_chain(state, judgement, diagnosis, blame, is_all=not of_chain)
    if state.is_partial:
        blame.note("The step is large, so the tensors were measured only until one was wrong. More may be.")
    if proofs and judgement.sample.redraws and not any(proof.link is Link.WHOLE for proof in proofs.values()):
        blame.note(
            "These figures come from an eager repeat of the step, since compiled code draws its own random numbers."
        )
    if exhaustive and judgement.verdict != "inconclusive":
        entries = sum(state.bench.profile.count[name] for name in judgement.named(Status.CHECKED, Status.BROKEN))
        blame.note(f"Each of the {entries:.0f} entries was wiggled in turn.")
    diagnosis.culprits, diagnosis.candidates, diagnosis.notes = list(blame.culprits), blame.candidates, blame.notes
    diagnosis.workings = replace(diagnosis.workings, allow=tuple(blame.allow), imbalances=blame.imbalances)
    return diagnosis


def _surrogates(judgement: Judgement) -> list[Cut]:
    behind: dict[Site, dict[str, None]] = {}
    for each in (each for each in judgement.excused if each.kind is Kind.SURROGATE):
        behind.setdefault(each.site, {}).update(dict.fromkeys(each.tensors))
    return [Cut(site.module, site.operation, site.location, tuple(names)) for site, names in behind.items()]


def _explain(
    state: Record, judgement: Judgement, worst: str, proofs: dict[str, Finding], diagnosis: Diagnosis, blame: Blame
) -> None:
    bench, proof, comparison = state.bench, proofs[worst], state.comparison
    if state.inspections and any(f.link is Link.RULE for name in proofs for f in judgement.rulings[name].grounds):
        for inspection in state.inspections:
            if not proofs.keys().isdisjoint(inspection.direction.parts):
                blame_suspects(bench, inspection, proofs, blame)
    elif proof.link is Link.RUN and comparison is not None and not comparison.strays([worst]):
        blame_precision(bench, comparison, worst, blame)
    else:
        blame_run(bench, proofs, judgement.named(Status.CHECKED), blame)
    diagnosis.symptom, entries = symptom_of(state, worst, proof)
    diagnosis.symptom, diagnosis.workings = blame.symptom or diagnosis.symptom, Workings(entries=entries)
    kernels = [kernel for kernel in blame.culprits.values() if kernel and kernel.is_users]
    blame.notes += interrogate(bench, kernels[:MOST_INTERROGATED]) if bench.peers.size == 1 else []


def _blame_beside_the_chain(
    state: Record, judgement: Judgement, diagnosis: Diagnosis, blame: Blame, *, is_all: bool
) -> None:
    grounds = [finding for name in judgement.named(Status.BROKEN) for finding in judgement.rulings[name].grounds]
    kernels = {kernel.site: kernel for kernel in state.bench.tape.kernels}
    for finding in sorted(grounds, key=lambda finding: -finding.gap.distance.distance):
        if finding.link is Link.HOOK:
            blame.add(list(finding.sites), could_be_meant=True)
        for site in finding.sites if finding.link in (Link.CUT, Link.KERNEL) else ():
            blame.add([site], kernels.get(site), could_be_meant=True)
        if finding.link is Link.KERNEL:
            blame.note("The figures are those of the gradient that this kernel returns, measured alone.")
    if state.cuts.starved:
        blame.note("If these parameters are meant to stay fixed, call requires_grad_(False) on them.")
    if state.unseen_exit is not None:
        diagnosis.symptom = "partly missing: a value leaves PyTorch unseen, and comes back into the loss as a constant"
        operators = ", ".join(dict.fromkeys(call.traits.name for call in state.unseen_exit.consumers))
        blame.note(f"That constant goes into {operators}.")
    elif state.cuts.starved and is_all:
        diagnosis.symptom = "missing: the loss depends on the parameter, but a cut leaves it no gradient"
    elif is_all and any(finding.link is Link.CUT for finding in grounds):
        share = f"about {diagnosis.cuts[0].share:.0%}" if diagnosis.cuts else "part"
        diagnosis.symptom = f'a cut removes {share} of the gradient, and cuts="fail"'
