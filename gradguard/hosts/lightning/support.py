"""The set-ups that gradguard leaves alone, because it has not been shown to be harmless in them."""

import re
from typing import Any

from gradguard.hosts.lightning import _lightning
from gradguard.hosts.support import ELSEWHERE, unsupported_model

OLDEST, TOO_NEW = (2, 6), (3, 0)
"""As in ``pyproject.toml``, which can hold only ``pytorch-lightning`` to them, and not the package ``lightning``."""


def unsupported(trainer: Any, module: Any) -> str | None:
    version = getattr(_lightning.package_of(module), "__version__", None)
    if version and not OLDEST <= tuple(map(int, re.findall(r"\d+", version)[:2])) < TOO_NEW:
        wanted = f"lightning>={OLDEST[0]}.{OLDEST[1]},<{TOO_NEW[0]}"
        return f"Lightning {version} is not supported. To check this model, install '{wanted}'."
    strategy = trainer.strategy
    tried = ("SingleDeviceStrategy", "DDPStrategy", "ModelParallelStrategy")
    untried = ("DeepSpeedStrategy", "FSDPStrategy")
    kinds = [kind.__name__ for kind in type(strategy).__mro__]
    if any(kind in untried for kind in kinds) or not any(kind in tried for kind in kinds):
        return f"{kinds[0]} is not supported yet. {ELSEWHERE}"
    plugin = type(trainer.precision_plugin).__name__
    if "TransformerEngine" in plugin:
        return f"{plugin} is not supported yet. Run a few steps at precision='bf16-mixed' to check this model."
    if _lightning.takes_iterator(module):
        return (
            "a training_step that takes dataloader_iter fetches its own batches, "
            "which cannot be fetched again. Take batch instead."
        )
    return unsupported_model([module], strategy.root_device)
