"""One check, from a real step to its report. Every host and the stand-alone functions come through here."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from math import inf, isfinite

import torch
from torch import Tensor

from gradguard.allow import Allowances
from gradguard.constants import AUDIT_EVERY
from gradguard.decide.judge import Judgement, Policy, Status, judge
from gradguard.decide.reporting import IN_TRAINING, inconclusive, report_on
from gradguard.diagnosis.crossings import with_crossings
from gradguard.diagnosis.diagnose import diagnose
from gradguard.diagnosis.nonfinite import nonfinite_loss, nonfinite_names, nonfinite_report
from gradguard.errors import Abort, Trouble, is_out_of_memory
from gradguard.measure.bench import Bench, Leeway
from gradguard.measure.convention import Convention
from gradguard.measure.fitting import Fitter, Holders
from gradguard.measure.hints import Hints
from gradguard.measure.own_backward import own_backward
from gradguard.measure.partners import partners_of
from gradguard.measure.profile import Profile
from gradguard.measure.record import Record
from gradguard.measure.stages import run_stages
from gradguard.measurement import Obstacle, Sample
from gradguard.parallel.shards import Shard, shards_in
from gradguard.progress import log
from gradguard.replay.device_memory import giving_memory_back
from gradguard.replay.plan import Plan
from gradguard.replay.replay import Replay, ReplayError, replaying
from gradguard.report import Report
from gradguard.step.capture import Backprop
from gradguard.step.step import Step
from gradguard.tape.record import record


@dataclass(frozen=True)
class Terms:
    """What the caller asks of a check."""

    policy: Policy = field(default_factory=Policy)
    allow: Allowances = field(default_factory=Allowances)
    optimized: Collection[str] | None = None
    """The parameters for which getting no gradient at all is a fault. None means all."""
    lists_surrogates: bool = True
    """False where the question is about one rule, which a surrogate then fails."""
    in_training: bool = True
    """Only there may a solver or an estimator be a little off."""
    exhaustive: bool = False
    deadline: float = inf
    """On the clock of ``time.monotonic``."""
    ways_out: str = IN_TRAINING
    passes_errors_on: bool = False
    """What the user's code raises on its first run is its own fault, and reaches the caller."""
    holders: Holders = field(default_factory=dict)
    """Among ranks, those that began with the same values of each tensor."""
    constant: Collection[str] = ()
    """The tensors whose values could not tell."""


def check(step: Step, subject: Backprop | Collection[str], terms: Terms, hints: Hints, seed: int) -> Report:
    """The ``subject`` is the result of the real backward pass or, if there was none, the parameters to check."""
    with giving_memory_back(step.start.devices):
        return _check(step, subject, terms, hints, seed)


def _check(step: Step, subject: Backprop | Collection[str], terms: Terms, hints: Hints, seed: int) -> Report:
    real = subject if isinstance(subject, Backprop) else None
    names, tape = list(subject.gradients if isinstance(subject, Backprop) else subject), None
    try:
        with replaying(step, names, real.scale if real else 1.0, seed, terms.deadline) as replay:
            replay.needs = replay.needs.with_those_of(hints.needs, replay.peers)
            backward = real is None or replay.peers.any(hints.needs_backward or _is_in_16_bits(step))
            tape, outcome = record(replay, Plan(backward=backward), keeps_gradients=real is None)
            backprop = real or own_backward(replay, outcome)
            if replay.peers.any(not isfinite(backprop.loss)):
                raise Abort(nonfinite_loss(backprop.loss))
            if real is None and (bad := nonfinite_names(backprop.gradients)):
                return nonfinite_report(replay, bad, len(names))
            may_cut = not terms.policy.cuts_fail
            leeway = Leeway(terms.allow, terms.lists_surrogates and may_cut, terms.in_training, may_cut)
            bench = Bench(replay, tape, Profile(replay, backprop.gradients, backprop.loss), backprop, leeway, hints)
            return _measure_and_judge(bench, terms) if replay.peers.size == 1 else _with_all_ranks(bench, terms)
    except (Exception, Abort) as error:
        if (
            terms.passes_errors_on
            and tape is None
            and isinstance(error, ReplayError)
            and isinstance(error.cause, Exception)
        ):
            raise error.cause from None
        return inconclusive(obstacle_from(error), terms.ways_out)


def _is_in_16_bits(step: Step) -> bool:
    """A guess that spares a first check one recording."""
    with step.precision():
        is_autocast = torch.is_autocast_enabled(step.device.type)
    weights: tuple[Tensor | Shard, ...] = (*step.start.root.parameters(), *shards_in(step.start.root).values())
    return is_autocast or any(weight.dtype.itemsize == 2 for weight in weights)


