"""Plain access to private PyTorch names. ``tests/test_private_names.py`` fails when one moves."""

import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.nn.modules import _functions
from torch.utils import _python_dispatch, _pytree

ModuleHookFunction = _functions.BackwardHookFunction
SyncBatchNormFunction = _functions.SyncBatchNorm
without_function_modes = torch._C.DisableTorchFunction
running_frames = sys._current_frames
with_function_modes = torch._C._EnableTorchFunction
flatten = _pytree.tree_flatten
unflatten = _pytree.tree_unflatten
SET_GRAD_ENABLED = torch._C._set_grad_enabled
FLATTEN_RNN_WEIGHTS = torch._cudnn_rnn_flatten_weight


class DispatchMode(_python_dispatch.TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # replays already run eagerly, and the wrapper costs more than most operators


class without_dispatch_modes:
    """Takes the modes off their stack. Switching dispatch off would hand a wrapper subclass, which has no memory of
    its own, to a kernel that reads it."""

    def __enter__(self) -> None:
        self._modes = [torch._C._pop_torch_dispatch_stack(None) for _ in range(torch._C._len_torch_dispatch_stack())]

    def __exit__(self, *exception: Any) -> None:
        while self._modes:
            torch._C._push_on_torch_dispatch_stack(self._modes.pop())


class unobserved(without_dispatch_modes):
    """Hide our own tensor work from the modes that watch a replay."""

    def __enter__(self) -> None:
        self._functions = torch._C.DisableTorchFunction()
        self._functions.__enter__()
        super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        super().__exit__()
        self._functions.__exit__(*exception)


negative_view, is_lazy_zero, is_view = torch._neg_view, Tensor._is_zerotensor, Tensor._is_view


def bypassed_function_modes() -> bool:
    """Whether the running operator was called from C++. A call from Python takes the modes off their stack."""
    return torch._C._len_torch_function_stack() > 0


def version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def set_version(tensor: Tensor, value: int) -> None:
    """Rewind the counter by which a live graph notices that a saved tensor was written."""
    if version(tensor) != value:
        torch._C._autograd._unsafe_set_version_counter((tensor,), (value,))


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that this is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def next_node_number() -> int:
    return int(torch._C._autograd._get_sequence_nr())


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def lasting_origin(tensor: Tensor) -> Any:
    """Its node, or itself if it has none. In PyTorch 2.8 only a later node keeps a custom one alive."""
    if function_of(tensor.grad_fn) is None:
        return tensor.grad_fn or tensor
    with unobserved(), torch.enable_grad():
        return (tensor.view_as(tensor) if tensor.layout == torch.strided else tensor.clone()).grad_fn


def running_node() -> Any:
    """The autograd node whose backward is running, or None in a forward pass."""
    return torch._C._current_autograd_node()


def function_of(node: Any) -> type | None:
    """The custom ``Function`` that made ``node``, if one did."""
    return getattr(node, "_forward_cls", None)


def inside_functorch() -> bool:
    return bool(torch._C._are_functorch_transforms_active())


def run_backward(loss: Tensor, cotangent: Tensor, leaves: Sequence[Tensor]) -> None:
    """``loss.backward(inputs=leaves)``, except that function modes stay active inside custom backwards."""
    torch.autograd.graph._engine_run_backward(
        (loss,), (cotangent,), False, False, tuple(leaves), allow_unreachable=True, accumulate_grad=True
    )


def gradients_of(outputs: Sequence[Tensor], cotangents: Sequence[Tensor], leaves: Sequence[Tensor]) -> Sequence[Any]:
    """``torch.autograd.grad`` in the same way. It keeps the graph."""
    with with_function_modes():
        return torch.autograd.graph._engine_run_backward(
            tuple(outputs), tuple(cotangents), True, False, tuple(leaves), allow_unreachable=True, accumulate_grad=False
        )


def parameter_slots(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def tensor_hooks(tensor: Tensor) -> dict[int, Callable[..., Any]]:
    return tensor._backward_hooks or {}


def post_accumulate_hooks(tensor: Tensor) -> dict[int, Callable[..., Any]]:
    return getattr(tensor, "_post_accumulate_grad_hooks", None) or {}


def module_backward_hooks(module: nn.Module) -> list[dict[int, Callable[..., Any]]]:
    return [module._backward_hooks, module._backward_pre_hooks]


def describe_operator(op: Any) -> tuple[str, str, list[tuple[int, str]], bool]:
    """Namespace, name, the arguments written to (position, keyword) and whether the result is a view."""
    schema = op._schema
    namespace, name = schema.name.split("::")
    written = [(i, a.name) for i, a in enumerate(schema.arguments) if a.alias_info and a.alias_info.is_write]
    return namespace, name, written, any(r.alias_info and not r.alias_info.is_write for r in schema.returns)


def argument_names(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def softmax_or_zeros(scores: Tensor) -> Tensor:
    """Along the last dimension. A row that is all masked gets zeros."""
    return torch._safe_softmax(scores, -1)


def each_norm(tensors: list[Tensor]) -> Sequence[Tensor]:
    return torch._foreach_norm(tensors)


def local_values(tensor: Tensor) -> Tensor:
    """The entries that this process stores, also of a sparse gradient, which arrives uncoalesced."""
    tensor = tensor if type(tensor) is Tensor else local_part(tensor)
    return tensor._values() if tensor.is_sparse else tensor


def segment_reduce_backward(grad: Tensor, result: Tensor, data: Tensor, reduce: str, **segments: Any) -> Tensor:
    return torch.ops.aten._segment_reduce_backward(grad, result, data, reduce, **segments)  # type: ignore[no-any-return]


def gamma_slope(concentration: Tensor, sample: Tensor) -> Tensor:
    return torch._standard_gamma_grad(concentration, sample)


def matmul_precision(device: torch.device, kind: str) -> str:
    """``"ieee"``, ``"tf32"`` or ``"bf16"``: how float32 products of ``kind`` (matmul, conv, rnn) are rounded."""
    backend = {"cuda": "cuda", "cpu": "mkldnn"}.get(device.type)
    if backend and hasattr(torch._C, "_get_fp32_precision_getter"):
        return str(torch._C._get_fp32_precision_getter(backend, kind))
    if backend == "cuda":  # PyTorch 2.8 has only the older switches
        return (
            "tf32" if (torch.backends.cuda.matmul if kind == "matmul" else torch.backends.cudnn).allow_tf32 else "ieee"
        )
    if backend:
        return "bf16" if kind == "matmul" and torch.get_float32_matmul_precision() == "medium" else "ieee"
    return "ieee" if device.type == "mps" or torch.get_float32_matmul_precision() == "highest" else "tf32"


def is_compile_wrapper(frame: FrameType) -> bool:
    """Whether ``frame`` is the door into a ``torch.compile`` region, which is there even when running eagerly."""
    return frame.f_code.co_name == "compile_wrapper" and frame.f_code.co_filename.endswith("eval_frame.py")


def is_higher_order(function: Any) -> bool:
    return isinstance(function, torch._ops.HigherOrderOperator)


def flex_attention_in_operators(*args: Any, **kwargs: Any) -> Any:
    """PyTorch's own unfused form."""
    return sys.modules["torch._higher_order_ops.flex_attention"].math_attention(*args, **kwargs)


def wait_for(result: Any) -> None:
    """Let a collective operator finish, given what it has returned."""
    for item in result if isinstance(result, list | tuple) else [result]:
        if isinstance(item, torch.ScriptObject):
            if (work := torch.distributed.Work.unbox(item)) is not None:  # NCCL has none for a blocking call
                work.wait()
        elif isinstance(item, Tensor):
            torch.ops._c10d_functional.wait_tensor(item)


def is_module_call(frame: FrameType) -> bool:
    return frame.f_code is nn.Module._call_impl.__code__


def compiled_from(module: nn.Module) -> nn.Module | None:
    """The module inside, if this is what ``torch.compile`` has made of one. TorchScript's modules have no ``get``."""
    return module._modules["_orig_mod"] if "_orig_mod" in module._modules else None  # noqa: SIM401


def never_compile(function: Any) -> None:
    """Keep Dynamo out of ``function`` and of all that it calls, at no cost for each call."""
    frames = torch._C._dynamo.eval_frame
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(*[frames._FrameAction.SKIP] * 2))


def caller() -> FrameType:
    return sys._getframe(1)


def inside_function_forward() -> bool:
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def is_operator(function: Any) -> bool:
    """Whether it is from ``torch.ops``."""
    return isinstance(function, torch._ops.OpOverloadPacket | torch._ops.OpOverload)


def is_sharded(tensor: Tensor) -> bool:
    """A ``DTensor``, or a parameter under ZeRO-3."""
    return type(tensor).__name__ == "DTensor" or "ds_tensor" in tensor.__dict__


def local_part(tensor: Any) -> Tensor:
    """The part of ``tensor`` that this process holds."""
    if type(tensor) is Tensor or not is_sharded(tensor):
        return tensor  # type: ignore[no-any-return]
    return tensor.ds_tensor if "ds_tensor" in tensor.__dict__ else tensor._local_tensor  # type: ignore[no-any-return]


def spec_of(tensor: Any) -> Any:
    return tensor._spec


def with_spec(local: Tensor, spec: Any) -> Tensor:
    """A ``DTensor`` that autograd knows nothing of."""
    return sys.modules["torch.distributed.tensor"].DTensor(local, spec, requires_grad=False)  # type: ignore[no-any-return]


def step_pre_hooks(optimizer: Any) -> Any:
    """In the order in which they run, by their handles' ids."""
    return getattr(optimizer, "_optimizer_step_pre_hooks", {})
