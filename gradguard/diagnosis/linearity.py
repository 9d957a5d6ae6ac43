"""Try a backward on a few upstream gradients: it must be linear in them, and repeatable."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from gradguard import _torch
from gradguard.constants import AGREEMENT, DRIFT, MARGIN
from gradguard.errors import Abort
from gradguard.methods.graph import Call, is_dense
from gradguard.replay.plan import Observer, Plan
from gradguard.replay.replay import Replay, ReplayError
from gradguard.tensors import real_entries, tensors_in


def linearity_faults(backward: Callable[[float], list[Tensor]], tolerance: float = 0.0) -> list[str]:
    """Any backward is a linear function of the upstream gradient. ``backward(k)`` runs one on ``k`` times that."""

    def differ(first: list[Tensor], second: list[Tensor]) -> bool:
        return any(
            (a - b).norm() > max(tolerance, AGREEMENT) * (a.norm() + b.norm())
            for a, b in zip(first, second, strict=True)
        )

    once, again, zero = backward(1), backward(1), backward(0)
    if differ(once, again):
        return ["gives two different answers when it runs twice"]
    faults = ["returns something for a zero upstream gradient"] if any(bool(t.abs().sum() > 0) for t in zero) else []
    if any(differ([k * t for t in once], backward(k)) for k in (-2, DRIFT * MARGIN)):
        faults.append("does not scale with the upstream gradient")
    return faults


class _Interrogation(Observer):
    """Stops a replay at one call of a custom ``Function``, and tries its backward on a few upstream gradients."""

    def __init__(self, function: Any, turn: int, tolerance: float) -> None:
        self._name, self._turn, self._tolerance = function.__name__, turn, tolerance
        self.faults: list[str] = []

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], run: Callable[[], Any]) -> Any:
        result = run()
        self._turn -= function.__name__ == self._name
        if self._turn >= 0:
            return result
        inputs, outputs = (
            [t for t in tensors_in(x) if t.requires_grad and is_dense(t)] for x in ((args, kwargs), result)
        )
        generator = torch.Generator().manual_seed(0)
        with _torch.unobserved():
            upstream = [torch.randn(out.shape, generator=generator, device="cpu").to(out) / 64 for out in outputs]

        def backward(factor: float) -> list[Tensor]:
            cotangents = [factor * tensor for tensor in upstream]
            found = torch.autograd.grad(outputs, inputs, cotangents, retain_graph=True, materialize_grads=True)
            return [real_entries(tensor).clone() for tensor in found]

        self.faults = linearity_faults(backward, self._tolerance)
        raise Abort("seen enough")


def interrogate(replay: Replay, calls: list[Call], call: Call) -> list[str]:
    earlier = calls[: next(i for i, other in enumerate(calls) if other is call)]
    turn = sum(other.function.__name__ == call.function.__name__ for other in earlier)
    observer = _Interrogation(call.function, turn, MARGIN * replay.recording.epsilon)
    with suppress(ReplayError):
        replay.run_unrecorded(Plan(keep_graph=True, observer=observer))
    return [f"{call.site.operation} {fault}." for fault in observer.faults]
