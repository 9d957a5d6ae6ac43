"""Which tensors get stand-ins."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from gradguard import _torch
from gradguard.parallel.shards import Shard, shards_in
from gradguard.step.step import Rewinder, Step
from gradguard.tensors import EPSILON, is_plain


@dataclass(eq=False, frozen=True)
class Source:
    """A tensor that gets a stand-in."""

    tensor: Tensor
    name: str | None
    """Set for parameters."""
    values: Tensor
    requires_grad: bool
    history: Any = None
    """Its autograd node, if it was computed before the step. No replay may enter that graph."""
    shard: Shard | None = None


def sources_of(step: Step, rewinder: Rewinder) -> list[Source]:
    """The parameters, the batch, sharded weights, and whatever else requires a gradient."""
    sources, shards, earlier = {}, shards_in(step.start.root), rewinder.earlier_values
    for name, tensor in step.parameters.items():
        values = earlier[id(tensor)] if id(tensor) in earlier and id(tensor) not in shards else step.local(name)
        sources[id(tensor)] = Source(tensor, name, values, rewinder.required_grad(tensor), shard=shards.get(id(tensor)))
    for key in shards.keys() - sources.keys():
        frozen = shards[key].parameter
        sources[key] = Source(frozen, None, _torch.local_part(frozen).detach(), False, shard=shards[key])
    inputs = {id(tensor) for tensor in step.start.inputs}
    for tensor in step.start.reach.tensors:
        if (key := id(tensor)) in sources or tensor.dtype not in EPSILON:
            continue
        requires_grad = rewinder.required_grad(tensor)
        if is_plain(tensor) and (requires_grad or key in inputs):
            history = step.start.tensors[key].node if key in step.start.tensors else None
            sources[key] = Source(tensor, None, earlier.get(key, tensor.detach()), requires_grad, history)
    for state in rewinder.private:
        sources.setdefault(id(state.tensor), Source(state.tensor, None, earlier[id(state.tensor)], False))
    return list(sources.values())
