"""While recording a backward pass, note autograd's graph: its nodes, and what flows along each edge."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from gradguard import _torch
from gradguard.replay.context import Context
from gradguard.replay.sites import BUILT_IN, definition
from gradguard.replay.standins import name_of
from gradguard.report import Site
from gradguard.tape.slots import Slots
from gradguard.tape.tape import SEED, Arrival, Edge, Flow, Kernel, Node, Tape, View
from gradguard.tensors import is_dense, plain_part, tensors_in

_BY_DESIGN = ("_DirichletBackward", "FakeQuantize", "FusedMovingAvgObs", "EmbeddingBagBackward")
"""How the names of the nodes begin whose gradient PyTorch documents as something other than the derivative."""


class GraphRecorder:
    def __init__(self, tape: Tape, context: Context, slots: Slots, *, keeps_gradients: bool) -> None:
        self._tape, self._context, self._slots, self._keeps_gradients = tape, context, slots, keeps_gradients
        self._sites: list[tuple[int, int, Site]] = []
        """The numbers of the nodes that each call has made."""
        self.rounded_away: set[int] = set()
        """Nodes of casts to 8 bits, which round a change away and pass its gradient on."""
        self.kernels: dict[int, Kernel] = {}
        self.hook: Site | None = None
        """The one that is running."""
        self._running: list[int] = []

    def call(self, function: Any, args: tuple[Any, ...], run: Callable[..., Any], kwargs: dict[str, Any]) -> Any:
        if function is Tensor.register_hook:
            site = Site(self._context.locator.here("").module, "a tensor hook", definition(args[1]))
            self._tape.hooks.setdefault(self._edge(args[0]) or "", []).append(site)
            args = args[0], partial(self._run_hook, site, args[1])
        first, result = _torch.next_node_number(), run(*args, **kwargs)
        if (end := _torch.next_node_number()) > first:
            named = function.__self__ if function.__name__ == "__get__" else function
            self._sites.append((first, end, self._context.locator.here(f"{BUILT_IN} {named.__name__}")))
            if self._context.gatherer.is_needed and any(map(_torch.is_sharded, tensors_in((args, result)))):
                self._tape.placed.update(range(first, end))
        return result

    def _run_hook(self, site: Site, hook: Callable[..., Any], gradient: Tensor) -> Any:
        outer, self.hook = self.hook, site
        try:
            return hook(gradient)
        finally:
            self.hook = outer

    def sight(self, tensor: Tensor, view: View) -> None:
        if is_dense(_torch.local_part(tensor)) and (edge := self._edge(tensor)) is not None:
            self._tape.edges.setdefault(edge, view if view.cut is None else replace(view, cut=None))

    def _edge(self, tensor: Tensor) -> Edge | None:
        node = tensor.grad_fn
        return name_of(tensor) if node is None else (_torch.node_number(node), tensor.output_nr)

    def before_backward(self, loss: Tensor, cotangent: Tensor, leaves: dict[str, Tensor]) -> None:
        self.sight(loss, self._slots.read(loss)[0])
        if (root := self._edge(loss)) is not None:
            self._tape.steps.append(Flow(root, self._slots.read(cotangent)[0], SEED))
        pending: list[Any] = [loss.grad_fn]
        while pending:
            node = pending.pop()
            if node is not None and not hasattr(node, "variable") and _torch.node_number(node) not in self._tape.nodes:
                self._listen(node)
                pending += [earlier for earlier, _ in node.next_functions]
        for name, leaf in leaves.items():
            if leaf.requires_grad and not self._keeps_gradients:
                self._context.hooks.enter_context(leaf.register_post_accumulate_grad_hook(partial(self.arrive, name)))

    def _listen(self, node: Any) -> None:
        number, name, function = _torch.node_number(node), node.name(), _torch.function_of(node)
        edges = [_edge_to(*pair) for pair in node.next_functions]
        is_pytorchs = function is None or function.__module__.startswith("torch.")
        by_design = is_pytorchs and (name.startswith(_BY_DESIGN) or number in self.rounded_away)
        kernel = self.kernels.get(number)
        self._tape.nodes[number] = Node(
            name, kernel.site if kernel else self._site_of(number), edges, kernel, by_design
        )
        self._context.hooks.enter_context(node.register_prehook(partial(self._before_node, number)))
        self._context.hooks.enter_context(node.register_hook(partial(self._after_node, number)))

    def _site_of(self, number: int) -> Site | None:
        index = bisect_right(self._sites, number, key=lambda made: made[0]) - 1
        return self._sites[index][2] if index >= 0 and number < self._sites[index][1] else None

    def _before_node(self, number: int, gradients: tuple[Tensor | None, ...]) -> None:
        node = self._tape.nodes[number]
        self._running.append(number)
        with _torch.unobserved():
            for position, gradient in enumerate(gradients):
                if gradient is not None:
                    self._flow((number, position), gradient, None)
                    if (node.kernel or node.by_design) and is_dense(gradient):
                        node.arriving[position] = self._tape.projection(gradient.detach()).float()

    def _after_node(self, number: int, gradients: tuple[Tensor | None, ...], received: Any) -> None:
        self._running.pop()
        with _torch.unobserved():
            for edge, gradient in zip(self._tape.nodes[number].edges, gradients, strict=False):
                if gradient is not None and edge is not None:
                    self._flow(edge, gradient, number)

    def _flow(self, edge: Edge, gradient: Tensor, sender: int | None) -> None:
        view, value = self._slots.read(gradient)[0], self._tape.edges.get(edge)
        self._tape.steps.append(Flow(edge, view, sender))
        shapes = {each.layout and each.layout.shape for each in (view, value or view)}
        if len(shapes) > 1 and _torch.is_sharded(gradient):  # it is placed otherwise than its value
            del self._tape.edges[edge]

    def arrive(self, name: str, leaf: Tensor) -> None:
        with _torch.unobserved():
            if leaf.grad is not None:
                inside = self._running[0] if self._running else None
                self._tape.steps.append(Arrival(name, self._slots.read(plain_part(leaf.grad))[0], inside))
                leaf.grad = leaf.grad if self._keeps_gradients else None


def _edge_to(node: Any, position: int) -> Edge | None:
    if node is None:
        return None
    return name_of(node.variable) if hasattr(node, "variable") else (_torch.node_number(node), position)
