"""Run a step again from the state that the real one started in, and keep all other work of a check in bounds."""

import random
import threading
import time
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from math import inf
from typing import TypeVar

import torch
from torch import Tensor

from gradguard import _torch
from gradguard.errors import Abort, Trouble, is_out_of_memory
from gradguard.parallel.group import PeerLeft
from gradguard.progress import Progress
from gradguard.replay.context import Context, Facts, running
from gradguard.replay.device_memory import free_the_last_replay, refusing_cuda_graphs, sparing
from gradguard.replay.execution import execute_compiled, execute_watched, intercepting, prepare
from gradguard.replay.extensions import Binding, bindings_in
from gradguard.replay.plan import Observer, Plan
from gradguard.replay.shards import Gatherer
from gradguard.replay.shelter import Shelter
from gradguard.replay.signals import Interrupted, deferring_signals
from gradguard.replay.sites import Locator
from gradguard.replay.sources import sources_of
from gradguard.replay.standins import StandIns
from gradguard.step.capture import Gradients
from gradguard.step.peers import PeerReplayFailed, Peers, Signal
from gradguard.step.sizes import WeightSizes
from gradguard.step.step import Rewinder, Step
from gradguard.tensors import map_tensors, storage_address

T = TypeVar("T")
Watcher = TypeVar("Watcher", bound=Observer)
_ONE_AT_A_TIME = threading.Lock()
"""A replay patches PyTorch for the whole process."""


class ReplayError(Exception):
    """A replay or a pass over its tape raised, on this rank or another. Everything has been put back."""

    def __init__(self, cause: BaseException) -> None:
        super().__init__(str(cause) if isinstance(cause, Abort) else f"{type(cause).__name__}: {cause}")
        self.cause = cause


@dataclass(frozen=True)
class Outcome:
    loss: float
    gradients: Gradients
    facts: Facts


