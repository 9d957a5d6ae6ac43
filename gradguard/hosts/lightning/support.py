"""The set-ups that gradguard leaves alone, because it has not been shown to be harmless in them."""

from typing import Any

from gradguard import _torch
from gradguard.hosts.lightning import _lightning


def unsupported(trainer: Any, module: Any) -> str | None:
    strategy = trainer.strategy
    tried = ("SingleDeviceStrategy", "DDPStrategy", "ModelParallelStrategy")
    untried = ("DeepSpeedStrategy", "FSDPStrategy")
    kinds = [kind.__name__ for kind in type(strategy).__mro__]
    if any(kind in untried for kind in kinds) or not any(kind in tried for kind in kinds):
        return (
            f"{kinds[0]} is not supported yet. Run a few steps on one device, "
            "or with DDP or FSDP2, to check this model."
        )
    if strategy.root_device.type == "xla":
        return "XLA is not supported. Run a few steps on a CPU or a GPU to check this model."
    plugin = type(trainer.precision_plugin).__name__
    if "TransformerEngine" in plugin:
        return f"{plugin} is not supported yet. Run a few steps at precision='bf16-mixed' to check this model."
    if _lightning.takes_iterator(module):
        return (
            "a training_step that takes dataloader_iter fetches its own batches, "
            "which cannot be fetched again. Take batch instead."
        )
    if not all(_is_row_sharded(p, trainer.world_size) for p in module.parameters() if _torch.is_sharded(p)):
        return (
            "tensor parallelism and hybrid sharding are not supported yet. "
            "Run a few steps with fully_shard alone to check this model."
        )
    return None


def _is_row_sharded(parameter: Any, ranks: int) -> bool:
    placements = parameter.placements
    return len(placements) == 1 and placements[0].is_shard(0) and parameter.device_mesh.size() == ranks
