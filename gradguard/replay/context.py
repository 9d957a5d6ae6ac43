"""The state that the parts of one replay share."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import InitVar, dataclass, field, replace
from weakref import WeakSet

import torch
from torch import Tensor

from gradguard import _torch
from gradguard.replay.addresses import Addresses
from gradguard.replay.attention.launch import Launch
from gradguard.replay.blocks import Blocks, Moment
from gradguard.replay.domains import Objections
from gradguard.replay.extensions import Binding
from gradguard.replay.formats import Imitation
from gradguard.replay.habits import Habits, Prelude
from gradguard.replay.headroom import Headroom
from gradguard.replay.journal import Journal
from gradguard.replay.numbers import Numbers
from gradguard.replay.plan import Plan
from gradguard.replay.propagation.propagator import Propagator
from gradguard.replay.recording import KernelCall, Recording
from gradguard.replay.sites import Locator
from gradguard.replay.sources import Source
from gradguard.replay.standins import StandIns
from gradguard.replay.tape import Cursor
from gradguard.step.generators import GlobalGenerators
from gradguard.step.peers import Peers
from gradguard.step.step import See, Step


@dataclass
class Context:
    plan: Plan
    recording: Recording
    native: Cursor
    """On the tape of the replay in the real dtypes."""
    base: Cursor
    """On the tape of the unshifted replay in the reference dtype."""
    step: Step
    see: See
    sources: InitVar[Iterable[Source]]
    locator: Locator
    peers: Peers
    scale: float
    """The cotangent of the real backward pass."""
    aliases: Sequence[Binding]
    """Where ``Function.apply`` or an extension's function has been bound to a name."""
    kernels: list[KernelCall] = field(default_factory=list)
    """The custom ``Function`` calls that are running, outermost first."""
    running_hooks: list[Habits] = field(default_factory=list)
    prelude: Prelude = field(default_factory=Prelude)
    numbers: Numbers = field(default_factory=Numbers)
    noise: WeakSet[torch.UntypedStorage] = field(default_factory=WeakSet)
    """In a recording, the memory of random draws and of what is made from them alone."""
    last_kernel: KernelCall | None = None
    kernel_of_node: dict[int, KernelCall] = field(default_factory=dict)
    addresses: Addresses = field(default_factory=Addresses)
    hooks: ExitStack = field(default_factory=ExitStack)
    """Removes ours when the replay ends. They tie nodes into cycles that the collector cannot see."""
    launch: Launch | None = None
    """The latest of a fused attention kernel, in a recording."""
    in_native_kernel: bool = False
    in_backward: bool = False
    call_has_grad: bool = False
    """Whether autograd was on when the running PyTorch function was called."""
    reentered: bool = False
    """A reentrant checkpoint is in the graph."""
    rounded_away: set[int] = field(default_factory=set)
    """Numbers of the nodes that round a change away and pass its gradient on: huge masks, and casts to 8 bits."""
    escaped: bool = False
    """A real parameter reached an operator: some code is invisible to function modes."""
    kernel_epsilons: list[float] = field(default_factory=list)
    """The rounding of each kernel that ran in its own dtype."""
    ambiguities: list[Tensor] = field(default_factory=list)
    """For each output of those, the share of its slope that is left open by inputs right on a kink."""

    def __post_init__(self, sources: Iterable[Source]) -> None:
        plan, self.journal, self.headroom = self.plan, Journal(), Headroom()
        self.propagator = Propagator(plan.shift, self.journal) if plan.propagated and plan.shift else None
        self.standins = StandIns(sources, replace(plan, shift=self.propagator or plan.shift), self.headroom, self.hooks)
        self.blocks = Blocks(self._now, self._is_in_forward, parks=plan.dtype is not None) if plan.lean else None
        self.devices, self.objections = self.step.start.devices, Objections()
        seed = plan.rounding_seed
        self.imitation = None if seed is None else Imitation(self.recording.formats, seed, finely=plan.round_finely)

    @contextmanager
    def native_kernel(self) -> Iterator[None]:
        """Inside, nothing is promoted, held or rounded."""
        outer, self.in_native_kernel = self.in_native_kernel, True
        try:
            yield
        finally:
            self.in_native_kernel = outer

    def _is_in_forward(self) -> bool:
        return torch.is_grad_enabled() and not (self.kernels or self.in_backward)

    def _now(self) -> Moment:
        position, generators, device = self.native.position(), GlobalGenerators(self.devices), self.step.device.type
        autocast = torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)

        @contextmanager
        def again() -> Iterator[None]:
            present = self.kernels, self.in_native_kernel, self.in_backward
            self.kernels, self.in_native_kernel, self.in_backward = [], False, False
            with _torch.unobserved():
                generators.restore()
            try:
                with self.native.back_at(position), torch.autocast(device, *autocast, cache_enabled=False):
                    yield
            finally:
                self.kernels, self.in_native_kernel, self.in_backward = present

        return again

    def expose(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        """These may be written through their addresses. Returns those that are older than the replay."""
        if not (old := [tensor for tensor in tensors if self.journal.is_old(tensor)]):
            return []
        node = _torch.running_node()
        outside = _torch.node_number(node) if node else self.locator.here("").module
        self.journal.expose(old, self.kernels[0] if self.kernels else outside)
        return old

    @property
    def scope(self) -> Hashable:
        """Keeps the tape aligned when a kernel or a backward node runs in one replay and not in another."""
        if self.kernels:
            return self.kernels[0].name
        node = _torch.running_node() if self.in_backward else None
        return None if node is None else node.name()

    def running_kernels(self) -> list[KernelCall]:
        """In a recording, those whose forward or backward is running."""
        node = _torch.running_node() if self.in_backward else None
        behind = self.kernel_of_node.get(_torch.node_number(node)) if node else None
        return self.kernels if behind is None else [behind, *self.kernels]

    def note(self, *, opaque: bool = False, branches: bool = False, communicates: bool = False) -> None:
        if self.native.recording:
            self.recording.communicates |= communicates
            for kernel in self.kernels:
                kernel.opaque |= opaque
                kernel.branches += branches
                self.recording.kernel_branches = max(self.recording.kernel_branches, kernel.branches)
                kernel.communicates |= communicates

    def habits(self) -> list[Habits]:
        """In a recording, those of the kernel or hook that is running."""
        running = [kernel.habits for kernel in self.running_kernels()] + self.running_hooks
        return running or [self.prelude.habits] * (self.plan.backward and not self.in_backward)

    def note_draw(self, *, is_global: bool) -> None:
        """Only the global generators can be made to draw afresh, which is how an estimator shows."""
        for habits in self.habits() if is_global else ():
            habits.draws_forward |= not self.in_backward
            habits.draws_backward |= self.in_backward
        if not self.recording.draws_when_compiled and self.locator.compiled_region():
            self.recording.draws_when_compiled = True


running: list[Context] = []
"""The replay that is under way, if any. It is not per thread, because a GPU's backward pass runs in another one."""


def current() -> Context:
    return running[-1]


def is_checking() -> bool:
    """Whether gradguard is running your code again. Use it to skip side effects that cannot be undone."""
    return bool(running)
