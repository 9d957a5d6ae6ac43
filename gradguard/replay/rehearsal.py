"""Make the gradient under test where no real backward pass has: outside training, or for a loss of the user's."""

from collections.abc import Collection

from torch import Tensor

from gradguard import _torch
from gradguard.replay.plan import Plan
from gradguard.replay.replay import Outcome, Replay
from gradguard.step.capture import Backprop


def run_as_written(replay: Replay) -> Outcome:
    """One forward and backward as the user would run them, but on stand-ins and with every write undone."""
    outcome = replay.record_backward()
    if replay.peers.any(replay.recording.compiled):
        return replay.run_compiled(Plan(backward=True))
    if replay.peers.any(bool(replay.recording.checkpoints)):
        return replay.run_unrecorded(Plan(backward=True, recomputed=lambda site: True))
    return outcome


def rehearse(replay: Replay, names: Collection[str]) -> Backprop:
    outcome = run_as_written(replay)
    gradients = {name: outcome.gradients[name] for name in names}
    hooked = {
        name: _through_hooks(replay.step.parameters[name], gradient)
        for name, gradient in gradients.items()
        if gradient is not None and _torch.tensor_hooks(replay.step.parameters[name])
    }
    return Backprop(outcome.loss, gradients, hooked=hooked)


def _through_hooks(parameter: Tensor, gradient: Tensor) -> Tensor:
    gradient = gradient.clone()
    for hook in _torch.tensor_hooks(parameter).values():
        changed = hook(gradient)
        gradient = gradient if changed is None else changed
    return gradient
