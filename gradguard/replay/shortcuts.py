"""Take the operator mode off the path of calls that need nothing from it, where it costs more than they do."""

from typing import Any

import torch
from torch import Tensor, nn

from gradguard import _torch
from gradguard.replay.context import Context
from gradguard.replay.cuts import writes_first_argument
from gradguard.replay.plan import Run
from gradguard.replay.promotion import NEEDS_GRAD
from gradguard.tensors import storage_address, tensors_in

_CASTS = frozenset({Tensor.to, Tensor.float, Tensor.type, Tensor.type_as})
"""A cast to float32 runs no operator in the recording, and would round in a wider replay."""


def learning(context: Context, func: Any, run: Run, /, *args: Any, **kwargs: Any) -> Any:
    """Note whether every call of ``func`` is plain: nothing in it is held, promoted or journalled."""
    recording = context.recording
    before = recording.operators, recording.attended, len(context.journal.written)
    result = run(*args, **kwargs)
    if recording.plain.get(func, True):
        unattended = (
            recording.operators > before[0] and (recording.attended, len(context.journal.written)) == before[1:]
        )
        writes = writes_first_argument(func) or "out" in kwargs or kwargs.get("inplace")
        casts = func in _CASTS or any(isinstance(arg, torch.dtype) for arg in (*args, *kwargs.values()))
        recording.plain[func] = unattended and not (writes or casts or func in NEEDS_GRAD)
    return result


def directly(context: Context, run: Run, /, *args: Any, **kwargs: Any) -> Any:
    inputs = tensors_in((args, kwargs))
    if not inputs or not all(type(t) in (Tensor, nn.Parameter) and t.dtype == context.plan.dtype for t in inputs):
        return run(*args, **kwargs)
    with _torch.without_dispatch_modes():
        result = run(*args, **kwargs)
    earlier = set(map(storage_address, inputs))
    for out in tensors_in(result):
        if (address := storage_address(out)) not in earlier:
            context.journal.fresh.add(address)
            context.headroom.spend(out)
    return result
