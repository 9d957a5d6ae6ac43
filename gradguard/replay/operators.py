"""The view from below autograd: promote dtypes, hold branches and draws, and journal writes."""

from typing import Any

import torch
from torch import Tensor

from gradguard import _torch
from gradguard.replay.always_held import MASKING
from gradguard.replay.attention.launch import FUSED, Launch
from gradguard.replay.branches import CONSTANT, Rule
from gradguard.replay.context import Context
from gradguard.replay.domains import OF_VALUES, confined, may_assert
from gradguard.replay.draws import OtherDraws, run_seeded
from gradguard.replay.standins import name_of
from gradguard.replay.traits import Traits, traits_of
from gradguard.replay.wide_kernels import FRUGAL_KERNELS, WIDE_KERNELS
from gradguard.step.peers import Signal
from gradguard.tensors import EPSILON, is_strided, map_tensors, storage_address, tensors_in, widening

_MISSING = object()


class OperatorMode(_torch.DispatchMode):
    def __init__(self, context: Context) -> None:
        super().__init__()
        self._context, self._plan, self._cursor = context, context.plan, context.native
        self._wider = widening(context.plan.dtype)
        self._rounding = context.imitation

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        traits, propagator = traits_of(func), self._context.propagator
        if (propagator is not None or self._cursor.recording) and not traits.is_view:
            self._look_for_extension()
        if self._cursor.recording:
            self._context.recording.attended += traits.needs_attention or "dtype" in (kwargs or ())
        with _torch.without_function_modes():
            if self._cursor.recording and (traits.is_branch or traits.name == "_local_scalar_dense"):
                for habits in self._context.habits():
                    habits.tests += _is_inexact(args) and all(t.numel() == 1 for t in tensors_in(args))
            if args and type(args[0]) is Tensor and args[0].is_nested:  # such a tensor has no shape to go by
                return func(*args, **(kwargs or {}))
            if traits.is_view:
                return self._view(func, traits, args, kwargs or {})
            if traits.collective:
                return self._communicate(func, args, kwargs or {})
            result = self._compute(func, traits, self._confine(traits, args) if traits.asserts else args, kwargs or {})
            if self._cursor.recording and self._plan.backward and (traits.seeded or self._context.noise):
                self._follow_noise(traits, args, result)
            return result

    def _follow_noise(self, traits: Traits, args: tuple[Any, ...], result: Any) -> None:
        noise, read = self._context.noise, tensors_in(args)
        is_draw = traits.seeded and traits.rule is not None and traits.name != "native_dropout"
        is_noise = is_draw or (bool(read) and all(is_strided(t) and t.untyped_storage() in noise for t in read))
        for out in filter(is_strided, tensors_in(result)):
            (noise.add if is_noise else noise.discard)(out.untyped_storage())

    def _look_for_extension(self) -> None:
        """One may read memory unseen."""
        context = self._context
        if context.in_native_kernel or not _torch.bypassed_function_modes():
            return
        if context.propagator is not None:
            context.propagator.give_up()
        elif not (context.kernels or context.in_backward) and (code := context.locator.users_code()):
            context.recording.names_near_extensions.update(code.co_names)

    def _confine(self, traits: Traits, args: tuple[Any, ...]) -> tuple[Any, ...]:
        context = self._context
        if self._rounding:  # the real step's own rounding stays in range
            return confined(traits.name, args)[0]
        if not may_assert(args):
            return args
        if self._cursor.recording:
            context.recording.attended += 1
            context.recording.may_assert |= traits.name in OF_VALUES
        return context.objections.confine(traits.name, args)

    def _view(self, func: Any, traits: Traits, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        context = self._context
        context.escaped |= id(args[0]) in context.standins.sources
        if (
            len(args) > 1
            and isinstance(args[1], torch.dtype)
            and args[0].dtype in EPSILON
            and not context.in_native_kernel
        ):
            return self._hold(CONSTANT, func, traits, args, kwargs)  # the bits of a float
        result = func(*args, **kwargs)
        for habits in context.habits() if self._cursor.recording else ():
            for view in (view for view in tensors_in(result) if is_strided(view) and view.numel() > 1):
                habits.slices[storage_address(view)].add(int(view.storage_offset()))
        return result

    def _communicate(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._context.note(communicates=True)
        self._context.peers.meet(Signal.COLLECTIVE)
        for target in tensors_in(args[0]):
            self._context.journal.before_write(target)
        return func(*args, **kwargs)

    def _compute(self, func: Any, traits: Traits, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        context = self._context
        if traits.written:
            return self._write(func, traits, args, kwargs)
        for statistic in traits.statistics(args):
            context.journal.before_write(statistic)
        asked = kwargs.get("dtype")
        promoting = bool(self._wider) and not context.in_native_kernel
        if promoting and traits.name in FRUGAL_KERNELS and not self._rounding:
            result = FRUGAL_KERNELS[traits.name](self._wider, *args)
            if result is not None:
                context.escaped |= any(id(arg) in context.standins.sources for arg in args)
                context.journal.fresh.add(storage_address(result))
                context.headroom.spend(result)
                return result
        if promoting:
            args, kwargs = self._widen(args), {key: self._widen(value) for key, value in kwargs.items()}
            args = self._rounding.inputs(traits.name, args) if self._rounding else args
        result = self._run(func, traits, args, kwargs)
        if promoting:
            result = self._widen(result)
        if self._rounding and traits.touches_values and not context.in_native_kernel:
            result = self._rounding.results(traits.name, result, asked)
        for out in (result,) if isinstance(result, Tensor) else tensors_in(result):
            if traits.name != "lift_fresh" or out is not args[0]:  # which may share a NumPy array's memory
                context.journal.fresh.add(storage_address(out))
            context.headroom.spend(out)
            if self._cursor.recording and out.dtype in EPSILON and not out.is_nested:
                context.recording.formats.note(traits.name, out)
                context.recording.entries += 0 if context.in_backward else out.numel()
                for kernel in context.kernels:
                    kernel.made.add(out.dtype)
        if self._cursor.recording:
            context.recording.count(traits.name, args, result)
            if args and traits.touches_values:
                context.recording.formats.note_operand(traits.name, args[0])
        return result

    def _write(self, func: Any, traits: Traits, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        context = self._context
        targets = traits.targets(args, kwargs)
        for target in targets:
            context.journal.before_write(target, traits.name, args)
        if self._cursor.recording and traits.name.startswith("_foreach"):  # these count their writes further down
            torch.autograd.graph.increment_version(targets)
        if context.in_native_kernel or not targets:
            return func(*args, **kwargs)
        target = targets[0]
        if traits.touches_values and all(storage_address(t) in context.standins.by_storage for t in targets):
            sources = [context.standins.by_storage[storage_address(target)] for target in targets]
            for source in sources if self._cursor.recording else ():
                source.written = True
                context.recording.altered_by_design.add(str(source.name))
            if context.standins.is_past_backward:
                for source in sources:
                    context.standins.catch_up(source)
                return None if traits.name.startswith("_foreach") else target
            return self._repeat_change((sources[0].name, traits.name), func, targets, args, kwargs)
        if traits.touches_values and target.requires_grad and self._is_pytorchs_own_no_grad():
            context.recording.needs_grad = True
            context.recording.attended += self._cursor.recording
            return self._repeat_change((None, traits.name), func, targets, args, kwargs)
        if self._wider and target.dtype in EPSILON and traits.name != "copy_":
            kept = {id(tensor) for tensor in targets}
            args, kwargs = map_tensors(lambda t: t if id(t) in kept else _like(t, target), (args, kwargs))
        result = self._run(func, traits, args, kwargs)
        if self._cursor.recording and target.dtype in EPSILON:
            context.recording.formats.note(traits.name, target)
            context.recording.count(traits.name, args, target)
        elif self._rounding and traits.touches_values and target.dtype not in self._wider:
            target.copy_(self._rounding.results(traits.name, target))
        return result

    def _is_pytorchs_own_no_grad(self) -> bool:
        """As in ``gaussian_nll_loss``, which clamps the variance and lets its gradient through by design."""
        context = self._context
        inside_a_call = context.call_has_grad and not _torch.bypassed_function_modes()
        return inside_a_call and not (torch.is_grad_enabled() or context.kernels or context.in_backward)

    def _repeat_change(self, key: Any, func: Any, targets: list[Tensor], args: Any, kwargs: Any) -> Any:
        """Autograd ignores this write. Repeat the change itself, so that a shift moves the value that is consumed."""
        if self._cursor.recording:
            before, result = [target.clone() for target in targets], func(*args, **kwargs)
            self._cursor.put(key, (before, [target.clone() for target in targets], result is None))
            return result
        recorded = self._cursor.take(key)
        if recorded is None:
            return func(*args, **kwargs)
        *values, returns_nothing = recorded
        for target, old, new in zip(targets, *values, strict=True):
            target.sub_(old).add_(new)
        return None if returns_nothing else targets[0] if len(targets) == 1 else tuple(targets)

    def _run(self, func: Any, traits: Traits, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        context = self._context
        if traits.foreign:  # its schema may keep quiet about a write
            context.expose(t for t in tensors_in((args, kwargs)) if not isinstance(t, torch.nn.Parameter))
        if context.in_native_kernel:
            return func(*args, **kwargs)
        rule = traits.rule
        if traits.name == "_to_copy" and kwargs.get("dtype", args[0].dtype) not in EPSILON:
            rule = CONSTANT if args[0].dtype in EPSILON else None
            context.recording.may_assert |= rule is not None and may_assert(args)  # it may become an index
        elif traits.name in ("add", "add_") and self._holds_masks(args):
            rule = MASKING
        elif traits.is_branch and (self._is_free() or not _is_inexact(args)):
            rule = None
        if traits.seeded and self._cursor.recording:
            context.note_draw(is_global=kwargs.get("generator") is None)
            context.numbers.see_draw(args)
        if rule is not None:
            return self._hold(rule, func, traits, args, kwargs)
        if traits.name in FUSED and self._cursor.recording:
            context.launch = Launch(func, args, kwargs)
        if traits.foreign:
            context.note(opaque=True)
        if traits.seeded:
            return run_seeded(context, traits.name, func, args, kwargs)
        if not traits.foreign and self._wider and traits.name in WIDE_KERNELS and not traits.written:
            result = WIDE_KERNELS[traits.name](*args, **kwargs)
            if result is not None:
                return result
        return func(*args, **kwargs)

    def _holds_masks(self, args: tuple[Any, ...]) -> bool:
        """Looking for masks costs a read of every sum, so only a recording that will be searched for cuts does."""
        context = self._context
        in_custom_function = any(kernel.name != "scaled_dot_product_attention" for kernel in context.kernels)
        return context.recording.has_backward and not (context.in_backward or in_custom_function) and _is_inexact(args)

    def _is_free(self) -> bool:
        if self._plan.free_in_kernels and not self._plan.free_branches:
            if kernels := self._context.kernels:
                return kernels[0].site not in self._plan.staircases
            return _torch.function_of(_torch.running_node()) is not None
        return self._plan.free_branches

    def _hold(self, rule: Rule, func: Any, traits: Traits, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        shape = args[0].shape if args and isinstance(args[0], Tensor) else None
        key = (self._context.scope, traits.name, shape)
        if self._cursor.recording:
            memo = None if rule.from_result else rule.record(*args, **kwargs)
            result = func(*args, **kwargs)
            memo = rule.record(result, *args, **kwargs) if rule.from_result else memo
            self._cursor.put(key, memo)
            if traits.name == "embedding" and memo is not None:
                self._context.recording.altered_by_design.add(str(name_of(args[0])))
            self._context.note(branches=traits.is_branch)
            return result
        memo = self._cursor.take(key, _MISSING)
        if memo is _MISSING and traits.seeded:
            raise OtherDraws(traits.name)
        if memo is None or memo is _MISSING:
            return func(*args, **kwargs)
        result = rule.repeat(memo, *args, **kwargs)
        if rule is MASKING or (traits.name == "_to_copy" and result.is_floating_point()):
            self._context.rounded_away.add(_torch.next_node_number() - 1)
        return args[0].copy_(result) if traits.written else result

    def _widen(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            dtype = self._wider.get(value.dtype)
            if dtype is None:
                return value
            self._context.escaped |= self._context.standins.is_real(value)
            return value.conj().to(dtype).conj() if value.is_conj() else value.to(dtype)
        kind = type(value)
        if kind is tuple or kind is list:
            return kind([self._widen(item) for item in value])
        return self._wider.get(value, value) if kind is torch.dtype else value


def _is_inexact(args: tuple[Any, ...]) -> bool:
    return any(isinstance(arg, Tensor) and arg.dtype in EPSILON and arg.layout == torch.strided for arg in args)


def _like(tensor: Tensor, target: Tensor) -> Tensor:
    """In-place operators want their operands in the precision of their target."""
    if tensor.dtype not in EPSILON or EPSILON[tensor.dtype] == EPSILON[target.dtype]:
        return tensor
    real = target.dtype.to_real()
    return tensor.to(real.to_complex() if tensor.is_complex() else real)
