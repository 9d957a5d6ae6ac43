"""The optimizers of a loop: those that the guard was given, and those that turn up later."""

import weakref
from collections.abc import Callable
from typing import Any

from gradguard.guard.optimizer_steps import AnyOptimizer, Listener, OptimizerSteps
from gradguard.guard.patches import Patches
from gradguard.guard.selection import parameters_of
from gradguard.hosts.loop.host import LoopHost
from gradguard.hosts.loop.wrappers import innermost


class LoopOptimizers:
    """Keeps the host's list of them, and its count of updates."""

    def __init__(
        self, host: LoopHost, before_update: Listener, after_update: Listener, may_adopt: Callable[[], bool]
    ) -> None:
        self._host, self._after_update, self._may_adopt = host, after_update, may_adopt
        self.steps = OptimizerSteps(before_update, self._count)
        self.without_hooks: list[Any] = []
        self._hooks: dict[int, Patches] = {}
        self._round: set[int] = set()
        """Those that have stepped in the latest update. The next one begins when one of them steps again."""
        self._replaced = weakref.WeakValueDictionary[int, Any]()
        self._strangers = weakref.WeakValueDictionary[int, Any]()
        for optimizer in host.optimizers():
            self._hook(optimizer)
        self._others = AnyOptimizer(self._meet)

    def batch_begins(self) -> None:
        self.steps.forget_unfinished()
        for optimizer in self._host.optimizers():
            self.steps.come_last(optimizer)

    def close(self) -> None:
        self._others.remove()
        for hooks in self._hooks.values():
            hooks.remove()

    def _hook(self, optimizer: Any) -> None:
        hooks = self._hooks[id(optimizer)] = Patches()
        if not self.steps.hook(optimizer, hooks):
            self.without_hooks.append(optimizer)

    def _count(self, optimizer: Any) -> None:
        if not self._round or id(optimizer) in self._round:
            self._host.updates, self._round = self._host.updates + 1, set()
        self._round.add(id(optimizer))
        self._after_update(optimizer)

    def _meet(self, optimizer: Any) -> None:
        """An optimizer's own hooks come after those of the process, so a new one is heard from this very step on."""
        is_known = id(optimizer) in self._strangers or any(each is optimizer for each in self._host.optimizers())
        if not (is_known or self.steps.is_stepping) and self._may_adopt():
            self.adopt(optimizer)

    def adopt(self, optimizer: Any) -> None:
        self._strangers.pop(id(optimizer), None)
        trained = {id(parameter) for parameter in self._host.model.parameters() if parameter.requires_grad}
        held = trained.intersection(map(id, parameters_of([optimizer])))
        if not held or innermost(optimizer) is not optimizer:
            self._strangers[id(optimizer)] = optimizer
            return
        for earlier in [] if id(optimizer) in self._replaced else list(self._host.optimizers()):
            if (own := trained.intersection(map(id, parameters_of([earlier])))) and own <= held:
                self._replace(earlier, optimizer)
        self._host.optimizers().append(optimizer)
        self._hook(optimizer)

    def _replace(self, earlier: Any, later: Any) -> None:
        """Its state is as large as the model, so it is let go. If it steps again, it is taken back."""
        self._hooks.pop(id(earlier)).remove()
        self._host.optimizers()[:] = [each for each in self._host.optimizers() if each is not earlier]
        if any(each is earlier for each in self.without_hooks):
            self.without_hooks = [each for each in self.without_hooks if each is not earlier]
        else:
            self._replaced[id(earlier)] = earlier
        if id(earlier) in self._round:
            self._round = self._round - {id(earlier)} | {id(later)}
