"""Turn a loop's steps, backward passes and updates into the guard's events."""

import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from gradguard import _torch
from gradguard.guard.device import device_of_step
from gradguard.guard.outcome import Halt
from gradguard.guard.patches import LOCK, Patches
from gradguard.guard.run import Run
from gradguard.guard.selection import parameters_of
from gradguard.hosts.loop.deepspeed import once_reduced
from gradguard.hosts.loop.host import LoopHost, loss_in
from gradguard.hosts.loop.optimizers import LoopOptimizers
from gradguard.replay.context import is_checking
from gradguard.tensors import tensors_in

PATIENCE = 3
"""Steps without any backward pass before the user hears of it."""
NO_BACKWARD = (
    "the guard has seen no backward pass of a loss that its step returned, so nothing is being checked. "
    "The step must compute the loss and return it, and backward must follow outside the step."
)
MOST_UNSEEN_MOVES = 32
"""Batches in a row. Between its updates a loop may move the weights to and fro, as SAM does."""
NO_UPDATE = (
    "the weights move, and no optimizer has stepped. The guard hears only of the step of a torch.optim.Optimizer, "
    "so it cannot keep a gradient that is not finite from being applied."
)

_open: "weakref.WeakSet[LoopEvents]" = weakref.WeakSet()


def make_way(model: nn.Module) -> None:
    """Another guard begins on this model, and an earlier one may never have been closed."""
    parameters = set(map(id, model.parameters()))
    with LOCK:
        others = list(_open)
    for events in others:
        if not events.is_in_step and not parameters.isdisjoint(map(id, events.tensors())):
            events.stand_aside()


