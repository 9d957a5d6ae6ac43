"""Operators that draw inside, where no rule can hold the draw. A replay that draws otherwise is another function."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from gradguard.constants import COARSE_TOLERANCE
from gradguard.errors import Abort
from gradguard.replay.context import Context
from gradguard.replay.kernels import run_kernel
from gradguard.replay.plan import Run
from gradguard.step.generators import GlobalGenerators
from gradguard.step.recurrent import KERNELS

RECURRENT = frozenset({torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu})
ENTRIES_COMPARED = 4096


class OtherDraws(Abort):
    def __init__(self, operator: str) -> None:
        super().__init__(f"{operator} draws other random numbers than the real step did")


def run_seeded(context: Context, name: str, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Held draws are skipped, so the generators have to be put where they were."""
    cursor, key = context.native, (context.scope, func)
    recorded = None if cursor.recording else cursor.take(key)
    generators, sample = recorded or (GlobalGenerators(context.devices, host=False), None)
    generators.restore()
    own_state = args[-1] if name in KERNELS else None
    if own_state is not None:
        context.journal.before_write(own_state)
    result = func(*args, **kwargs)
    if cursor.recording:
        cursor.put(key, (generators, None if own_state is None else _sample(result[0])))
    elif recorded is None and (own_state is not None or not generators.is_current()):
        raise OtherDraws(name)
    elif sample is not None and context.plan.shift is None and context.imitation is None:
        bound = max(COARSE_TOLERANCE, context.recording.epsilon**0.5) * sample.norm()
        context.objections.add((_sample(result[0]) - sample).norm() > bound, str(OtherDraws(name)))
    return result


def _sample(output: Tensor) -> Tensor:
    return output.flatten()[:ENTRIES_COMPARED].to(torch.float32, copy=True)


def run_recurrent(context: Context, func: Any, run: Run, /, *args: Any, **kwargs: Any) -> Any:
    with _without_cudnn(not context.native.recording and context.recording.outline.isdisjoint(KERNELS)):
        return run_kernel(context, func, run, *args, **kwargs)


@contextmanager
def _without_cudnn(applies: bool) -> Iterator[None]:
    """If it declined the real step's dtype, it must not take a wider one and draw masks of its own."""
    enabled = torch.backends.cudnn.enabled
    torch.backends.cudnn.enabled = enabled and not applies
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = enabled
