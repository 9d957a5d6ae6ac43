"""Plain access to the private names of ``torch.distributed`` and of DeepSpeed."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


def _c10d() -> Any:
    return torch.distributed.distributed_c10d


def default_store() -> Any:
    return _c10d()._get_default_store()


def collective_timeout() -> float:
    """The shortest of the run's groups, in seconds."""
    limits = []
    for group in _c10d()._world.pg_map:
        for device in group._device_types:
            with suppress(AttributeError):  # not every backend has options
                limits.append(group._get_backend(device).options._timeout.total_seconds())
    return float(min(limits, default=600))


def collectives_so_far() -> int:
    groups = _c10d()._world.pg_map if torch.distributed.is_available() else ()
    return sum(group._get_sequence_number_for_group() for group in groups if group.name() in ("gloo", "nccl"))


def join_count() -> tuple[type, str]:
    """The method that a rank calls once it has run out of data, until it says that none is left."""
    from torch.distributed.algorithms.join import Join

    return Join, "_get_num_nonjoined_procs"


@contextmanager
def plain_collectives(device: torch.device) -> Iterator[None]:
    """Functional collectives give plain tensors, and no error leaves a batch of collectives open."""
    functional: Any = sys.modules.get("torch.distributed._functional_collectives")
    batches = _c10d()._world.pg_coalesce_state
    were_open, wrap = set(batches), functional and functional._maybe_wrap_tensor
    try:
        if functional:
            functional._maybe_wrap_tensor = lambda tensor: functional.wait_tensor(tensor)
        yield
    finally:
        if functional:
            functional._maybe_wrap_tensor = wrap
        for group in set(batches) - were_open:
            del batches[group]
            with suppress(RuntimeError):  # the backend was not told of it
                group._end_coalescing(device)


def is_faking() -> bool:
    """A ``DTensor`` works out the shapes of a result on fake tensors."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def fsdp_groups(module: Any) -> list[Any]:
    if not hasattr(module, "_get_fsdp_state"):
        return []
    state = module._get_fsdp_state()
    return list(getattr(state, "_fsdp_param_groups", None) or filter(None, [state._fsdp_param_group]))


def gathered_parameter(parameter: Any) -> Any:
    """Of an ``FSDPParam``: what a module holds between gathering and resharding."""
    return getattr(parameter, "_unsharded_param", None)


def gathered_form(parameter: Any) -> tuple[torch.Size, Any]:
    """Its local shape, and its ``DTensorSpec`` if it is split further."""
    spec = getattr(parameter, "_unsharded_dtensor_spec", None) or getattr(parameter, "_tp_spec", None)
    return parameter._orig_size, spec


def partly_reduced(group: Any) -> Tensor | None:
    """Under hybrid sharding, the gradients that have been scattered and not yet added up over the replicas."""
    return group._partial_reduce_output  # type: ignore[no-any-return]


def zero_partition(parameter: Any) -> Tensor:
    """ZeRO-3's part of the averaged gradient."""
    parts = parameter._z3_optimizer._DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition
    return parts[parameter.ds_id]  # type: ignore[no-any-return]


def zero_passes(parameter: Any) -> int:
    """How many backward passes ZeRO-3 has reduced since its last update."""
    optimizer = getattr(parameter, "_z3_optimizer", None)
    return int(optimizer.micro_step_id + getattr(optimizer, "_epilogue_ran_this_backward", 0)) if optimizer else 0


def drop_sharding_hooks(module: Any) -> None:
    """Stop FSDP2 and DeepSpeed from gathering ``module``'s weights, and keep FSDP2's casts.

    The caller restores the hook dictionaries.
    """
    for hooks in (module._forward_pre_hooks, module._forward_hooks, module._backward_hooks):
        for key in [key for key, hook in hooks.items() if _is_deepspeeds(hook)]:
            del hooks[key]
    if hasattr(module, "_get_fsdp_state"):
        state = module._get_fsdp_state()
        for handle in (state._pre_forward_hook_handle, state._post_forward_hook_handle):
            handle.remove()
        policy = state._mp_policy
        cast_inputs = partial(_cast_floats, policy.param_dtype if policy.cast_forward_inputs else None)
        module.register_forward_pre_hook(lambda _, *arguments: cast_inputs(arguments), prepend=True, with_kwargs=True)
        module.register_forward_hook(lambda _, args, output: _cast_floats(policy.output_dtype, output))


def _is_deepspeeds(hook: nn.Module) -> bool:
    return (getattr(hook, "__module__", None) or "").startswith(("deepspeed.runtime.", "deepspeed.utils."))


def _cast_floats(dtype: torch.dtype | None, value: Any) -> Any:
    from torch.distributed.utils import _apply_to_tensors

    return value if dtype is None else _apply_to_tensors(lambda t: t.to(dtype) if t.is_floating_point() else t, value)