class LoopEvents:
    """PyTorch has no hook around a backward pass, so ``torch.autograd.backward`` is wrapped while a loss awaits one."""

    def __init__(self, host: LoopHost, run: Run, batches: int) -> None:
        self.host, self._run, self.batches, self._first = host, run, batches, batches
        self.should_stop = self.is_in_step = self._is_open = self._is_awaiting = self._has_seen_backward = False
        self._is_aside = self._is_declined = False
        self._owns_gradients = False
        """What lies in ``.grad`` came from a step of this guard's, so any optimizer is its business."""
        self._awaiting, self._thread = Patches(), threading.get_ident()
        self._optimizers = LoopOptimizers(host, self._before_update, self._after_update, self._may_adopt)
        self._versions: list[int] | None = None
        self._updates_at_first = self._updates_seen = host.updates
        self._followed = self._unseen_moves = 0
        self._is_between_updates = True

    def step(
        self, step: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], place: Hashable = None
    ) -> Any:
        if is_checking() or not torch.is_grad_enabled() or self._run.yields_to_capture():
            return step(*args, **kwargs)
        if self.batches == self._first:
            make_way(self.host.model)
            with LOCK:
                _open.add(self)
        self._thread, self._is_aside = threading.get_ident(), False
        self._optimizers.batch_begins()
        self._end_batch()
        self._owns_gradients = self.is_in_step = True
        try:
            return step(*args, **kwargs) if self.should_stop else self._follow(step, args, kwargs, place)
        finally:
            self.is_in_step = False

    def _follow(self, step: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], place: Hashable) -> Any:
        self._look_for_misuse()
        self.batches, self._is_open = self.batches + 1, True
        self.host.device = device_of_step(self.host.model, (args, kwargs))
        if not self._run.batch_begins(self.batches - 1, place):
            return step(*args, **kwargs)
        self._followed += 1
        self._run.step_begins(self.host.arguments_of(step, args, kwargs))
        try:
            loss = loss_in(result := step(*args, **kwargs))
        except BaseException:
            self._run.step_ends(None)
            raise
        self._run.step_ends(loss)
        if isinstance(loss, Tensor) and loss.requires_grad:  # a leaf's hook may run the real backward pass
            self._await_backward(loss)
        return result

    def tensors(self) -> list[Tensor]:
        return [*self.host.model.parameters(), *parameters_of(self.host.optimizers())]

    def stand_aside(self) -> None:
        """Until its next step, it neither watches an update nor holds one back."""
        self._awaiting.remove()
        self._is_aside, self._is_open, self._owns_gradients = True, False, False
        self._run.drop_batch()

    def close(self, *, finished: bool) -> None:
        self._optimizers.close()
        with LOCK:
            _open.discard(self)
        with ExitStack() as steps:  # each runs, even if a problem raises
            steps.callback(self.host.close)
            steps.push(lambda error, *_: self._run.run_ends(finished=finished and error is None))
            self._awaiting.remove()
            if finished:
                self._end_batch()
                if self._unseen_moves and self.host.updates == self._updates_at_first:
                    self._run.warn_once(NO_UPDATE)

    def _await_backward(self, loss: Tensor) -> None:
        edge, value = _edge_of(loss), loss.detach()
        scales, self._is_awaiting = list[Tensor](), True
        after_reduction = once_reduced(self._awaiting, self.host.model)

        def backward(original: Callable[..., None], tensors: Any, *args: Any, **kwargs: Any) -> None:
            if _torch.running_node() is not None or is_checking():
                return original(tensors, *args, **kwargs)
            if self.should_stop:
                self._owns_gradients = False
                return original(tensors, *args, **kwargs)
            scales.clear()  # autograd.grad may have come this way
            if self._is_awaiting:
                self._run.backward_begins(None, value, edge[0])
            original(tensors, *args, **kwargs)
            if not (self._is_awaiting and scales):
                return self._run.another_backward_ends()
            self._is_awaiting, self._has_seen_backward = False, True
            self.host.scale = scales[0] if _leads_only_to(edge, tensors_in(tensors)) else None
            self.host.asked_for = None if kwargs.get("inputs") is None else set(map(id, tensors_in(kwargs["inputs"])))
            return after_reduction(self._end_backward)

        self._awaiting.keep(loss.register_hook(lambda gradient: scales.append(gradient.detach().clone())))
        self._awaiting.wrap_in_this_thread(torch.autograd, "backward", backward)

    def _end_backward(self) -> None:
        with self._halting():
            self._run.backward_ends()
        self._versions = self._weight_versions() if self._is_between_updates else None

    def _may_adopt(self) -> bool:
        """An optimizer that steps inside the step, or inside backward, is a part of that."""
        is_here = threading.get_ident() == self._thread and _torch.running_node() is None and not is_checking()
        return is_here and self._owns_gradients and not self.is_in_step

    def _before_update(self, optimizer: Any) -> None:
        if self._is_aside:
            return
        if not self._is_awaiting:
            self._awaiting.remove()
        if self._followed or self.batches == self._first:
            self._warn_if_blind()
        if self._is_open and not self.should_stop:
            with self._halting():
                self._run.update_begins(optimizer)
        elif self.batches == self._first and not self.should_stop:
            with self._halting():
                self._run.update_without_step(optimizer)
        if self.should_stop:
            _clear_gradients([optimizer])
            self._owns_gradients = False

    def _after_update(self, optimizer: Any) -> None:
        if self._is_open and not self.should_stop:
            self._run.update_ends(optimizer)

    def _warn_if_blind(self) -> None:
        if self._has_seen_backward or self.host.unsupported or self._is_declined:
            return
        self._is_declined = self.host.world_size > 1 and any(tensor.grad is not None for tensor in self.tensors())
        if self._is_declined:
            self._run.decline(f"{NO_BACKWARD} A pipeline's schedule cannot be checked: run the whole model for that.")
        else:
            self._run.warn_once(NO_BACKWARD)

    def _end_batch(self) -> None:
        self._awaiting.remove()
        if self._is_open:
            self._is_open = False
            with self._halting():
                self._run.batch_ends()

    def _look_for_misuse(self) -> None:
        if self._followed >= PATIENCE:
            self._warn_if_blind()
        versions, self._versions = self._versions, None
        self._is_between_updates = self.host.updates == self._updates_seen and not self._optimizers.steps.is_stepping
        self._updates_seen = self.host.updates
        if not self._is_between_updates:
            self._unseen_moves = 0
        elif versions is not None and versions != self._weight_versions():
            self._unseen_moves += 1
            if self._unseen_moves == MOST_UNSEEN_MOVES:
                self._run.warn_once(NO_UPDATE)

    def _weight_versions(self) -> list[int]:
        return [_torch.version(tensor) for tensor in self._run.tensors.values() if tensor.requires_grad]

    @contextmanager
    def _halting(self) -> Iterator[None]:
        try:
            yield
        except Halt:
            self.should_stop = True
            _clear_gradients(self._optimizers.without_hooks)


def _clear_gradients(optimizers: list[Any]) -> None:
    """An optimizer passes over a parameter that has none."""
    for parameter in parameters_of(optimizers):
        parameter.grad = None


def _edge_of(tensor: Tensor) -> tuple[Any, int]:
    return tensor.grad_fn or get_gradient_edge(tensor).node, tensor.output_nr


def _leads_only_to(edge: tuple[Any, int], roots: list[Tensor]) -> bool:
    """Whether what went into backward is a function of that loss alone, such as a multiple of it."""
    pending: list[tuple[Any, int]] = [_edge_of(root) for root in roots]
    while pending:
        if (current := pending.pop()) != edge:
            if current[0] is None or not current[0].next_functions:
                return False
            pending += [earlier for earlier in current[0].next_functions if earlier[0] is not None]
    return True
