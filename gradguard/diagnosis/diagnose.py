"""Say what a judgement means: where the fault is, of what kind, and which cuts there are."""

from dataclasses import replace

from gradguard.decide import kernels
from gradguard.decide.findings import Finding
from gradguard.decide.inquiry import Inquiry
from gradguard.decide.judge import Status
from gradguard.decide.reporting import Diagnosis, proof_of
from gradguard.diagnosis.culprits import Blame, blame_imbalances, blame_precision
from gradguard.diagnosis.cuts import cuts_that_matter
from gradguard.diagnosis.excused import about_inexact, surrogates
from gradguard.diagnosis.linearity import interrogate
from gradguard.diagnosis.run_faults import blame_run
from gradguard.diagnosis.symptoms import kind_of, symptom_of
from gradguard.errors import Abort
from gradguard.measurement import ALL_WRONG, Link
from gradguard.methods.bench import Bench
from gradguard.methods.gaps import exact_gaps
from gradguard.methods.graph import Call
from gradguard.report import Site, Workings

MOST_INTERROGATED = 2
"""Culprits whose backward is also tried for linearity, at a replay each."""


def diagnose(inquiry: Inquiry) -> Diagnosis:
    judgement, diagnosis, blame = inquiry.judgement, Diagnosis(), Blame()
    proofs = {name: proof_of(judgement, name) for name in judgement.named(Status.BROKEN)}
    of_chain = {name: proof for name, proof in proofs.items() if proof.link not in (Link.CUT, Link.HOOK, Link.KERNEL)}
    worst = max(of_chain or proofs, key=lambda name: proofs[name].gap.distance, default=None)
    diagnosis.symptom = "" if worst is None else kind_of(proofs[worst].gap)
    try:
        if worst in of_chain:
            _explain(inquiry, worst, of_chain, diagnosis, blame)
        if judgement.verdict != "inconclusive":
            measured = cuts_that_matter(inquiry)
            diagnosis.cuts = [cut for cut, _ in measured]
            diagnosis.cuts += surrogates(inquiry.bench)
            blame.notes += about_inexact(inquiry.bench)
            shares = {name: replace(gap, spread=gap.size) for cut, gap in measured for name in cut.parameters}
            diagnosis.gaps = {name: shares[name] for name in shares.keys() & proofs if proofs[name].link is Link.CUT}
    except (Exception, Abort) as error:  # trouble here must not hide the verdict
        cause = error if isinstance(error, Abort) else f"{type(error).__name__}: {error}."
        blame.notes.append(f"The diagnosis was cut short: {cause}")
    _blame_kernels(inquiry, blame)
    _blame_cuts_and_hooks(inquiry, diagnosis, blame, is_all=not of_chain)
    if proofs and inquiry.sample.redraws and not any(proof.reference.compiled for proof in proofs.values()):
        blame.notes.append(
            "These figures come from an eager repeat of the step, since compiled code draws its own random numbers."
        )
    if inquiry.exhaustive and judgement.verdict != "inconclusive":
        entries = sum(inquiry.bench.profile().count[name] for name in judgement.named(Status.CHECKED, Status.BROKEN))
        blame.notes.append(f"Each of the {entries:.0f} entries was wiggled in turn.")
    diagnosis.culprits, diagnosis.candidates, diagnosis.notes = list(blame.culprits), blame.candidates, blame.notes
    diagnosis.workings = replace(diagnosis.workings, allow=tuple(blame.allow), imbalances=blame.imbalances)
    return diagnosis


def _explain(inquiry: Inquiry, worst: str, proofs: dict[str, Finding], diagnosis: Diagnosis, blame: Blame) -> None:
    bench, proof = inquiry.bench, proofs[worst]
    broken, calls = {name: finding.gap for name, finding in proofs.items()}, []
    if proof.reference.compiled or (proof.link is Link.RUN and not _replay_has_it_too(bench, worst, proof)):
        blame_run(bench, broken, inquiry.judgement.named(Status.CHECKED), blame)
    elif proof.link is Link.RUN:
        blame_precision(bench, proof.reference.backward, list(broken), blame)
    else:
        imbalances = bench.imbalances(replace(proof.reference, held=frozenset(), balanced=True), list(broken))
        calls = imbalances.balance.graph.calls
        blame_imbalances(bench, imbalances, blame)
    diagnosis.symptom, entries = symptom_of(bench, worst, proof)
    diagnosis.symptom, diagnosis.workings = blame.symptom or diagnosis.symptom, Workings(entries=entries)
    for call in list(blame.culprits.values())[:MOST_INTERROGATED]:
        if call and call.is_custom and calls and bench.replay.peers.size == 1:
            blame.notes += interrogate(bench.replay, calls, call)


def _replay_has_it_too(bench: Bench, name: str, proof: Finding) -> bool:
    real, repeated = bench.backprop.gradients, bench.replay.record_backward().gradients
    return exact_gaps({name: real[name]}, repeated, bench.replay.peers)[name].size < proof.gap.size / 2


def _blame_kernels(inquiry: Inquiry, blame: Blame) -> None:
    proofs = [finding for found in inquiry.judgement.calls.values() for finding in found if kernels.is_proof(finding)]
    for proof in sorted(proofs, key=lambda finding: -finding.gap.distance.distance):
        (site,), (index,) = proof.question.sites, proof.question.kernels
        kernel = dict(enumerate(inquiry.bench.replay.recording.kernels)).get(index)  # another rank may have more
        blame.add([site], Call(site, "", kernel and kernel.function, 0), could_be_meant=True)
    if proofs:
        blame.notes.append("The figures are those of the gradient that this kernel returns, measured alone in 16 bits.")


def _blame_cuts_and_hooks(inquiry: Inquiry, diagnosis: Diagnosis, blame: Blame, *, is_all: bool) -> None:
    judgement = inquiry.judgement
    grounds = [(name, f) for name in judgement.named(Status.BROKEN) for f in judgement.rulings[name].grounds]
    starved = {name for name, finding in grounds if finding.link is Link.CUT and finding.question.setting}
    for _, finding in grounds:
        if finding.link is Link.HOOK or (finding.link is Link.CUT and not finding.question.setting):
            blame.add(list(finding.question.sites), could_be_meant=True)
    for cut in (cut for cut in diagnosis.cuts if starved.intersection(cut.parameters)):
        blame.add([Site(cut.module, cut.operation, cut.location)], could_be_meant=True)
    diagnosis.gaps |= dict.fromkeys(starved, ALL_WRONG)
    if starved:
        blame.notes.append("If these parameters are meant to stay fixed, call requires_grad_(False) on them.")
    if starved and is_all:
        diagnosis.symptom = "missing: the loss depends on the parameter, but a cut leaves it no gradient"
    elif is_all and any(finding.link is Link.CUT for _, finding in grounds):
        share = f"about {diagnosis.cuts[0].share:.0%}" if diagnosis.cuts else "part"
        diagnosis.symptom = f'a cut removes {share} of the gradient, and cuts="fail"'
