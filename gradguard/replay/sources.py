"""Which tensors get stand-ins."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from gradguard import _torch
from gradguard.step.reach import LARGE
from gradguard.step.step import Rewinder, Step
from gradguard.tensors import EPSILON, is_plain


@dataclass(eq=False)
class Source:
    """A tensor that gets a stand-in."""

    tensor: Tensor
    name: str | None
    """Set for parameters."""
    values: Tensor
    requires_grad: bool
    written: bool = False
    """The step itself writes to it, so its stand-in must last for the whole replay."""
    rewritten: bool = False
    """The step writes to it through its address, and ``values`` are from after that."""
    stays_narrow: bool = False
    has_history: bool = False
    """It is state that an earlier step computed, which this one may overwrite in place."""
    sharded_as: torch.dtype | None = None
    """The dtype in which FSDP gathers it."""


def sources_of(step: Step, rewinder: Rewinder, sampled: Collection[str]) -> list[Source]:
    """The parameters, the batch, sharded weights, and whatever else requires a gradient."""
    sources = {}
    for name, parameter in step.parameters.items():
        earlier = rewinder.earlier_values.get(id(parameter))
        values = step.local(name) if earlier is None else earlier
        sources[id(parameter)] = Source(parameter, name, values, rewinder.required_grad(parameter), earlier is not None)
        sources[id(parameter)].stays_narrow = step.spares_unsampled and name not in sampled
    inputs = {id(tensor) for tensor in step.start.inputs}
    for tensor in step.start.reach.tensors:
        if id(tensor) in sources or tensor.dtype not in EPSILON:
            continue
        requires_grad = rewinder.required_grad(tensor)
        if _torch.is_sharded(tensor):
            sources[id(tensor)] = Source(tensor, None, _torch.local_part(tensor).detach(), False)
        elif is_plain(tensor) and (requires_grad or id(tensor) in inputs):
            values = rewinder.earlier_values.get(id(tensor), tensor.detach())
            sources[id(tensor)] = Source(tensor, None, values, requires_grad, id(tensor) in rewinder.earlier_values)
            sources[id(tensor)].has_history = (
                id(tensor) in step.start.tensors and not step.start.tensors[id(tensor)].is_leaf
            )
    for state in rewinder.private:
        sources.setdefault(
            id(state.tensor), Source(state.tensor, None, rewinder.earlier_values[id(state.tensor)], False, True)
        )
    for key, dtype in _torch.gathered_dtypes(step.start.root).items():
        if key in sources:
            sources[key].sharded_as = dtype
    return list(sources.values())


def written_buffers(written: Iterable[Tensor], known: Iterable[Source]) -> list[Source]:
    """A buffer that the step writes may come to depend on the parameters, so it is promoted too."""
    taken = {id(source.tensor) for source in known}
    whole = [tensor for tensor in written if tensor.nbytes == tensor.untyped_storage().nbytes() <= LARGE]
    return [
        Source(t, None, t.detach(), False, written=True) for t in whole if id(t) not in taken and t.dtype in EPSILON
    ]
