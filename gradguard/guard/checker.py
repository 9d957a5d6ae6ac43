"""Check one backward pass of a run: alone, or with all ranks if the step communicates."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from math import isfinite
from typing import Any, TypeVar

from torch import Tensor

from gradguard import _torch
from gradguard.check import Terms, check, obstacle_from
from gradguard.decide.reporting import WAYS_OUT, inconclusive
from gradguard.diagnosis.nonfinite import check_nonfinite, nonfinite_loss, nonfinite_names
from gradguard.errors import Abort, Trouble
from gradguard.guard.accumulation import CountsItems, measure_division
from gradguard.guard.batch_parts import ON_A_PART, Extent, smaller
from gradguard.guard.host import Host
from gradguard.guard.influence import measure_influence
from gradguard.guard.options import Options
from gradguard.guard.ranks.company import Company
from gradguard.guard.ranks.replicas import ReplicaWatch
from gradguard.guard.ranks.subjects import in_common, with_those_of_others
from gradguard.guard.real_step import RealStep
from gradguard.guard.schedule import EARLY
from gradguard.measure.hints import Hints
from gradguard.measurement import Obstacle
from gradguard.observation import Observation
from gradguard.parallel.group import PeerLeft
from gradguard.progress import log
from gradguard.replay.device_memory import giving_memory_back
from gradguard.report import GRAVITY, Report
from gradguard.step.capture import Backprop
from gradguard.step.peers import Apart, Peers
from gradguard.step.step import See, Start, Step
from gradguard.tensors import is_quantised

T = TypeVar("T")
MOST_HALVINGS, INFLUENCE_EVERY = 4, 4


class Checker:
    def __init__(
        self, host: Host, options: Options, tensors: Callable[[], Mapping[str, Tensor]], company: Company
    ) -> None:
        self._host, self._options, self._tensors, self.company = host, options, tensors, company
        self.hints, self._influences, self.replicas = Hints(), 0, ReplicaWatch(company, tensors)
        self.occasion = ""
        """Names the backward pass that has just ended, alike on ranks that run their steps together."""
        company.steps_communicate = company.has_others and any(map(_torch.is_sharded, tensors().values()))

    def join_the_others(self) -> None:
        """The step has turned out to communicate. From here on, all ranks must have the same hints."""
        if not self.company.steps_communicate:
            self.company.steps_communicate, self.hints, self._influences = True, Hints(whole=self.hints.whole), 0

    def with_peers(self, purpose: str, work: Callable[[Peers], T]) -> T:
        """Raises ``PeerLeft`` if the step needs ranks that are not there."""
        if not self.company.has_others:
            return work(Peers())
        if not self.company.steps_communicate:
            with suppress(PeerLeft):
                found = work(alone := Apart())
            if not alone.is_needed_elsewhere:
                return found
            self.join_the_others()
        return work(self.company.for_a_check(f"{purpose} {self.occasion}"))

    def save_state(self, arguments: tuple[Any, ...], *, with_weights: bool = False) -> Start | Obstacle:
        host, tensors = self._host, self._tensors()
        try:
            return host.recorded_state(arguments) or Start(
                host.model,
                arguments,
                others={**host.surroundings(), **tensors},
                host=host.optimizers() if host.trainer is None else host.trainer,
                skip=host.is_own,
                whole=self.hints.whole,
                always_copy=[tensor for tensor in tensors.values() if with_weights and tensor.requires_grad],
            )
        except Exception as error:
            return obstacle_from(error)

    def check(self, real: RealStep, backprop: Callable[[], Backprop], terms: Terms, seed: int, peers: Peers) -> Report:
        """All ``peers`` must call this, whatever has gone wrong on them, and get the same report."""
        names, terms = list[str](), replace(terms, ways_out=WAYS_OUT) if self._host.recovers_steps else terms
        try:
            layout = self.replicas.layout(peers) if peers.size > 1 else None
            subject = backprop()
            names = list(subject.gradients)
            if layout is not None or subject.unreduced:
                subject = in_common(peers, subject, self._tensors())
            if layout is not None:
                names, terms = list(subject.gradients), replace(terms, holders=layout.holders, constant=layout.constant)
            if self._options.loss_fn is not None and names:
                report = self._check_afresh(real.arguments, names, terms, peers, seed)
            elif peers.any(bool(bad := _require_checkable(subject, real))) or not isinstance(real.start, Start):
                report, names = self._explain_nonfinite(real, bad, len(names), peers), []
            else:
                step = self._step(real.start, real.arguments, real.ordinal, peers)
                report = check(step, subject, terms, self.hints, seed)
        except (Exception, Abort) as error:
            report = inconclusive(obstacle_from(error), terms.ways_out)
        peers.leave()
        if isinstance(peers, Apart) and peers.is_needed_elsewhere:
            raise PeerLeft
        # Ranks must run the same replays, and a later loss of the step depends on the whole batch.
        if names and peers.size == 1 and real.ordinal == 0 and _lacked_memory(report):
            return self._check_part(real.arguments, names, terms, seed, peers)
        self.replicas.partners = self.hints.partners
        self.replicas.shards = self.hints.convention.shards if self.hints.convention else ()
        with suppress(PeerLeft):
            return gravest(peers.gather(report))
        return report

    def _check_afresh(
        self, arguments: tuple[Any, ...], names: list[str], terms: Terms, peers: Peers, seed: int
    ) -> Report:
        """From today's state, with a backward pass of our own."""
        start = self.save_state(arguments)
        if isinstance(start, Obstacle):
            return inconclusive(start)
        report = check(self._step(start, arguments, 0, peers, self._options.loss_fn), names, terms, self.hints, seed)
        supplied = self._options.loss_fn is not None and report.verdict != "inconclusive"
        return (
            report._with_note("The loss that was checked is loss_fn's, and not the step's own.") if supplied else report
        )

    def _check_part(
        self, arguments: tuple[Any, ...], names: list[str], terms: Terms, seed: int, peers: Peers
    ) -> Report:
        reason = (
            "the check ran out of memory. Later checks will sample fewer tensors; "
            "a smaller batch for a few steps also helps."
        )
        try:
            whole = Extent.of(arguments[0])
            parts = dict.fromkeys(whole.times(0.5**halvings) for halvings in range(MOST_HALVINGS + 1))
            for part in list(parts)[1:]:
                cut = smaller(arguments[0], whole, part), *arguments[1:]
                report = self._check_afresh(cut, names, terms, peers, seed)
                if report.verdict != "inconclusive":
                    return report._with_note(f"{ON_A_PART} {whole.describe(part)} was checked.")
                if not _lacked_memory(report):
                    reason += f" On a part of the batch: {report.reason}"
                    break
        except Exception as error:
            reason += f" The batch could not be cut down ({type(error).__name__}: {error})."
        return inconclusive(Obstacle(reason, Trouble.MEMORY))

    def influence_between_samples(self, real: RealStep) -> list[Observation]:
        """In the early checks and in some later ones, since it takes two forward passes."""
        self._influences += 1
        if self._influences > len(EARLY) and self._influences % INFLUENCE_EVERY:
            return []
        return self._observe("influence", partial(self._influence, real))

    def _influence(self, real: RealStep, peers: Peers) -> list[Observation]:
        loss_fn = self._options.loss_fn

        def run_on(batch: Any, see: See) -> Tensor:
            assert isinstance(real.start, Start)
            return self._step(real.start, (batch, *real.arguments[1:]), 0, peers, loss_fn).run(see)

        try:
            assert isinstance(real.start, Start)
            with giving_memory_back(real.start.devices):
                step = self._step(real.start, real.arguments, 0, peers)
                return [measure_influence(step, run_on, real.arguments[0], needs_graph=self.hints.needs.keeps_graph)]
        except (Exception, Abort):
            log.debug("the samples' influence on one another could not be measured", exc_info=True)
            return []

    def division_over_window(self, real: RealStep) -> list[Observation] | None:
        """None unless the step is one of several whose gradients add up, and has been told how many items they have."""
        host, start = self._host, real.start
        if not (isinstance(host, CountsItems) and isinstance(start, Start) and real.loss is not None):
            return None
        if self._options.loss_fn is not None or (window := host.window(real.arguments)) is None:
            return None
        loss = float(real.loss)

        def measure(peers: Peers) -> list[Observation]:
            return measure_division(host, window, self._step(start, real.arguments, 0, peers), real.arguments, loss)

        return self._observe("division", measure)

    def _observe(self, purpose: str, work: Callable[[Peers], list[Observation]]) -> list[Observation]:
        with suppress(PeerLeft):
            return self.with_peers(purpose, partial(_leaving, work))
        return []

    def explain_nonfinite(self, real: RealStep, names: list[str], total: int) -> Report:
        """All ranks that meet call this together."""
        with suppress(PeerLeft):
            return self.with_peers("NaN", partial(_leaving, partial(self._explain_nonfinite, real, names, total)))
        return check_nonfinite(None, names, real.scale, total)

    def _explain_nonfinite(self, real: RealStep, names: list[str], total: int, peers: Peers) -> Report:
        step = (
            self._step(real.start, real.arguments, real.ordinal, peers, self._options.loss_fn)
            if isinstance(real.start, Start)
            else None
        )
        return check_nonfinite(step, names, real.scale, total)

    def _step(self, start: Start, arguments: tuple[Any, ...], ordinal: int, peers: Peers, loss_fn: Any = None) -> Step:
        """The one place where a run's step is built."""
        host, states = self._host, start.tensors
        tensors = [(name, tensor) for name, tensor in self._tensors().items() if not is_quantised(tensor)]
        parameters = {n: t for n, t in tensors if t.requires_grad or (id(t) in states and states[id(t)].requires_grad)}
        parameters = with_those_of_others(peers, parameters)
        run = (
            partial(host.run_again, arguments, ordinal)
            if loss_fn is None
            else partial(self._supplied, loss_fn, arguments[0])
        )
        return Step(start, run, parameters, host.precision, peers)

    def _supplied(self, loss_fn: Any, batch: Any, see: See) -> Tensor:
        loss = self._host.run_quietly(lambda: loss_fn(see(self._host.model), see(batch)), see)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise Abort(
                f"loss_fn must return a tensor with one element, but returned {getattr(loss, 'shape', type(loss))}."
            )
        return loss