@dataclass
class Needs:
    """What a step needs in order to run again at all. A failed replay finds each out, and later checks start there."""

    keeps_graph: bool = False
    installs: bool = False
    aliases: list[Binding] | None = field(default=None, repr=False)
    unbound: frozenset[str] = frozenset()
    """Names under which a search of all modules has found no extension."""

    def with_those_of(self, earlier: "Needs", peers: Peers) -> "Needs":
        flags = peers.sum([earlier.keeps_graph, earlier.installs or self.installs])
        return Needs(bool(flags[0]), bool(flags[1]), unbound=earlier.unbound)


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
        self.step, self.rewinder, self.names, self.scale = step, rewinder, list(names), scale
        self._must_stop, self.progress = must_stop, Progress("a check", unit="passes")
        self.peers: Peers = step.peers
        self.locator = Locator({name: rewinder.view.see(module) for name, module in step.start.root.named_modules()})
        self.sources = sources_of(step, rewinder)
        self.needs = Needs(installs=any(isinstance(m, torch.jit.ScriptModule) for m in self.locator.modules.values()))
        self.facts = Facts()
        """Of the latest watched replay."""
        self.runs, self._held = 0, dict[str, object]()
        self.seeds = random.Random(seed * 4096 + self.peers.rank)
        self.weight_sizes = WeightSizes(step)

    def next_seed(self) -> int:
        return self.seeds.getrandbits(48)

    def watch(self, plan: Plan, observer: Callable[[], Watcher]) -> tuple[Outcome, Watcher]:
        """Run the step under a new ``observer()``. It runs again if the step turns out to need something more."""
        needs, watcher = self.needs, observer()
        asked = replace(plan, keep_graph=plan.keep_graph or needs.keeps_graph, installs=needs.installs)
        try:
            outcome = self._run(replace(asked, observer=watcher), execute_watched)
        except ReplayError as error:
            if plan.shift is not None:  # the step has already run, and need not take other weights
                raise
            if self.peers.any(self.facts.escaped):
                needs.installs = True
            elif not self.peers.any(self.rewinder.learn_from(error.cause)):
                if asked.keep_graph or asked.backward:
                    raise
                needs.keeps_graph = True  # perhaps the step calls autograd itself
            return self.watch(plan, observer)
        facts, names = outcome.facts, frozenset(outcome.facts.names_near_extensions)
        if needs.aliases is None and self.peers.any(facts.missed_kernel or not names <= needs.unbound):
            needs.aliases = bindings_in(self.step.start.reach.objects.values(), names)
            needs.unbound = frozenset() if needs.aliases else names
            if self.peers.any(facts.missed_kernel or bool(needs.aliases)):
                return self.watch(plan, observer)
        return outcome, watcher

    def run_compiled(self, plan: Plan) -> Outcome:
        """Run as the real step did, through its compiled code."""
        with sparing(self.rewinder.gradients):
            outcome = self._run(replace(plan, installs=True), execute_compiled)
            return replace(outcome, gradients=map_tensors(Tensor.clone, dict(outcome.gradients)))

    def written_by_step(self) -> list[Tensor]:
        addresses = {storage_address(tensor) for tensor in self.facts.written}
        states = self.step.start.tensors.values() if addresses else ()
        return [state.tensor for state in states if storage_address(state.data) in addresses and not state.moved()]

    def together(self, work: Callable[[], T]) -> T:
        """One piece of work that every rank does, after a look at the clock. If it raises on one, it does on all."""
        if self.peers.any((stop := self._must_stop()) is not None):
            raise stop or Abort("another rank ran out of time, or was interrupted.", Trouble.TIME)
        self.progress()
        free_the_last_replay()
        try:
            result = work()
            self.peers.meet(Signal.REPLAY_DONE)
        except (PeerLeft, Interrupted):
            raise
        except (Exception, Abort) as error:
            if not isinstance(error, PeerReplayFailed):
                self.peers.meet(Signal.REPLAY_FAILED)
            if self.peers.any(is_out_of_memory(error)):  # no other way of running it would fit either
                raise error if is_out_of_memory(error) else PeerLeft("another rank ran out of memory.") from None
            raise ReplayError(error) from None
        return result

    @contextmanager
    def shelter(self) -> Iterator[Shelter]:
        """For kernels of the user's that are launched on their own. It costs nothing until one is."""
        with ExitStack() as stack:

            def open_up() -> tuple[Context, tuple[torch.overrides.TorchFunctionMode, _torch.DispatchMode]]:
                context = stack.enter_context(self._context(Plan(installs=True)))
                return context, stack.enter_context(intercepting(context))

            yield Shelter(open_up)

    def _run(self, plan: Plan, execute: Callable[[Context, Collection[str], float], Tensor]) -> Outcome:
        def work() -> Outcome:
            self.runs += 1
            self.rewinder.rewind()
            with self._context(plan) as context:
                if execute is execute_watched:
                    context.facts.written, self.facts = context.journal.written, context.facts
                for tensor in self.facts.written if execute is execute_compiled else ():
                    context.journal.before_write(tensor)
                prepare(context)
                plan.observer.run_begins()
                loss = execute(context, self.names, self.scale)
                context.objections.raise_any()
                plan.observer.run_ends(loss)
                leaves = context.standins.leaves(self.names)
                gradients = {name: leaves[name].grad if name in leaves else None for name in self.names}
                return Outcome(loss.item(), gradients if plan.backward else {}, context.facts)

        return self.together(work)

    @contextmanager
    def _context(self, plan: Plan) -> Iterator[Context]:
        standins = StandIns(self.sources, plan.shift, keeps_shifted=plan.installs or plan.keep_graph)
        see, aliases = self.rewinder.view.see, self.needs.aliases or ()
        context = Context(
            plan, self.step, see, standins, self.locator, self.peers, aliases, self._held, Gatherer(standins)
        )
        running.append(context)
        try:
            yield context
        finally:
            running.pop()
            context.hooks.close()
            standins.uninstall()
            self.locator.floor = None
            context.journal.undo()
            vars(context).clear()  # autograd's nodes refer to it, in cycles that the collector cannot see


@contextmanager
def replaying(step: Step, names: Collection[str], scale: float, seed: int, deadline: float = inf) -> Iterator[Replay]:
    """However the block ends, the state that the real step left is back before any signal handler runs."""

    def must_stop() -> Abort | None:
        if is_interrupted():
            return Interrupted()
        late = time.monotonic() > deadline
        return Abort("the check ran out of time. max_seconds sets its limit.", Trouble.TIME) if late else None

    if not _ONE_AT_A_TIME.acquire(blocking=False):
        raise Abort("one check cannot run inside or beside another. Skip it while gradguard.is_checking() is true.")
    try:
        with deferring_signals() as is_interrupted, warnings.catch_warnings(), _autocast_off(step.start.devices):
            warnings.simplefilter("ignore")  # the real step has given its warnings
            with refusing_cuda_graphs(), step.start.rewinding(step.parameters.values()) as rewinder:
                yield Replay(step, rewinder, names, scale, seed, must_stop)
    finally:
        _ONE_AT_A_TIME.release()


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
