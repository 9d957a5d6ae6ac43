"""Run one call of a tape on given tensors: in a wider dtype where it can, with its branch or its draw held."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradguard import _torch
from gradguard.errors import is_out_of_memory
from gradguard.replay.domains import OF_VALUES, confined, may_assert
from gradguard.replay.transfers import is_transfer, transfer
from gradguard.step.peers import Peers, Signal
from gradguard.tape.attention.launch import FUSED, Launch, by_name
from gradguard.tape.attention.spelt import Attention, Operands
from gradguard.tape.holding import Seed
from gradguard.tape.rounding import Imitation
from gradguard.tape.rules.wide import WIDE_KERNELS
from gradguard.tape.tape import Call, flattened
from gradguard.tensors import EPSILON, map_tensors, tensors_in, widening

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
Results = list[Any]
"""As in ``Call.results``."""
_ANY_DTYPE = frozenset({"_cudnn_rnn", "_cudnn_rnn_backward"})
"""These draw from a state that is among their arguments, and so draw the same in any dtype."""
_SAVES_ON_DEMAND = frozenset({"_sparse_mm_reduce_impl"})
"""These return what their backward needs only if an argument requires a gradient."""


class Refusal(Exception):
    """The operator has no kernel for the dtype."""


def takes_wider(call: Call) -> bool:
    """A foreign operator may misread another dtype, and one that draws inside would draw otherwise."""
    return not (call.traits.foreign or (type(call.memo) is Seed and call.traits.name not in _ANY_DTYPE))


def in_dtype(dtype: torch.dtype | None, arguments: Arguments) -> Arguments:
    """With this in place of each coarser dtype among them. Their tensors are left alone."""
    wider, (args, kwargs) = widening(dtype), arguments
    args = tuple([wider.get(value, value) if type(value) is torch.dtype else value for value in args])
    return args, {key: wider.get(v, v) if type(v) is torch.dtype else v for key, v in kwargs.items()} if kwargs else {}


def run_call(
    call: Call, memo: Any, arguments: Arguments, peers: Peers, *, is_wide: bool, imitation: Imitation | None = None
) -> Results:
    """``memo`` is the call's own, or None to take the branch or the draw afresh. Written arguments are changed."""
    traits, (args, kwargs) = call.traits, arguments
    written = [*traits.targets(args, kwargs), *traits.statistics_in(args)] if call.written else []
    if call.rule is not None and memo is not None:
        result = call.rule.repeat(memo, *args, **kwargs)
        return [None, result] if written else flattened(result)
    flags: list[Tensor] = []
    if traits.name in OF_VALUES and may_assert(args):
        args, flags = confined(traits.name, args)
    try:
        result = _kernel_for(call, memo, peers, is_wide=is_wide, imitation=imitation)(*args, **kwargs)
    except (RuntimeError, NotImplementedError) as error:
        if is_wide and not (is_out_of_memory(error) or traits.collective):
            raise Refusal from error
        raise
    for flag in flags:  # a shift has left the operator's range
        result = map_tensors(partial(_spoilt, flag), result)
    outputs = flattened(result)
    return [*outputs, *[None] * (len(call.results) - len(outputs) - len(written)), *written]


def _spoilt(flag: Tensor, tensor: Tensor) -> Tensor:
    return torch.where(flag, torch.nan, tensor) if tensor.dtype in EPSILON else tensor


def _kernel_for(
    call: Call, memo: Any, peers: Peers, *, is_wide: bool, imitation: Imitation | None
) -> Callable[..., Any]:
    name = call.traits.name
    if call.traits.collective:
        return partial(_communicate, call, peers)
    if type(memo) is Launch and is_wide:
        rounded = partial(imitation.round, form=memo.dtype) if imitation else lambda tensor: tensor
        return partial(_attend if name in FUSED else _attend_backward, call, Attention(memo, rounded))
    if type(memo) is Seed:
        memo.restore()
    elif type(memo) is Launch and memo.generators is not None:
        memo.generators.restore()
    if "empty" in name and not call.traits.foreign:
        return lambda *args, **kwargs: call.op(*args, **kwargs).zero_()
    if name in _SAVES_ON_DEMAND:
        return partial(_as_in_training, call)
    return partial(_widely, call) if is_wide and name in WIDE_KERNELS and not call.written else call.op


def _as_in_training(call: Call, /, *args: Any, **kwargs: Any) -> Any:
    if any(tensor.requires_grad for tensor in tensors_in(args)):
        return call.op(*args, **kwargs)
    with torch.enable_grad():
        result = call.op(*map_tensors(lambda t: t.detach().requires_grad_(t.dtype in EPSILON), args), **kwargs)
    return map_tensors(Tensor.detach, result)


def _widely(call: Call, /, *args: Any, **kwargs: Any) -> Any:
    result = WIDE_KERNELS[call.traits.name](*args, **kwargs)
    return call.op(*args, **kwargs) if result is None else result


def _communicate(call: Call, peers: Peers, /, *args: Any, **kwargs: Any) -> Any:
    if is_transfer(call.traits):
        return transfer(peers, call.traits, args)
    peers.meet(Signal.COLLECTIVE)
    _torch.wait_for(result := call.op(*args, **kwargs))
    return result


def _attend(call: Call, attention: Attention, /, *args: Any, **kwargs: Any) -> Tensor:
    return attention.attend(Operands.of(call.op, args, kwargs))


def _attend_backward(call: Call, attention: Attention, /, *args: Any, **kwargs: Any) -> list[Tensor | None]:
    operands, out = Operands.of(call.op, args, kwargs), by_name(call.op, args, kwargs)["out"]
    with_bias = len(call.results) > 3 and call.results[3] is not None
    return attention.differentiate(args[0], out, operands, with_bias=with_bias)[: len(call.results)]
