"""Follow one forward and backward pass: which call made each autograd node, and what flowed along each edge."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradguard import _torch
from gradguard.replay.calls import hook_site
from gradguard.replay.context import Context, current
from gradguard.replay.cuts import SET_DATA, writes_first_argument
from gradguard.replay.plan import Observer
from gradguard.replay.sites import BUILT_IN, definition, is_custom, is_extension
from gradguard.replay.standins import name_of
from gradguard.report import Site
from gradguard.tensors import EPSILON, is_plain, same_bits, storage_address, tensors_in

Edge = tuple[Any, int]
"""An autograd node, and which of its forward outputs."""


class Sighting(NamedTuple):
    """Where another replay finds the value that flows along an edge."""

    call: int
    is_result: bool
    position: int


@dataclass
class Call:
    site: Site
    applied_at: str
    function: Any
    first_node: int
    end_node: int = 0
    tensors: list[Tensor] = field(default_factory=list)
    """Kept alive so that no address is used twice."""
    storages: list[tuple[int, bool]] = field(default_factory=list)
    """Where each of those lay at the time, and whether it had a node."""
    communicates: bool = False
    kernel_epsilon: float = 0.0
    """Its rounding, if it ran in its own dtype."""

    @property
    def is_custom(self) -> bool:
        return is_custom(self.function) or is_extension(self.function)


class Write(NamedTuple):
    """A change to a tensor that autograd was not told of."""

    site: Site
    address: int
    call: int


def results_of(function: Any, args: tuple[Any, ...], result: Any) -> list[Tensor]:
    return [args[0]] if function is Tensor.__setitem__ else tensors_in(result)


def is_dense(tensor: Tensor) -> bool:
    return tensor.dtype in EPSILON and is_plain(tensor)


class Graph(Observer):
    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.sightings: dict[Edge, Sighting] = {}
        self.hooks: dict[Edge, list[Site]] = defaultdict(list)
        self.writes: list[Write] = []
        self.nodes: list[Any] = []
        self.sent: dict[Edge, list[tuple[Any, Tensor]]] = defaultdict(list)
        """For each edge, the nodes that sent a gradient along it, with what they sent."""
        self.received: dict[Edge, Tensor] = {}
        self.root: Edge = (None, 0)
        self.rounded_away: set[int] = set()
        self.spoilers: dict[Any, Site] = {}
        """The custom nodes that overwrite the gradient that they receive."""
        self._handles: list[Any] = []

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], run: Callable[[], Any]) -> Any:
        if _torch.inside_functorch():
            return run()
        context, index, inputs = current(), len(self.calls), tensors_in((args, kwargs))
        with _torch.unobserved():
            self._sight(inputs, index, is_result=False)
            call = self._describe(context, function)
            untouched = [(t, t.detach().clone(), _torch.version(t)) for t in inputs if call.is_custom and is_dense(t)]
            if function is Tensor.register_hook:
                self.hooks[args[0].grad_fn, args[0].output_nr].append(hook_site(context, args[1]))
            elif inputs and _writes_unseen(function, inputs[0]):
                site = Site(call.site.module, "an in-place write that autograd does not see", call.applied_at)
                self.writes.append(Write(site, storage_address(inputs[function == SET_DATA]), index))
        self.calls.append(call)
        kernels, result = len(context.kernel_epsilons), run()
        call.kernel_epsilon = max(context.kernel_epsilons[kernels:], default=0.0)
        with _torch.unobserved():
            outputs = results_of(function, args, result)
            self._sight(outputs, index, is_result=True)
            call.end_node, call.tensors = _torch.next_node_number(), inputs + outputs
            call.storages = [(storage_address(tensor), tensor.grad_fn is not None) for tensor in call.tensors]
            if call.is_custom and context.last_kernel is not None:
                call.communicates = context.last_kernel.communicates
            for tensor, before, version in untouched:
                if _torch.version(tensor) == version and not same_bits(tensor.detach(), before):
                    site = Site(
                        call.site.module,
                        f"{function.__name__}.forward, which overwrites its input",
                        definition(function.forward) if is_custom(function) else call.applied_at,
                    )
                    self.writes.append(Write(site, storage_address(tensor), index))
        return result

    def _describe(self, context: Context, function: Any) -> Call:
        name = getattr(
            getattr(function, "__self__", None) if function.__name__ == "__get__" else function, "__name__", ""
        )
        here = context.locator.here(f"{BUILT_IN} {name}")
        site = context.locator.function_site(function) if is_custom(function) or is_extension(function) else here
        return Call(site, here.location, function, _torch.next_node_number())

    def _sight(self, tensors: list[Tensor], call: int, *, is_result: bool) -> None:
        for position, tensor in enumerate(tensors):
            if tensor.requires_grad and tensor.grad_fn is not None and is_dense(tensor):
                self.sightings.setdefault((tensor.grad_fn, tensor.output_nr), Sighting(call, is_result, position))

    def call_of(self, node: Any) -> int | None:
        """None for nodes made where function modes cannot see, as in TorchScript."""
        number = _torch.node_number(node)
        index = bisect_right(self.calls, number, key=lambda call: call.first_node) - 1
        return index if index >= 0 and number < self.calls[index].end_node else None

    def before_backward(self, loss: Tensor) -> None:
        self.root, self.rounded_away = (loss.grad_fn, loss.output_nr), current().rounded_away
        pending, seen = [loss.grad_fn], set()
        while pending:
            node = pending.pop()
            if node is None or node in seen or hasattr(node, "variable"):
                continue
            seen.add(node)
            self.nodes.append(node)
            self._listen(node)
            pending += [earlier for earlier, _ in node.next_functions]

    def _listen(self, node: Any) -> None:
        watched: list[tuple[Tensor, Tensor, bool]] = []
        self._handles.append(node.register_prehook(partial(self._before_node, node, watched)))
        self._handles.append(node.register_hook(partial(self._after_node, node, watched)))

    def close(self) -> None:
        """Hooks tie nodes into cycles that the garbage collector cannot see."""
        for handle in self._handles:
            handle.remove()

    def _before_node(
        self, node: Any, watched: list[tuple[Tensor, Tensor, bool]], grads: tuple[Tensor | None, ...]
    ) -> None:
        with _torch.unobserved():
            for position, grad in enumerate(grads):
                if grad is not None:
                    sent = self.sent.get((node, position), [])
                    unchanged = len(sent) == 1 and is_dense(grad) and torch.equal(sent[0][1], grad)
                    self.received[node, position] = sent[0][1] if unchanged else grad.clone()
            if _torch.function_of(node) is not None:
                watched += [
                    (g, self.received[node, i], True) for i, g in enumerate(grads) if g is not None and is_dense(g)
                ]
                watched += [(t, t.detach().clone(), False) for t in node.saved_tensors if t is not None and is_dense(t)]

    def _after_node(
        self, node: Any, watched: list[tuple[Tensor, Tensor, bool]], grads: tuple[Tensor | None, ...], _: Any
    ) -> None:
        with _torch.unobserved():
            for edge, grad in zip(node.next_functions, grads, strict=False):
                if grad is not None and edge[0] is not None:
                    self.sent[edge].append((node, grad.clone()))
            index = self.call_of(node)
            for tensor, before, is_gradient in watched:
                if index is not None and not same_bits(tensor.detach(), before):
                    site = self.calls[index].site
                    what = "the gradient that it receives" if is_gradient else "a saved tensor"
                    site = Site(site.module, f"{site.operation}, which overwrites {what}", site.location)
                    if is_gradient:
                        self.spoilers[node] = site
                    else:
                        self.writes.append(Write(site, storage_address(tensor), index))
            watched.clear()


def parameter_of(node: Any) -> str | None:
    return name_of(node.variable) if hasattr(node, "variable") else None


def _writes_unseen(function: Any, target: Tensor) -> bool:
    if function == SET_DATA:
        return True
    writes = writes_first_argument(function) and function not in (Tensor.requires_grad_, Tensor.detach_)
    return writes and not (target.requires_grad and torch.is_grad_enabled())
