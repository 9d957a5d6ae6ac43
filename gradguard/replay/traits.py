"""What a replay needs to know about one of PyTorch's operators."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from gradguard import _torch
from gradguard.replay.always_held import ALWAYS_HELD
from gradguard.replay.attention.launch import FUSED
from gradguard.replay.branches import BRANCHES, Rule
from gradguard.replay.domains import RANGES
from gradguard.replay.wide_kernels import WIDE_KERNELS
from gradguard.tensors import tensors_in

_BATCH_NORMS = frozenset({"native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"})


@dataclass(frozen=True, slots=True)
class Traits:
    name: str
    stem: str
    """The name without the underscore of an in-place form."""
    written: list[tuple[int, str]]
    is_view: bool
    rule: Rule | None
    is_branch: bool
    seeded: bool
    foreign: bool
    collective: bool
    asserts: bool
    """On a GPU, that its arguments lie in a range."""
    needs_attention: bool
    reads_only_shapes: bool
    touches_values: bool
    """False for operators that only allocate, or change a tensor's shape."""

    def targets(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
        return tensors_in([args[i] if i < len(args) else kwargs.get(key) for i, key in self.written])

    def statistics(self, args: tuple[Any, ...]) -> list[Tensor]:
        """The running statistics that a batch norm writes to, though its schema does not say so."""
        return tensors_in(args[3:5]) if self.name in _BATCH_NORMS and args[5] else []


@cache
def traits_of(op: Any) -> Traits:
    namespace, name, written, is_view = _torch.describe_operator(op)
    stem, writes_elsewhere = name.rstrip("_"), any(position > 0 for position, _ in written)
    rule = None if writes_elsewhere or namespace != "aten" else BRANCHES.get(stem) or ALWAYS_HELD.get(stem)
    seeded = torch.Tag.nondeterministic_seeded in op.tags
    return Traits(
        name=name,
        stem=stem,
        written=written,
        is_view=is_view and name != "lift_fresh",
        rule=rule,
        is_branch=stem in BRANCHES,
        seeded=seeded,
        needs_attention=bool(rule) or seeded or namespace != "aten" or name in (*WIDE_KERNELS, *FUSED, "lift_fresh"),
        asserts=namespace == "aten" and name in RANGES,
        foreign=namespace not in ("aten", "prim", "profiler") and "c10d" not in namespace,
        collective="c10d" in namespace and not name.startswith(("wait", "_wrap")),
        reads_only_shapes=name.endswith("_like") or name.startswith("new_"),
        touches_values="empty" not in name and torch.Tag.inplace_view not in op.tags,
    )
