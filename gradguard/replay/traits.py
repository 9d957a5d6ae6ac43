"""What is known of one of PyTorch's operators from its schema and its name."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from gradguard import _torch
from gradguard.replay.domains import RANGES
from gradguard.tensors import tensors_in

_STATISTICS = {
    **dict.fromkeys(("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"), (3, 4)),
    **dict.fromkeys(("batch_norm_gather_stats", "batch_norm_gather_stats_with_counts"), (3, 4)),
    "batch_norm_update_stats": (1, 2),
    "_cudnn_rnn": (15,),
}
"""Arguments that these write to, though their schemas do not say so: running statistics, and the state of dropout."""


@dataclass(frozen=True, slots=True)
class Traits:
    name: str
    stem: str
    """The name without the underscore of an in-place form."""
    written: tuple[tuple[int, str], ...] = ()
    """The position and keyword of each argument that it writes its result to."""
    statistics: tuple[int, ...] = ()
    is_view: bool = False
    seeded: bool = False
    foreign: bool = False
    collective: bool = False
    asserts: bool = False
    """On a GPU, that its arguments lie in a range."""
    reads_only_shapes: bool = False
    is_pointwise: bool = False

    def targets(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
        if self.written == ((0, "self"),) and args and type(args[0]) is Tensor:
            return [args[0]]
        return tensors_in([args[i] if i < len(args) else kwargs.get(key) for i, key in self.written])

    def statistics_in(self, args: tuple[Any, ...]) -> list[Tensor]:
        if not self.statistics or (self.name.endswith("_batch_norm") and args[5:6] == (False,)):
            return []
        return tensors_in([args[i] for i in self.statistics if i < len(args)])


@cache
def traits_of(op: Any) -> Traits:
    namespace, name, written, is_view = _torch.describe_operator(op)
    is_built_in = namespace in ("aten", "prim", "prims", "profiler")
    if namespace == "c10d" and name.endswith("_"):
        written = [(0, "")]
    return Traits(
        name=name,
        stem=name.rstrip("_"),
        written=tuple(written),
        statistics=_STATISTICS.get(name, ()) if is_built_in else (),
        is_view=(is_view and name != "lift_fresh") or torch.Tag.inplace_view in op.tags,
        seeded=torch.Tag.nondeterministic_seeded in op.tags,
        foreign=not is_built_in and "c10d" not in namespace,
        collective="c10d" in namespace and not name.startswith(("wait", "_wrap")),
        asserts=namespace == "aten" and name in RANGES,
        reads_only_shapes=is_built_in and (name.endswith("_like") or name.startswith("new_")),
        is_pointwise=torch.Tag.pointwise in op.tags,
    )
