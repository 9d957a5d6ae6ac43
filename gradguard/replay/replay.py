"""Run a step again, as often as needed, from the state that the real one started in."""

import random
import time
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from math import inf, nan

import torch
from torch import Tensor

from gradguard import _torch
from gradguard.errors import Abort, Trouble, is_out_of_memory
from gradguard.progress import Progress
from gradguard.replay.context import Context, running
from gradguard.replay.cuts import drop_written_aliases
from gradguard.replay.device_memory import free_the_last_replay, refusing_cuda_graphs, sparing
from gradguard.replay.execution import execute_compiled, execute_watched, prepare
from gradguard.replay.extensions import Binding, bindings_in
from gradguard.replay.plan import Plan, discard
from gradguard.replay.recording import Recording, leaves_behind
from gradguard.replay.signals import Interrupted, deferring_signals
from gradguard.replay.sites import Locator
from gradguard.replay.sources import sources_of, written_buffers
from gradguard.replay.tape import Cursor, Tape
from gradguard.step.capture import Gradients
from gradguard.step.generators import GlobalGenerators
from gradguard.step.peers import PeerLeft, PeerReplayFailed, Peers, Signal
from gradguard.step.sizes import WeightSizes
from gradguard.step.step import Rewinder, Step
from gradguard.tensors import EPSILON, map_tensors, storage_address, to_floats


class ReplayError(Exception):
    """A replay raised, on this rank or another. Everything has been put back."""

    def __init__(self, cause: BaseException) -> None:
        super().__init__(str(cause) if isinstance(cause, Abort) else f"{type(cause).__name__}: {cause}")
        self.cause = cause


@dataclass(frozen=True)
class Outcome:
    loss: float
    gradients: Gradients
    kernel_epsilon: float
    escaped: bool
    difference: float
    """What a propagated shift does to the loss. NaN if it did not get that far."""