def _with_all_ranks(bench: Bench, terms: Terms) -> Report:
    """A gradient is wrong only if no convention makes it right. The last check's is tried first."""
    hints, peers, fitter = bench.hints, bench.peers, Fitter(bench, terms.holders)
    hints.partners = hints.partners or partners_of(bench.tape, terms.constant)
    known = hints.convention or Convention()
    first = fitter.for_this_check(known) if known.has_passed else fitter.guess(known.corrections)

    def by(convention: Convention) -> Report:
        bench.profile = bench.profile.under(convention)
        report = _measure_and_judge(bench, terms)
        hints.convention = replace(convention, has_passed=convention.has_passed or report.verdict == "pass")
        return report

    report = by(first) if peers.any(known.has_passed or first.is_plain_sum) else None
    if report is not None and not peers.any(report.verdict == "fail"):
        return report
    try:
        if not bench.tape.has_backward:
            tape = record(bench.replay, Plan(backward=True))[0]
            bench = Bench(bench.replay, tape, bench.profile, bench.real, bench.leeway, hints)
        fitted = fitter.fit(bench, known.corrections)
    except (Exception, Abort):
        if report is not None and peers.any(bool(report.culprits)):
            return report
        raise
    second = fitted or (first if known.has_passed else fitter.nearest(known.corrections))
    is_new = report is None or peers.any((second.gains, second.factor) != (first.gains, first.factor))
    report = by(second) if report is None or (is_new and (fitted or peers.any(bool(report.culprits)))) else report
    pooled = fitter.for_this_check(replace(second, pools=True))
    may_differ = is_new or pooled.alike != second.alike
    if peers.any(report.verdict == "fail") and peers.any(may_differ) and not peers.any(bool(report.culprits)):
        report = by(pooled)
    is_unexplained = not peers.any(bool(report.culprits)) and fitted is None
    return with_crossings(report, bench) if is_unexplained and report.broken else report


def _measure_and_judge(bench: Bench, terms: Terms) -> Report:
    missing = [name for name, gradient in bench.real.gradients.items() if gradient is None]
    starving = set(missing).intersection(
        *bench.peers.gather(missing), missing if terms.optimized is None else terms.optimized
    )
    zero = frozenset(name for name, norm in bench.profile.norm.items() if not norm)
    state = Record(bench, Sample(tuple(bench.names), zero, _behind_older_graphs(bench), _has_other_draws(bench)))
    try:
        run_stages(state, starving - state.sample.outside, exhaustive=terms.exhaustive)
    except (Exception, Abort) as error:
        state.found.append(obstacle_from(error))
    judgement = judge(state.sample, state.found, terms.policy)
    _learn(bench.hints, bench.replay, judgement)
    return report_on(judgement, diagnose(state, judgement, exhaustive=terms.exhaustive), terms.ways_out)


def _behind_older_graphs(bench: Bench) -> frozenset[str]:
    """The real backward pass has gone on into these graphs. No replay can, as their saved tensors are gone."""
    histories, names = bench.tape.histories, {id(tensor): name for name, tensor in bench.replay.step.parameters.items()}
    entered = bench.dataflow.tracked_inputs(histories) if histories else ()
    pending, seen, found = [histories[slot] for slot in entered], set(), []
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            found.append(names.get(id(getattr(node, "variable", None)), ""))
            pending += [earlier for earlier, _ in node.next_functions]
    return frozenset(bench.in_order(found))


def _has_other_draws(bench: Bench) -> bool:
    """The replay has to be the real step. Only compiled code's own random numbers excuse another loss."""
    replay, loss, real = bench.replay, bench.tape.loss_value, bench.real.loss
    assert bench.tape.loss is not None
    if not bench.peers.any(loss != real or bench.tape.loss.dtype.itemsize < 4):  # 16 bits would agree by chance
        return False
    if bench.peers.any(replay.rewinder.learn_what_to_copy(replay.written_by_step())):
        reason = "the step overwrites something large that it reads. From now on that is copied before a check."
        raise Abort(reason, Trouble.THIS_BATCH)
    is_close, draws = bench.repeats(loss, real), bench.peers.any(bench.facts.draws_when_compiled)
    if is_close or draws:
        return draws and (bench.is_coarse or not is_close)
    raise Abort(
        f"running the step again gives a loss of {loss:.7g}, and the real one was {real:.7g}. "
        "It depends on something that cannot be put back, or on something that it skips in a replay.",
        ways_out=True,
    )


def _learn(hints: Hints, replay: Replay, judgement: Judgement) -> None:
    hints.checks += 1
    hints.needs = replace(replay.needs, aliases=None, unbound=frozenset() if hints.is_audit else replay.needs.unbound)
    for name, ruling in judgement.rulings.items():
        rounding = [finding.gap.backprop for finding in ruling.grounds if finding.only_rounding]
        if ruling.status is not Status.UNEXERCISED:
            hints.only_rounding.pop(name, None)
        elif rounding and (name not in hints.only_rounding or (hints.checks - 1) % AUDIT_EVERY == 0):
            hints.only_rounding[name] = rounding[0] / abs(replay.scale)


def obstacle_from(error: BaseException) -> Obstacle:
    """The one place where an error becomes an obstacle."""
    log.debug("a check met an obstacle", exc_info=error)
    cause = error.cause if isinstance(error, ReplayError) else error
    if isinstance(cause, Abort):
        return Obstacle(str(cause), cause.trouble, ways_out=cause.ways_out)
    if is_out_of_memory(cause):
        return Obstacle("the check ran out of memory.", Trouble.MEMORY)
    if isinstance(error, ReplayError):
        return Obstacle(f"running the step again raised {error}.", ways_out=True)
    return Obstacle(f"the check itself raised {type(error).__name__}: {error}.")
