"""The view from below autograd: journal writes, keep asserts from the device, and show the observer each operator."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradguard import _torch
from gradguard.errors import Abort
from gradguard.parallel import _private
from gradguard.replay.context import Context
from gradguard.replay.domains import may_assert
from gradguard.replay.traits import Traits, traits_of
from gradguard.replay.transfers import Transfers, is_transfer, transfer
from gradguard.step.peers import Signal
from gradguard.tensors import storage_address, tensors_in


class OperatorMode(_torch.DispatchMode):
    def __init__(self, context: Context) -> None:
        super().__init__()
        self._context, self._observer = context, context.plan.observer
        self._transfers = Transfers()
        self._real = {key for key, source in context.standins.sources.items() if source.requires_grad}

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        traits, kwargs = traits_of(func), kwargs or {}
        with _torch.without_function_modes():
            if self._context.gatherer.is_needed and _private.is_faking():
                return func(*args, **kwargs)
            if _torch.bypassed_function_modes():
                self._called_from_cpp(traits, args)
            if types and any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
                self._before_writes(traits, args, kwargs)
                self._observer.subclass_operator(args, kwargs)
                return NotImplemented
            if not self._real.isdisjoint(map(id, args)):
                self._escape()
            if is_transfer(traits):
                run = partial(self._observer.operator, func, traits, kwargs=kwargs, run=self._run)
                return self._transfers.post(func, traits, args, run)
            return self._observer.operator(func, traits, args, kwargs, self._run)

    def _called_from_cpp(self, traits: Traits, args: tuple[Any, ...]) -> None:
        context = self._context
        if not (traits.is_view or context.kernel or context.in_backward) and (code := context.locator.users_code()):
            context.facts.names_near_extensions.update(code.co_names)
        if not self._real.isdisjoint(map(id, tensors_in(args))):
            self._escape()

    def _escape(self) -> None:
        """A backward pass must not reach the real parameter, whose hooks belong to the run."""
        context = self._context
        if not (context.plan.installs or context.in_backward):
            context.facts.escaped = True
            raise Abort("code that no mode sees has taken a real parameter")

    def _before_writes(self, traits: Traits, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        context = self._context
        for target in traits.targets(args, kwargs) if traits.written else ():
            context.journal.before_write(target, traits.name, args)
        for statistic in traits.statistics_in(args):
            context.journal.before_write(statistic)
        if traits.foreign:  # its schema may keep quiet about a write
            context.expose(t for t in tensors_in((args, kwargs)) if not isinstance(t, torch.nn.Parameter))

    def _run(self, func: Any, traits: Traits, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if traits.is_view and not traits.written:
            return func(*args, **kwargs)
        context = self._context
        if is_transfer(traits):
            self._before_writes(traits, args, kwargs)
            return transfer(context.peers, traits, args)
        if traits.collective:
            context.peers.meet(Signal.COLLECTIVE)
        if traits.seeded and not context.facts.draws_when_compiled:
            context.facts.draws_when_compiled = _draws(func, args, kwargs) and bool(context.locator.compiled_region())
        if traits.asserts and may_assert(args):
            args = context.objections.confine(traits.name, args)
        self._before_writes(traits, args, kwargs)
        result = self._transfers.finished(func(*args, **kwargs)) if traits.collective else func(*args, **kwargs)
        for out in () if traits.written else (result,) if isinstance(result, Tensor) else tensors_in(result):
            # Some return a view without saying so, and a lifted tensor may share a NumPy array's memory.
            address = storage_address(out)
            if not (args and isinstance(args[0], Tensor) and address == storage_address(args[0])):
                context.journal.fresh.add(address)
                context.headroom.spend(out)
        return result


def _draws(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Fused attention counts as seeded also where its dropout is off."""
    names = _torch.argument_names(func)
    return "dropout_p" not in names or bool((dict(zip(names, args, strict=False)) | kwargs).get("dropout_p"))
