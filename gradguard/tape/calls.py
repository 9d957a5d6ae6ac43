"""While recording, turn each operator into a call: what it reads, what it makes, and where its values come from."""

from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradguard import _torch
from gradguard.replay.context import Context
from gradguard.replay.plan import Run
from gradguard.replay.sites import SAMPLE, users_instruction
from gradguard.replay.traits import Traits
from gradguard.report import Site
from gradguard.tape.cuts import CutFinder
from gradguard.tape.graph import GraphRecorder
from gradguard.tape.holding import hold
from gradguard.tape.kernels import KernelRecorder
from gradguard.tape.rounding import format_of, note_format
from gradguard.tape.slots import Block, Origin, Slots, has_layout
from gradguard.tape.tape import Call, Phase, Tape, View, flattened
from gradguard.tensors import EPSILON, map_tensors, tensors_in

_OVERWRITES = frozenset({"copy_", "fill_", "zero_", "bernoulli_", "normal_", "uniform_"})
UNSEEN_WRITE = "an in-place write that autograd does not see"


class CallRecorder:
    def __init__(
        self,
        tape: Tape,
        context: Context,
        slots: Slots,
        cuts: CutFinder,
        graph: GraphRecorder | None,
        kernels: KernelRecorder,
    ) -> None:
        self._tape, self._context, self._slots = tape, context, slots
        self._cuts, self._graph, self._kernels = cuts, graph, kernels
        self._makers: dict[int, Call] = {}
        self._has_written_buffers = self.in_subclass = False
        """A wrapper subclass is turning a differentiable operator into others."""

    def phase(self) -> Phase:
        context = self._context
        if not context.in_backward:
            return Phase.FORWARD
        return Phase.RECOMPUTED if context.recomputing else Phase.BACKWARD

    def data_is_rebound(self, tensor: Tensor) -> None:
        block = self._slots.find(tensor)
        if block is not None and not block.is_weight and (maker := self._makers.get(block.slot)) is not None:
            maker.site = self._context.locator.here(UNSEEN_WRITE)

    def read_operand(self, tensor: Tensor) -> tuple[View, Block]:
        view, block = self._slots.read(tensor)
        if block.origin is Origin.TRACKED and not (self._context.in_backward or self.in_subclass):
            view.cut = self._cuts.at_use(tensor, block)
            if self._graph is not None and tensor.requires_grad and not self._context.kernel:
                self._graph.sight(tensor, view)
        return view, block

    def add(self, func: Any, traits: Traits, args: tuple[Any, ...], kwargs: dict[str, Any], run: Run) -> Any:
        statistics = traits.statistics_in(args)
        targets = [*traits.targets(args, kwargs), *statistics] if traits.written or statistics else []
        if (targets or self._has_written_buffers) and self._only_uses_a_buffer(traits, targets, (args, kwargs)):
            for target in targets:
                self._slots.read_later(target)
                self._has_written_buffers = True
            return run()
        found: list[tuple[Tensor, View, Block | None]] = []
        read = partial(self._read_argument, traits, targets, args, kwargs, found)
        on_tape, reads = map_tensors(read, args), found
        call = Call(func, traits, on_tape, map_tensors(read, kwargs) if kwargs else kwargs, [], [], [], self.phase())
        call.reads = [view for _, view, _ in reads]
        call.written = [next(view for tensor, view, _ in reads if tensor is target) for target in targets]
        if traits.written and call.phase is Phase.FORWARD and not self._context.kernel:
            self._describe_write(call, targets[0] if targets else None, found)
        origin = self._origin(call, found)
        is_sample = func is torch.ops.aten.normal.Tensor_Tensor and getattr(origin, "operation", "") == SAMPLE
        result = hold(call, args, kwargs, run, self._makers, is_sample=is_sample)
        self._note_results(call, flattened(result), targets, found, origin)
        if any(view is not None for view in call.results) or traits.collective:
            self._describe(call, origin)
            self._tape.steps.append(call)
        return result

    def _only_uses_a_buffer(self, traits: Traits, targets: list[Tensor], arguments: Any) -> bool:
        """It writes constants to a large buffer, or reads them back. On the tape, each pass would copy the buffer."""
        tensors, slots = tensors_in(arguments), self._slots
        if not all(map(slots.is_large_buffer, targets)) or traits.collective or traits.seeded or self._kernels.running:
            return False
        blocks = [slots.find(tensor) for tensor in tensors]
        if any(t.requires_grad or (b and b.origin is not None) for t, b in zip(tensors, blocks, strict=True)):
            return False
        pairs = zip(tensors, blocks, strict=True)
        return bool(targets) or any(b and b.is_unseen and slots.is_large_buffer(t) for t, b in pairs)

    def _read_argument(
        self, traits: Traits, targets: list[Tensor], args: Any, kwargs: Any, found: list[Any], tensor: Tensor
    ) -> View:
        is_target = bool(targets) and any(tensor is target for target in targets)
        block: Block | None = None
        if traits.reads_only_shapes or (is_target and self._is_overwritten(traits, tensor, args, kwargs)):
            view = self._slots.blank(tensor)
        else:
            if is_target and (known := self._slots.find(tensor)) is not None and known.slot in self._makers:
                known.is_unseen = False  # a fresh tensor that is filled piece by piece
            elif self._kernels.running is not None and (known := self._slots.find(tensor)) and known.is_unseen:
                self._kernels.make_opaque()
            view, block = self.read_operand(tensor)
            view.cut = None if is_target else view.cut
        found.append((tensor, view, block))
        return view

    def _is_overwritten(self, traits: Traits, target: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether nothing is left of what the target's memory held."""
        block, given = self._slots.find(target), tensors_in((args, kwargs))
        is_fresh = traits.name in _OVERWRITES or target is kwargs.get("out")
        is_plain_data = block is not None and not (block.is_weight or block.origin is Origin.TRACKED)
        return (
            is_fresh and is_plain_data and sum(t is target for t in given) == 1 and self._slots.blank(target).is_whole
        )

    def _describe_write(self, call: Call, target: Tensor | None, found: list[Any]) -> None:
        blocks = [block for _, view, block in found if view in call.written and block is not None]
        is_tracked = torch.is_grad_enabled() and any(tensor.requires_grad for tensor, _, _ in found)
        if call.traits.collective:
            call.cut = self._cuts.at_collective(call.traits.stem) if is_tracked else None
        elif (blocks and all(block.is_weight for block in blocks)) or (
            target is not None and target.requires_grad and self._cuts.is_pytorchs_own_no_grad
        ):
            call.passes_difference = True
        elif is_tracked and target is not None and (cut := self._cuts.at_write_through_alias(target)):
            for tensor, view, _ in found:
                view.cut = cut if tensor.requires_grad and tensor is not target else view.cut
        elif not is_tracked and self._graph is not None:
            call.site = self._context.locator.here(UNSEEN_WRITE)

    def _origin(self, call: Call, found: list[Any]) -> Hashable:
        origins = [view.cut or block.origin for _, view, block in found if block is not None]
        origins = [origin for origin in origins if origin is not None]
        if not origins or Origin.GRADIENT in origins:
            return Origin.GRADIENT if origins else None
        if self._context.kernel:
            return self._kernels.running
        if self.in_subclass or (call.cut is None and torch.is_grad_enabled() and self._is_tracked(call, found)):
            return Origin.TRACKED
        return call.cut or next((origin for origin in origins if origin is not Origin.TRACKED), "untracked")

    def _is_tracked(self, call: Call, found: list[Any]) -> bool:
        is_tracked = False
        for tensor, view, block in found:
            if block is not None and block.origin is not None and view.cut is None:
                is_tracked |= tensor.requires_grad
                is_connected = tensor.grad_fn is not None or block.is_weight or view.slot in self._tape.inputs
                call.has_stray_input |= view.dtype in EPSILON and not (is_connected or isinstance(block.origin, Site))
        return is_tracked

    def _note_results(
        self, call: Call, outputs: list[Any], targets: list[Tensor], found: list[Any], origin: Hashable
    ) -> None:
        traits, slots = call.traits, self._slots
        origin = origin if call.rule is None or not call.rule.is_constant or call.traits.is_pointwise else None
        for out in outputs:
            is_new = isinstance(out, Tensor) and not any(out is target for target in targets)
            if is_new and has_layout(out) and (block := slots.find(out)) is not None:  # a view that does not say so
                is_new = not any(block is known for _, _, known in found)
                if block.slot in call.made:  # several results in one block of memory
                    call.results.append(slots.read(out)[0])
                    continue
            call.results.append(slots.define(out, origin if out.dtype in EPSILON else None) if is_new else None)
            if is_new and "empty" in traits.name and (block := slots.find(out)):
                block.is_unseen = out.numel() > 0
        for target, before in zip(targets, call.written, strict=True):
            block = slots.find(target)
            is_kept = block is not None and before.slot >= 0 and (block.origin is Origin.TRACKED or origin is None)
            is_statistic = bool(traits.statistics) and not traits.written
            kept = block.origin if block and (is_kept or is_statistic) else origin
            call.results.append(slots.define(target, kept, before.slot if before.slot >= 0 else None))
        call.passes_difference |= bool(traits.statistics) and not traits.written

    def _describe(self, call: Call, origin: Hashable) -> None:
        context, kernel, graph = self._context, self._kernels.running, self._graph
        call.is_constant = origin is None
        for view in filter(None, call.results):
            self._makers[view.slot] = call
            if view.dtype in EPSILON:
                note_format(self._tape, view.dtype, format_of(call.traits.name, view.dtype, view.device))
                if kernel is not None:
                    kernel.made.add(view.dtype)
        if kernel is not None:
            self._describe_in_kernel(call, origin)
        if graph is None:
            return
        running = _torch.running_node() if context.in_backward else None
        if running is not None or origin is Origin.TRACKED:
            call.node = _torch.node_number(running) if running else _torch.next_node_number() - 1
        if call.phase is not Phase.FORWARD:
            call.site = context.recomputing or graph.hook or call.site
        if origin is not None and origin is not Origin.TRACKED and (kernel or graph.hook or not context.in_backward):
            call.line = users_instruction()
        if call.traits.name == "_to_copy" and call.phase is Phase.FORWARD and _is_8_bit_float(call):
            graph.rounded_away.add(_torch.next_node_number() - 1)

    def _describe_in_kernel(self, call: Call, origin: Hashable) -> None:
        kernel, traits = self._kernels.running, call.traits
        assert kernel is not None
        call.kernel = kernel
        kernel.branches += call.rule is not None and not traits.seeded and call.phase is Phase.FORWARD
        kernel.draws |= traits.seeded
        kernel.communicates |= traits.collective
        is_from_cpp = _torch.bypassed_function_modes() and (bool(self._context.kernel) or "empty" in traits.name)
        if (traits.foreign and origin is not None) or (is_from_cpp and traits.name != "_to_copy"):
            self._kernels.make_opaque()
        if call.written and self._graph is not None and kernel.is_users:
            what = "its input" if self._context.kernel else "a saved tensor or the gradient that it receives"
            stage = f"{kernel.function.__name__}.forward" if self._context.kernel else kernel.site.operation
            call.site = replace(kernel.site, operation=f"{stage}, which overwrites {what}")


def _is_8_bit_float(call: Call) -> bool:
    dtypes = (view.dtype for view in (*call.reads, *call.results) if view is not None)
    return any(dtype.is_floating_point and dtype not in EPSILON for dtype in dtypes)
