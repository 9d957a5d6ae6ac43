"""One training step, described well enough to run it again."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from gradguard import _torch
from gradguard.step.generators import GlobalGenerators
from gradguard.step.peers import Peers
from gradguard.step.reach import Reach, Slot, global_generators, reach
from gradguard.step.snapshot import PythonState, Snapshot, TensorState, array_restorer
from gradguard.step.streams import Streams
from gradguard.tensors import storage_address


class Start:
    """The state that a step starts from. Make it just before the real step runs."""

    def __init__(
        self,
        root: nn.Module,
        inputs: Any = None,
        *,
        others: Mapping[str, Any] | None = None,
        skip: Callable[[Any], bool] = lambda value: False,
        always_copy: Iterable[Any] = (),
        streams: Iterable[Slot] = (),
    ) -> None:
        self.root, self._skip = root, skip
        self.inputs = reach([("batch", inputs)], lambda value: isinstance(value, nn.Module) or skip(value)).tensors
        self._roots = [("batch", inputs), *(others or {}).items(), ("", global_generators(map(type, root.modules())))]
        found = self._reach()
        self.devices = {tensor.device for tensor in found.tensors}
        self.snapshot = Snapshot(found, self.devices, always=[*self.inputs, *always_copy])
        self.streams = Streams([*found.streams, *streams], found.fixed_streams, self.devices)

    def _reach(self, *more: Any) -> Reach:
        modules = [(f"self.{name}".rstrip("."), module) for name, module in self.root.named_modules()]
        parameters = [("", tensor) for tensor in (*self.root.parameters(), *self.root.buffers())]
        return reach([*modules, *parameters, *self._roots, *(("", value) for value in more)], self._skip)

    @property
    def generators(self) -> GlobalGenerators:
        return self.snapshot.python.global_generators

    @contextmanager
    def rewinding(self, parameters: Iterable[Tensor]) -> Iterator["Rewinder"]:
        """Allow replays inside the block, then put back the state that the real step left."""
        tapped = self.streams.untap()
        then = self.snapshot.found
        now = self._reach()
        known = {id(container) for container in now.containers}
        now.containers += [container for container in then.containers if id(container) not in known]
        now.generators += then.generators
        now.slotted += then.slotted
        rewinder = Rewinder(self, PythonState(now, self.devices), list(parameters))
        try:
            yield rewinder
        finally:
            self.streams.reinstate()
            rewinder.return_to_present()
            if tapped:  # under manual optimization the real step is still running
                self.streams.tap()


class Rewinder:
    """Moves between the state before the real step and the state after it. It never writes a trained parameter."""

    def __init__(self, start: Start, present: PythonState, parameters: list[Tensor]) -> None:
        self._start, self._present = start, present
        states, trained = start.snapshot.tensors, {storage_address(parameter) for parameter in parameters}
        changed = [state for state in states.values() if state.changed()]
        self.earlier_values = {id(s.tensor): s.values for s in changed if s.values is not None}
        self.lost = [state.tensor for state in changed if state.values is None]
        """Tensors that the real step wrote and that were too large to copy on a guess."""
        self._then = [state for state in changed if storage_address(state.tensor) not in trained]  # nor their aliases
        self._now = [TensorState(state.tensor, copy=state.values is not None) for state in self._then]
        leaves = {id(t): t for t in [*parameters, *(s.tensor for s in states.values())] if t.is_leaf}
        self._flags = [(leaf, leaf.requires_grad, leaf.grad) for leaf in leaves.values()]
        self._flags_then = [(s.tensor, s.requires_grad) for s in states.values() if s.tensor.is_leaf]
        self._arrays_then = array_restorer(start.snapshot.arrays)
        self._arrays_now = array_restorer((array, array.copy()) for array, _ in start.snapshot.arrays)
        for leaf, _, grad in self._flags:
            if grad is not None:
                leaf.grad = None

    def required_grad(self, tensor: Tensor) -> bool:
        state = self._start.snapshot.tensors.get(id(tensor))
        return tensor.requires_grad if state is None else state.requires_grad

    def rewind(self) -> None:
        self._start.snapshot.python.restore()
        self._arrays_then()
        for state in self._then:
            state.restore()
        for tensor, requires_grad in self._flags_then:
            if tensor.requires_grad != requires_grad:
                tensor.requires_grad = requires_grad

    def return_to_present(self) -> None:
        with ExitStack() as steps:  # each runs, even if another raises
            for restore in (
                self._restore_leaves,
                *(state.restore for state in self._now),
                self._arrays_now,
                self._present.restore,
            ):
                steps.callback(restore)

    def _restore_leaves(self) -> None:
        for leaf, requires_grad, grad in self._flags:
            if leaf.requires_grad != requires_grad:
                leaf.requires_grad = requires_grad
            if leaf.grad is not grad:
                leaf.grad = grad


@dataclass(frozen=True)
class Step:
    start: Start
    run: Callable[[], Tensor]
    """Runs the user's code once more, with its logging silenced, and returns the loss."""
    parameters: Mapping[str, Tensor]
    """Every tensor that may be differentiated, sampled or not."""
    precision: Callable[[], AbstractContextManager[Any]] = nullcontext
    """The context, such as autocast, that the real step ran in."""
    peers: Peers = field(default_factory=Peers)
    may_compile: bool = False
    """True where no training graph exists that a compilation could disturb."""

    @property
    def device(self) -> torch.device:
        return next(iter(self.parameters.values())).device

    def local(self, name: str) -> Tensor:
        return _torch.local_part(self.parameters[name]).detach()