def gravest(ranks: Sequence[Report | None]) -> Report:
    """One rank's failure is everyone's. So is one rank's doubt."""
    rank, report = max(((i, each) for i, each in enumerate(ranks) if each is not None), key=lambda p: _precedence(p[1]))
    return report if report or report.rank is not None or len(ranks) == 1 else replace(report, rank=rank)


def _leaving(work: Callable[[Peers], T], peers: Peers) -> T:
    try:
        return work(peers)
    finally:
        peers.leave()


def _lacked_memory(report: Report) -> bool:
    return report._workings.trouble is Trouble.MEMORY


def _precedence(report: Report) -> tuple[int, bool, bool, float]:
    trouble = report._workings.trouble
    first_hand = bool(report.culprits or report._workings.crossings) if report.broken else trouble is not Trouble.PEER
    return GRAVITY[report.verdict], trouble is Trouble.THIS_BATCH, first_hand, report.distance if report else 0.0


def _require_checkable(backprop: Backprop, real: RealStep) -> list[str]:
    """Returns the gradients that are not finite, where they have been applied before the watch could see them."""
    if not isfinite(backprop.loss):  # a gradient that is not finite either is discarded, or else the watch fails it
        trouble = Trouble.THIS_BATCH if nonfinite_names(backprop.gradients) else Trouble.OTHER
        raise Abort(nonfinite_loss(backprop.loss), trouble)
    if (bad := nonfinite_names(backprop.gradients)) and not real.updated:
        raise Abort("the gradient is not finite, and a loss scaler or a hook discards it.", Trouble.THIS_BATCH)
    if not backprop.gradients:
        raise Abort("no sampled parameter takes part in the backward pass.", Trouble.THIS_BATCH)
    if isinstance(real.start, Obstacle) and not bad:
        raise Abort(real.start.reason, real.start.trouble)
    return bad
