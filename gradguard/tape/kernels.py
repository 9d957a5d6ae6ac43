"""While recording, follow each call of a kernel. Its operators go on the tape, and so does a call that launches it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, TypeGuard

import torch
from torch import Tensor

from gradguard import _torch
from gradguard.parallel.main_grad import hollow_like, main_grad_of, sent_through
from gradguard.replay.context import Context
from gradguard.replay.shards import GatherShards
from gradguard.replay.sites import is_extension
from gradguard.replay.standins import attributes_of, source_of
from gradguard.replay.traits import Traits
from gradguard.step.generators import GENERATOR_TYPES, Generators, GlobalGenerators
from gradguard.tape.graph import GraphRecorder
from gradguard.tape.slots import Block, Origin, Slots
from gradguard.tape.tape import Call, Entry, Kernel, Launch, Phase, Tape, View
from gradguard.tensors import EPSILON, is_freed, plain_part, tensors_in

LAUNCH = Traits("a kernel", "a kernel", foreign=True)
Read = Callable[[Tensor], tuple[View, Block]]


class KernelRecorder:
    def __init__(self, tape: Tape, context: Context, slots: Slots, graph: GraphRecorder | None) -> None:
        self._tape, self._context, self._slots, self._graph = tape, context, slots, graph
        self.running: Kernel | None = None
        """The outermost one whose forward or backward is running."""
        self._entered: list[tuple[Kernel | None, list[View | None], int]] = []

    def make_opaque(self) -> None:
        if self.running is not None and self.running.is_users:
            self.running.opaque, self._slots.keeps_constants = True, False

    def forward(self, function: Any, arguments: Any, run: Callable[[], Any], read: Read, phase: Phase) -> Any:
        tensors = tensors_in(_torch.flatten(arguments)[0])
        with _torch.unobserved():
            kernel = self._describe(function, arguments, read)
        self._tape.kernels += [kernel] * (phase is Phase.FORWARD)
        outer, self.running, first_input = self.running, kernel, len(self._tape.made_in_step)
        if is_extension(function):
            self.make_opaque()
        try:
            result = run()
            with _torch.unobserved():
                self._note_outputs(kernel, tensors, tensors_in(_torch.flatten(result)[0]), phase)
        finally:
            self._leave(kernel, outer, first_input)
        return result

    def _leave(self, kernel: Kernel, outer: Kernel | None, first_input: int) -> None:
        self.running, self._slots.keeps_constants = outer, not (outer and outer.opaque)
        if kernel.opaque:
            del self._tape.made_in_step[first_input:]

    def _describe(self, function: Any, arguments: Any, read: Read) -> Kernel:
        leaves, structure = _torch.flatten(arguments)
        tensors, locator = tensors_in(leaves), self._context.locator
        found = [read(tensor) for tensor in tensors]
        views, device = iter(view for view, _ in found), tensors[0].device.type if tensors else "cpu"
        return Kernel(
            function,
            locator.function_site(function),
            locator.here("").location,
            ([next(views) if isinstance(leaf, Tensor) else leaf for leaf in leaves], structure),
            [view for view, _ in found],
            [tensor.requires_grad and torch.is_grad_enabled() for tensor in tensors],
            [block.origin is not None and view.dtype in EPSILON for view, block in found],
            [t if self._is_constant(t, block) else None for t, (_, block) in zip(tensors, found, strict=True)],
            [attributes_of(tensor) if plain_part(tensor) is tensor else {} for tensor in tensors],
            torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None,
            Generators(GlobalGenerators(self._context.step.start.devices), self._own_generators),
            is_users=not _is_plumbing(function),
            main_grads=[
                main_grad_of(tensor) if source_of(tensor) and tensor.requires_grad else None for tensor in tensors
            ],
        )

    @cached_property
    def _own_generators(self) -> list[Any]:
        """As the replay sees them, so never one that another thread draws from."""
        reached = self._context.step.start.reach.objects.values()
        seen = (self._context.see(value) for value in list(reached) if issubclass(type(value), GENERATOR_TYPES))
        return [value for value in seen if issubclass(type(value), GENERATOR_TYPES)]

    def _is_constant(self, tensor: Tensor, block: Block) -> bool:
        """No view stands for a wrapper subclass, so a launch gets the one that the step had."""
        is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
        return is_wrapper or (block.origin is None and block.slot in self._tape.inputs)

    def _note_outputs(self, kernel: Kernel, operands: list[Tensor], outputs: list[Tensor], phase: Phase) -> None:
        given = {view.slot for view in kernel.operands}
        blocks = [self._slots.find(out) for out in outputs]
        pairs = zip(outputs, blocks, strict=True)
        if any(out.requires_grad and (b is None or b.is_unseen) for out, b in pairs):
            self.make_opaque()
        # Whatever it has the address of, it may have overwritten.
        touched = [
            tensor if view.slot in kernel.addressed or any(tensor is out for out in outputs) else None
            for tensor, view in zip(operands, kernel.operands, strict=True)
        ]
        touched = [t if t is not None and self._may_hold_a_result(t) else None for t in touched]
        made = [
            None if any(out is t for t in operands) or (b and b.slot in given and not b.is_unseen) else out
            for out, b in zip(outputs, blocks, strict=True)
        ]
        results = self._results(kernel, [*made, *(touched if kernel.opaque else ())], kernel.operands)
        self._append(kernel, Launch(kernel, is_backward=False), kernel.operands, results, phase)
        for out in outputs:
            if (block := self._slots.find(out)) is not None and out.requires_grad:
                block.origin = Origin.TRACKED
                if self._graph is not None and kernel.is_users and _torch.is_sharded(out):
                    self._graph.sight(out, self._slots.read(out)[0])  # no operator sees a DTensor itself
        kernel.outputs = [self._slots.read(out)[0] if out.requires_grad else None for out in outputs]
        nodes = {out.grad_fn for out in outputs if out.grad_fn is not None}
        if len(nodes) == 1 and (node := nodes.pop()).name() != "CopySlices":
            self._follow_backward(kernel, node, [out.output_nr if out.grad_fn else None for out in outputs])

    def _may_hold_a_result(self, operand: Tensor) -> bool:
        block = self._slots.find(operand)
        return block is not None and not (block.is_weight or is_freed(operand))

    def _results(self, kernel: Kernel, tensors: Sequence[Tensor | None], given: Sequence[View]) -> list[View | None]:
        """The launch makes the slots that the kernel's own operators have made, or new ones in their place."""
        results: list[View | None] = []
        defined: dict[int, int | None] = {}
        for tensor in tensors:
            block = None if tensor is None else self._slots.find(tensor)
            if tensor is None or (block is None and not kernel.opaque):
                results.append(None)
            elif block is not None and (block.slot in defined or not kernel.opaque):
                results.append(replace(self._slots.read(tensor)[0], previous=defined.get(block.slot)))
            else:
                is_partial = block is not None and not self._slots.blank(tensor).is_whole
                previous = block.slot if block and is_partial and not block.is_unseen else None
                origin = block.origin if block and block.origin else kernel if any(kernel.moving) else None
                results.append(view := self._slots.define(tensor, origin, previous))
                defined[view.slot] = previous
        return results

    def _append(self, kernel: Kernel, launch: Launch, reads: Any, results: list[View | None], phase: Phase) -> None:
        views = [view for view in reads if view is not None]
        site = replace(kernel.site, operation=f"{kernel.function.__name__}.forward, which overwrites its input")
        call = Call(launch, LAUNCH, tuple(reads), {}, views, [], results, phase, kernel=kernel, node=kernel.node)
        call.site = None if launch.is_backward else site
        self._tape.steps.append(call)

    def _follow_backward(self, kernel: Kernel, node: Any, places: list[int | None]) -> None:
        kernel.node = _torch.node_number(node)
        if self._graph is not None:
            self._graph.kernels[kernel.node] = kernel
        self._context.hooks.enter_context(node.register_prehook(partial(self._before_backward, kernel, places)))
        self._context.hooks.enter_context(node.register_hook(partial(self._after_backward, kernel)))

    def _before_backward(self, kernel: Kernel, places: list[int | None], received: tuple[Tensor | None, ...]) -> None:
        with _torch.unobserved():
            given = [None if place is None else received[place] for place in places]
            cotangents = [None if gradient is None else self._slots.read(gradient)[0] for gradient in given]
        self._entered.append((self.running, cotangents, len(self._tape.made_in_step)))
        self.running, self._slots.keeps_constants = kernel, not kernel.opaque
        if self._context.in_backward:
            self._tape.steps.append(Entry(kernel, cotangents))
        for main in filter(_is_tensor, kernel.main_grads):
            zeros = torch.zeros_like(main, memory_format=torch.contiguous_format)
            with _torch.unobserved():
                main.data = zeros

    def _after_backward(self, kernel: Kernel, gradients: tuple[Tensor | None, ...], received: Any) -> Any:
        outer, cotangents, first_input = self._entered.pop()
        gradients = sent = self._with_main_grads(kernel, gradients)
        with _torch.unobserved():
            blocks = [self._slots.find(gradient) for gradient in gradients if gradient is not None]
            if any(block is None or block.is_unseen for block in blocks):
                self.make_opaque()
            if len(gradients) != len(kernel.operands):  # some tensors lay in containers, or were no inputs of the node
                each = iter(gradients)
                gradients = tuple(next(each, None) if is_input else None for is_input in _node_inputs(kernel))
            results = self._results(kernel, gradients, [])
        phase = Phase.BACKWARD if self._context.in_backward else Phase.FORWARD
        self._append(kernel, Launch(kernel, is_backward=True), [*kernel.operands, *cotangents], results, phase)
        self._leave(kernel, outer, first_input)
        return sent if any(map(_is_tensor, kernel.main_grads)) else None

    def _with_main_grads(self, kernel: Kernel, gradients: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
        """What its backward has added to a weight's ``main_grad`` goes on through autograd, in place of a dummy."""
        mains = kernel.main_grads
        if not any(map(_is_tensor, mains)):
            return gradients
        inputs = [
            (main, view)
            for main, view, is_input in zip(mains, kernel.operands, _node_inputs(kernel), strict=True)
            if is_input
        ]
        sent = tuple(sent_through(main, g, view.dtype) for (main, view), g in zip(inputs, gradients, strict=True))
        with _torch.unobserved():
            for main in filter(_is_tensor, mains):
                main.data = hollow_like(main)
        return sent


def _is_tensor(value: Tensor | None) -> TypeGuard[Tensor]:
    return value is not None


def _is_plumbing(function: Any) -> bool:
    home = getattr(function, "__module__", None) or ""
    return function in (_torch.ModuleHookFunction, GatherShards) or home.startswith("torch.distributed.tensor.")


def _node_inputs(kernel: Kernel) -> list[bool]:
    args = _torch.unflatten(*kernel.arguments)[0]
    return [any(operand is argument for argument in args) for operand in kernel.operands]
