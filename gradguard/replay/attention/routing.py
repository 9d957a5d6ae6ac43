"""Send each call of ``scaled_dot_product_attention`` to the form that this replay needs."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from gradguard import _patches, _torch
from gradguard.constants import AGREEMENT, HUGE
from gradguard.replay.attention.launch import Launch
from gradguard.replay.attention.spelt import Attention, Spelt
from gradguard.replay.context import Context
from gradguard.replay.formats import epsilon, product_format
from gradguard.replay.kernels import run_kernel
from gradguard.replay.plan import Run
from gradguard.replay.tape import Provided
from gradguard.tensors import EPSILON

ATTENTION = F.scaled_dot_product_attention
ROWS_COMPARED = 8


class _Arguments(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Tensor | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False

    def operands(self, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        query, key, value = (tensor.to(dtype) for tensor in self[:3])
        if self.enable_gqa:
            key, value = (t.repeat_interleave(query.shape[-3] // t.shape[-3], -3) for t in (key, value))
        bias = self.attn_mask
        return query, key, value, bias if bias is None or bias.dtype == torch.bool else bias.to(dtype)


def attend(context: Context, run: Run, /, *args: Any, **kwargs: Any) -> Any:
    return run_kernel(context, ATTENTION, partial(_route, context, run), *args, **kwargs)


@contextmanager
def intercepting_inner_attention(context: Context) -> Iterator[None]:
    """A function mode sees ``multi_head_attention_forward``, and none of the calls inside it."""
    previous = F.scaled_dot_product_attention

    def attention(*args: Any, **kwargs: Any) -> Any:
        inner = is_ours() and not (_torch.bypassed_function_modes() or context.in_native_kernel)
        return attend(context, previous, *args, **kwargs) if inner else previous(*args, **kwargs)

    with _patches.marking_thread("attention") as is_ours:
        F.scaled_dot_product_attention = attention
        try:
            yield
        finally:
            F.scaled_dot_product_attention = previous


def _route(context: Context, run: Run, /, *args: Any, **kwargs: Any) -> Any:
    call, plan, key = _Arguments(*args, **kwargs), context.plan, (context.scope, "attention")
    if context.in_native_kernel or _torch.inside_functorch():
        return run(*args, **kwargs)
    if context.native.recording:
        context.launch = None
        result = run(*args, **kwargs)
        with _torch.unobserved(), torch.no_grad():
            context.native.put(key, _recorded(context, call, result))
            context.native.put(key, _whole_rows_masked(call) if context.launch and plan.backward else None)
        return result
    launch, swallows = context.native.take(key), context.native.take(key)
    if launch is not None and (plan.propagated or (plan.dtype and not call.query.is_cpu)):
        return _spelt_out(context, call, launch, swallows=bool(swallows))
    if launch is None and call.dropout_p and plan.dtype and not call.query.is_nested:
        with sdpa_kernel(SDPBackend.MATH):  # whose mask is held. Another dtype might get a fused kernel.
            return run(*args, **kwargs)
    return run(*args, **kwargs)


def _recorded(context: Context, call: _Arguments, result: Tensor) -> Launch | Provided | None:
    """A kernel that draws is spelt out only if that gives the last rows of its own result."""
    launch = context.launch
    if launch is None or launch.dropout >= 1:
        return None
    launch.order = tuple(sorted(range(result.dim()), key=result.stride().__getitem__, reverse=True))
    if not launch.dropout:
        return launch
    first_row = max(0, result.shape[-2] - ROWS_COMPARED)
    with _unwatched(context, result.device):
        spelt = _attention(context, call, launch).attend(*call.operands(torch.float32), first_row)
    rounding = max(AGREEMENT, EPSILON[launch.dtype], epsilon(product_format(result.device, "matmul")))
    return Provided((spelt - result[..., first_row:, :]).norm() <= 2 * rounding * spelt.norm(), launch)


def _whole_rows_masked(call: _Arguments) -> Provided | None:
    if call.attn_mask is None or call.attn_mask.dtype == torch.bool or call.query.is_cpu:
        return None
    highest = call.attn_mask.amax(-1).float()
    return Provided((highest.isfinite() & (highest < -HUGE)).any(), True)


def _spelt_out(context: Context, call: _Arguments, launch: Launch, *, swallows: bool) -> Tensor:
    with _unwatched(context, call.query.device):
        operands = call.operands(context.plan.dtype or call.query.dtype)
        if swallows:
            context.rounded_away.add(_torch.next_node_number())
        out: Tensor = Spelt.apply(_attention(context, call, launch), *operands)
        return out.permute(launch.order).contiguous().movedim(tuple(range(out.dim())), launch.order)


def _attention(context: Context, call: _Arguments, launch: Launch) -> Attention:
    imitation, scale = context.imitation, call.query.shape[-1] ** -0.5 if call.scale is None else call.scale
    rounded = partial(imitation.round, form=launch.dtype) if imitation else lambda tensor: tensor
    return Attention(launch, call.is_causal, scale, rounded, partial(_unwatched, context, call.query.device))


@contextmanager
def _unwatched(context: Context, device: torch.device) -> Iterator[None]:
    with context.native_kernel(), torch.autocast(device.type, enabled=False):
        yield
