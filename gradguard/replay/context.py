"""The state that the parts of one replay share."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from gradguard import _torch
from gradguard.replay.domains import Objections
from gradguard.replay.extensions import Binding
from gradguard.replay.headroom import Headroom
from gradguard.replay.journal import Journal
from gradguard.replay.plan import Plan
from gradguard.replay.shards import Gatherer
from gradguard.replay.sites import Locator
from gradguard.replay.standins import StandIns
from gradguard.report import Site
from gradguard.step.peers import Peers
from gradguard.step.step import See, Step


@dataclass
class Facts:
    """What a replay has shown of the step, whoever watched it."""

    compiled: bool = False
    draws_when_compiled: bool = False
    is_spelt_out: bool = False
    """A higher-order operator ran as ordinary ones."""
    reentrant: dict[Site, bool] = field(default_factory=dict)
    """Reentrant checkpoints, and whether any of their inputs requires a gradient."""
    escaped: bool = False
    """A real parameter reached an operator: some code is invisible to function modes."""
    missed_kernel: bool = False
    """A custom ``Function`` or an extension ran without being intercepted."""
    names_near_extensions: set[str] = field(default_factory=set)
    """The names in the code that called an extension."""
    written: list[Tensor] = field(default_factory=list)
    """Tensors from before the step that it writes to."""


@dataclass
class Context:
    plan: Plan
    step: Step
    see: See
    standins: StandIns
    locator: Locator
    peers: Peers
    aliases: Sequence[Binding]
    """Where ``Function.apply`` or an extension's function has been bound to a name."""
    held: dict[str, Any]
    """What the first replay of a check has made, and the others take for a constant."""
    gatherer: Gatherer
    facts: Facts = field(default_factory=Facts)
    journal: Journal = field(default_factory=Journal)
    headroom: Headroom = field(default_factory=Headroom)
    objections: Objections = field(default_factory=Objections)
    hooks: ExitStack = field(default_factory=ExitStack)
    """Removes ours when the replay ends. They tie nodes into cycles that the collector cannot see."""
    kernel: object = None
    """Stands for the outermost kernel whose forward is running, if one is."""
    recomputing: Site | None = None
    """The checkpoint that is running its block again."""
    in_backward: bool = False

    def expose(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        """These may be written through their addresses. Returns those that are older than the replay."""
        if not (old := [tensor for tensor in tensors if self.journal.is_old(tensor)]):
            return []
        node = _torch.running_node()
        self.journal.expose(old, self.kernel or (_torch.node_number(node) if node else self.locator.here("").module))
        return old


running: list[Context] = []
"""The replay that is under way, if any. It is not per thread, because a step may hand work to other threads."""


def current() -> Context:
    return running[-1]


def is_checking() -> bool:
    """Whether gradguard is running your code again. Use it to skip side effects that cannot be undone."""
    return bool(running)
