"""What a loop's host has to know of DeepSpeed's engine, which it never imports."""

import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from gradguard.guard.patches import Patches

Work = Callable[[], None]


def _engines() -> Any:
    return sys.modules.get("deepspeed.runtime.engine")


def is_deepspeeds(thing: object) -> bool:
    return any(kind.__module__.startswith("deepspeed.runtime.") for kind in type(thing).__mro__)


def bypass(patches: Patches) -> None:
    """The engine's forward would arm its reduction. Its autocast stays."""

    def forward(original: Any, engine: Any, /, *args: Any, **kwargs: Any) -> Any:
        with _engines().autocast_if_enabled(engine):
            return engine.module(*args, **kwargs)

    if _engines() is not None:
        patches.wrap_in_this_thread(_engines().DeepSpeedEngine, "forward", forward)


def once_reduced(patches: Patches, model: nn.Module) -> Callable[[Work], None]:
    """Gives a way to put work off until ZeRO-3 has reduced its last bucket, which may follow autograd's return."""
    waiting: list[Work] | None = []

    def reduce(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        nonlocal waiting
        result, works, waiting = original(*args, **kwargs), waiting, None
        for work in works or ():
            work()
        return result

    if _engines() is None or not any(hasattr(parameter, "ds_tensor") for parameter in model.parameters()):
        waiting = None
    else:
        patches.wrap(_engines().DeepSpeedEngine, "allreduce_gradients", reduce)
    return lambda work: work() if waiting is None else waiting.append(work)