class Replay:
    def __init__(
        self,
        step: Step,
        rewinder: Rewinder,
        names: Collection[str],
        scale: float,
        seed: int,
        must_stop: Callable[[], Abort | None],
    ) -> None:
        self._wanted = dict.fromkeys(names)
        self.step, self.rewinder, self.scale, self._must_stop = step, rewinder, scale, must_stop
        self.progress = Progress("a check")
        self.peers: Peers = step.peers
        self.locator = Locator({name: rewinder.view.see(module) for name, module in step.start.root.named_modules()})
        self.sources = sources_of(step, rewinder, self._wanted)
        self.is_sharded = any(_torch.is_sharded(source.tensor) for source in self.sources)
        self.recording = Recording()
        self.keep_graph = False
        self.ambiguity = 0.0
        """The largest share of a native kernel's slope that kinks have left open in any replay."""
        self._aliases: list[Binding] | None = None
        self._with_backward: Outcome | None = None
        self.loss_noise: dict[torch.dtype | None, float] = {}
        """The rounding of the loss in each reference dtype, where it has been measured."""
        self.seeds = random.Random(seed * 4096 + self.peers.rank)
        self.weight_sizes = WeightSizes(step)

    def next_seed(self) -> int:
        return self.seeds.getrandbits(48)

    def total_loss(self, loss: float) -> float:
        """The sum over ranks, in the scale of the gradient under test."""
        return self.peers.total(loss * self.scale)

    def record(self, plan: Plan | None = None) -> Outcome:
        """Run in the real step's dtypes, and make that the recording that later replays follow."""
        plan = plan or Plan()
        try:
            return self._record(plan)
        except ReplayError as error:
            if self.peers.any(self.rewinder.learn_from(error.cause)):
                return self.record(plan)
            if self.keep_graph or plan.backward:
                raise
        self.keep_graph = True  # perhaps the step calls autograd itself
        return self._record(plan)

    def record_backward(self) -> Outcome:
        """A recording that includes the backward pass. One is enough."""
        self._with_backward = self._with_backward or self.record(Plan(backward=True))
        return self._with_backward

    def record_leanly(self) -> None:
        """The same in the real step's memory, and without its gradients. Only lean replays can rely on it."""
        if not self.recording.has_backward:
            self.record(Plan(backward=True, fold=discard, modules_are_blocks=self.is_sharded))

    def _record(self, plan: Plan) -> Outcome:
        recording = Recording(has_backward=plan.backward, lean=plan.lean, kernel_facts=self.recording.kernel_facts)
        outcome = self._attempt(plan, recording, Cursor(Tape(), recording=True), execute_watched)
        if self._aliases is None and self.peers.any(recording.missed_function or bool(recording.names_near_extensions)):
            self._aliases = bindings_in(self.step.start.reach.objects.values(), recording.names_near_extensions)
            if self.peers.any(recording.missed_function or bool(self._aliases)):
                return self._record(plan)
        recording.tape.settle()
        recording.loss, self.recording = outcome.loss, recording
        self.sources += written_buffers(self.written_by_step(), self.sources)
        return outcome

    def written_by_step(self) -> list[Tensor]:
        addresses = {storage_address(tensor) for tensor in self.recording.written}
        states = self.step.start.tensors.values() if addresses else ()
        return [state.tensor for state in states if storage_address(state.data) in addresses and not state.moved()]

    @contextmanager
    def nudged(self, share: float) -> Iterator[None]:
        """Replay at weights that differ from the real ones by about this share."""
        sources, recording = self.sources, self.recording
        generator = torch.Generator().manual_seed(self.next_seed())

        def nudge(values: Tensor) -> Tensor:
            return values * (1 + share * torch.randn(values.shape[-1:], generator=generator, device="cpu")).to(values)

        self.sources = [replace(source, values=nudge(source.values)) if source.name else source for source in sources]
        try:
            yield
        finally:
            self.sources, self.recording = sources, recording

    @contextmanager
    def redrawn(self) -> Iterator[None]:
        """Replay, from a recording of its own, with other random numbers than the real step's."""
        start, recording = self.step.start, self.recording
        generators, start.generators = start.generators, GlobalGenerators.seeded(start.devices, self.next_seed())
        try:
            self.record(Plan(backward=True))
            yield
        finally:
            start.generators, self.recording = generators, recording

    def run(self, plan: Plan, base: Cursor | None = None) -> Outcome:
        return self._attempt(plan, self.recording, base or Cursor(Tape(), recording=True), execute_watched)

    def run_unrecorded(self, plan: Plan) -> Outcome:
        """Run in the real step's dtypes, with branches and draws of its own."""
        return self._attempt(plan, Recording(), Cursor(Tape(), recording=True), execute_watched)

    def run_compiled(self, plan: Plan) -> Outcome:
        """Run as the real step did, through its compiled code."""
        if plan.shift is not None and self.peers.any(self.recording.may_assert):
            self.run_unrecorded(plan)  # compiled code cannot be kept in range, so this raises if the shift leaves it
        with sparing(self.rewinder.gradients):
            outcome = self._attempt(plan, self.recording, Cursor(Tape(), recording=True), execute_compiled)
            return replace(outcome, gradients=map_tensors(Tensor.clone, dict(outcome.gradients)))

    def _attempt(self, plan: Plan, recording: Recording, base: Cursor, execute: Callable[[Context], Tensor]) -> Outcome:
        if self.peers.any((stop := self._must_stop()) is not None):
            raise stop or Abort("another rank ran out of time, or was interrupted.", Trouble.TIME)
        self.progress()
        free_the_last_replay()
        plan = replace(plan, keep_graph=plan.keep_graph or self.keep_graph, wanted=plan.wanted or self._wanted)
        native = Cursor(recording.tape, recording=recording is not self.recording)
        context = Context(
            plan,
            recording,
            native,
            base,
            self.step,
            self.rewinder.view.see,
            self.sources,
            self.locator,
            self.peers,
            self.scale,
            self._aliases or (),
        )
        try:
            return self._execute(context, execute)
        finally:
            vars(context).clear()  # autograd's nodes refer to it, in cycles that the collector cannot see

    def _execute(self, context: Context, execute: Callable[[Context], Tensor]) -> Outcome:
        plan, recording, native = context.plan, context.recording, context.native
        standins, propagator = context.standins, context.propagator
        running.append(context)
        try:
            self.rewinder.rewind()
            prepare(context)
            result = execute(context).detach()
            context.objections.raise_any()
            loss, self.ambiguity = result.item(), max([self.ambiguity, *to_floats(context.ambiguities)])
            difference = propagator.difference_in(result) if propagator else nan
            if native.recording:
                context.addresses.adopt_rewritten_weights()
                recording.loss_epsilon = EPSILON.get(result.dtype, 1.0)
            self.peers.meet(Signal.REPLAY_DONE)
        except (PeerLeft, Interrupted):
            raise
        except (Exception, Abort) as error:
            if not isinstance(error, PeerReplayFailed):
                self.peers.meet(Signal.REPLAY_FAILED)
            if self.peers.any(is_out_of_memory(error)):  # no other way of running it would fit either
                raise error if is_out_of_memory(error) else PeerLeft("another rank ran out of memory.") from None
            raise ReplayError(error) from None
        finally:
            running.pop()
            context.hooks.close()
            standins.uninstall()
            self.locator.floor = None
            if native.recording:
                drop_written_aliases(recording.cuts)  # by their versions, which undoing resets
                recording.cut_off = list(leaves_behind(o for cut in recording.cuts.values() for o in cut.origins))
                recording.written = [*self.recording.written, *context.journal.written]
            context.journal.undo()
        gradients = standins.gradients(plan.wanted or ()) if plan.backward else {}
        return Outcome(loss, gradients, max(context.kernel_epsilons, default=0.0), context.escaped, difference)


@contextmanager
def replaying(step: Step, names: Collection[str], scale: float, seed: int, deadline: float = inf) -> Iterator[Replay]:
    """However the block ends, the state that the real step left is back before any signal handler runs."""
    if running:
        raise Abort("one check cannot run inside or beside another. Skip it while gradguard.is_checking() is true.")

    def must_stop() -> Abort | None:
        if is_interrupted():
            return Interrupted()
        late = time.monotonic() > deadline
        return Abort("the check ran out of time. max_seconds sets its limit.", Trouble.TIME) if late else None

    with deferring_signals() as is_interrupted, warnings.catch_warnings(), _autocast_off(step.start.devices):
        warnings.simplefilter("ignore")  # the real step has given its warnings
        with refusing_cuda_graphs(), step.start.rewinding(step.parameters.values()) as rewinder:
            yield Replay(step, rewinder, names, scale, seed, must_stop)


@contextmanager
def _autocast_off(devices: Iterable[torch.device]) -> Iterator[None]:
    """Under manual optimization a check runs inside the real step's autocast region."""
    enabled = [kind for kind in {device.type for device in devices} - {"meta"} if torch.is_autocast_enabled(kind)]
    try:
        for kind in enabled:
            torch.set_autocast_enabled(kind, False)
        yield
    finally:
        for kind in enabled:
            torch.set_autocast_enabled(kind, True)
