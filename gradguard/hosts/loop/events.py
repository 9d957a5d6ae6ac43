"""Turn a loop's steps, backward passes and updates into the guard's events."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from gradguard import _torch
from gradguard.guard.outcome import Halt
from gradguard.guard.patches import Patches
from gradguard.guard.run import Run
from gradguard.guard.selection import parameters_of
from gradguard.hosts.loop.host import LoopHost, loss_in
from gradguard.replay.context import is_checking
from gradguard.tensors import tensors_in

PATIENCE = 3
"""Steps without any backward pass before the user hears of it."""
NO_BACKWARD = (
    "the guard has seen no backward pass of a loss that its step returned, so nothing is being checked. "
    "The step must compute the loss and return it, and backward must follow outside the step."
)
NO_UPDATE = (
    "the weights move, and none of the guard's optimizers has stepped. Give it every optimizer that trains the model, "
    "or it cannot keep a gradient that is not finite from being applied."
)


class LoopEvents:
    """PyTorch has no hook around a backward pass, so ``torch.autograd.backward`` is wrapped while a loss awaits one."""

    def __init__(self, host: LoopHost, run: Run, batches: int) -> None:
        self.host, self._run, self.batches, self._first = host, run, batches, batches
        self.should_stop = self._is_open = self._is_awaiting = self._has_seen_backward = False
        self._lasting, self._awaiting = Patches(), Patches()
        self._updates, self._updates_before = Counter[int](), host.updates
        self._versions: list[int] | None = None
        self._followed, self._without_hooks = 0, list[Any]()
        for optimizer in host.optimizers():
            try:
                self._lasting.keep(optimizer.register_step_pre_hook(self._before_step))
                self._lasting.keep(optimizer.register_step_post_hook(self._after_update))
            except AttributeError:  # wrappers often skip Optimizer.__init__
                self._without_hooks.append(optimizer)

    def step(self, step: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_checking() or self.should_stop or not torch.is_grad_enabled():
            return step(*args, **kwargs)
        self._end_batch()
        if self.should_stop:
            return step(*args, **kwargs)
        self._look_for_misuse()
        self.batches, self._is_open = self.batches + 1, True
        if not self._run.batch_begins(self.batches - 1):
            return step(*args, **kwargs)
        self._followed += 1
        self._run.step_begins(self.host.arguments_of(step, args, kwargs))
        try:
            loss = loss_in(result := step(*args, **kwargs))
        except BaseException:
            self._run.step_ends(None)
            raise
        self._run.step_ends(loss)
        if isinstance(loss, Tensor) and loss.grad_fn is not None:
            self._await_backward(loss)
        return result

    def close(self, *, finished: bool) -> None:
        self._lasting.remove()
        with ExitStack() as steps:  # each runs, even if a problem raises
            steps.callback(self.host.close)
            steps.push(lambda error, *_: self._run.run_ends(finished=finished and error is None))
            self._awaiting.remove()
            if finished:
                self._end_batch()

    def _await_backward(self, loss: Tensor) -> None:
        edge, value, thread = (loss.grad_fn, loss.output_nr), loss.detach(), threading.get_ident()
        scales, self._is_awaiting = list[Tensor](), True

        def backward(original: Callable[..., None], tensors: Any, *args: Any, **kwargs: Any) -> None:
            if threading.get_ident() != thread or _torch.running_node() is not None or is_checking():
                return original(tensors, *args, **kwargs)
            scales.clear()  # autograd.grad may have come this way
            if self._is_awaiting:
                self._run.backward_begins(None, value)
            original(tensors, *args, **kwargs)
            if not (self._is_awaiting and scales):
                return self._run.another_backward_ends()
            self._is_awaiting, self._has_seen_backward = False, True
            self.host.scale = scales[0] if _leads_only_to(edge, tensors_in(tensors)) else None
            self.host.asked_for = None if kwargs.get("inputs") is None else set(map(id, tensors_in(kwargs["inputs"])))
            with self._halting():
                self._run.backward_ends()
            self._versions = None if self._updates else self._weight_versions()
            return None

        self._awaiting.keep(loss.register_hook(lambda gradient: scales.append(gradient.detach().clone())))
        self._awaiting.wrap(torch.autograd, "backward", backward)

    def _before_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """With a closure, the backward pass is still to come."""
        closure = kwargs.get("closure", args[1] if args[1:] else None)
        if not callable(closure):
            return self._before_update(optimizer)

        def watched() -> Any:
            result = closure()
            self._before_update(optimizer)
            return result

        return (
            (args, {**kwargs, "closure": watched}) if "closure" in kwargs else ((args[0], watched, *args[2:]), kwargs)
        )

    def _before_update(self, optimizer: Any) -> None:
        if not self._is_awaiting:
            self._awaiting.remove()
        if self._followed or self.batches == self._first:
            self._warn_if_blind()
        if self._is_open and not self.should_stop:
            with self._halting():
                self._run.update_begins(optimizer)
        if self.should_stop:
            _clear_gradients([optimizer])

    def _warn_if_blind(self) -> None:
        if not (self._has_seen_backward or self.host.unsupported):
            self._run.warn_once(NO_BACKWARD)

    def _after_update(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        self._updates[id(optimizer)] += 1
        self.host.updates = self._updates_before + max(self._updates.values())

    def _end_batch(self) -> None:
        self._awaiting.remove()
        if self._is_open:
            self._is_open = False
            with self._halting():
                self._run.batch_ends()

    def _look_for_misuse(self) -> None:
        if self._followed >= PATIENCE:
            self._warn_if_blind()
        if not self._updates and self._versions is not None and self._versions != self._weight_versions():
            self._run.warn_once(NO_UPDATE)

    def _weight_versions(self) -> list[int]:
        return [_torch.version(parameter) for parameter in self.host.model.parameters() if parameter.requires_grad]

    @contextmanager
    def _halting(self) -> Iterator[None]:
        try:
            yield
        except Halt:
            self.should_stop = True
            _clear_gradients(self._without_hooks)


def _clear_gradients(optimizers: list[Any]) -> None:
    """An optimizer passes over a parameter that has none."""
    for parameter in parameters_of(optimizers):
        parameter.grad = None


def _leads_only_to(edge: tuple[Any, int], roots: list[Tensor]) -> bool:
    """Whether what went into backward is a function of that loss alone, such as a multiple of it."""
    pending: list[tuple[Any, int]] = [(root.grad_fn, root.output_nr) for root in roots]
    while pending:
        if (current := pending.pop()) != edge:
            if current[0] is None or not current[0].next_functions:
                return False
            pending += [earlier for earlier in current[0].next_functions if earlier[0] is not None]
    return True
