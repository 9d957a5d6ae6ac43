"""The set-ups that gradguard leaves alone, because it has not been shown to be harmless in them."""

from typing import Any

from gradguard.hosts.lightning import _lightning
from gradguard.hosts.support import ELSEWHERE, unsupported_model


def unsupported(trainer: Any, module: Any) -> str | None:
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
    return unsupported_model([module], strategy.root_device, trainer.world_size)
