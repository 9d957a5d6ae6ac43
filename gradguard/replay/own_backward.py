"""Make the gradient under test where no real backward pass has: outside training, or for a loss of the user's."""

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


def own_backward(replay: Replay) -> Backprop:
    outcome, parameters = run_as_written(replay), replay.step.parameters
    hooked = {name: _through_hooks(parameters[name], g) for name, g in outcome.gradients.items() if g is not None}
    return Backprop(outcome.loss, outcome.gradients, hooked={name: stages for name, stages in hooked.items() if stages})


def _through_hooks(parameter: Tensor, gradient: Tensor) -> list[Tensor | None]:
    stages: list[Tensor | None] = []
    for hook in _torch.tensor_hooks(parameter).values():
        changed = hook(gradient := gradient.clone())
        stages.append(gradient := gradient if changed is None else changed)
    return stages
