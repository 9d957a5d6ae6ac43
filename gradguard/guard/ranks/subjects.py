"""Give all ranks one list of tensors to check, though they hold different ones, as experts and stages are."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from gradguard.step.capture import Backprop
from gradguard.step.peers import Peers, Signal


def in_common(peers: Peers, own: Backprop, tensors: Mapping[str, Tensor]) -> Backprop:
    """The tensors that all their holders have sampled, with the gradients that the run has yet to reduce finished."""
    pending = [name for name, each in own.unreduced.items() if each.gradient is not None]
    ranks = peers.gather((list(own.gradients), tensors.keys() - own.gradients.keys(), pending))
    left_out, waiting = ({name for rank in ranks for name in rank[part]} for part in (1, 2))
    gradients = {name: own.gradients.get(name) for sampled, _, _ in ranks for name in sampled if name not in left_out}
    for name in (name for name in gradients if name in waiting):
        peers.meet(Signal.COLLECTIVE)
        if name in own.unreduced:
            with torch.no_grad():
                gradients[name] = own.unreduced[name].finish(own.unreduced[name].gradient)
    return replace(own, gradients=gradients, unreduced={})


def with_those_of_others(peers: Peers, parameters: dict[str, Tensor]) -> dict[str, Tensor]:
    """Another rank's tensor is here one without entries."""
    if peers.size == 1:
        return parameters
    like = next(iter(parameters.values()), torch.empty(0))
    names = peers.union(parameters)
    return {n: parameters[n] if n in parameters else torch.empty(0, device=like.device).requires_grad_() for n in names}
