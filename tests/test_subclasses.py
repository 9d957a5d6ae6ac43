"""Tensors without plain memory of their own. Reading one as if it had any kills the process."""

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from tests.helpers import Apply, Fault, Net, assert_names, assert_passes, bits, harmless


class Packed(torch.Tensor):
    """Holds its values in another tensor, as quantisation libraries do."""

    @staticmethod
    def __new__(cls, inner):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device=inner.device)

    def __init__(self, inner):
        self.inner = inner

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        unpacked, kwargs = tree_map_only(Packed, lambda packed: packed.inner, (args, kwargs or {}))
        result = func(*unpacked, **kwargs)
        return (
            Packed(result) if func is torch.ops.aten.detach.default else args[0] if func._schema.is_mutable else result
        )


class Pack(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return Packed(x.clone())

    @staticmethod
    def backward(ctx, grad):
        return grad


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, packed):
        ctx.save_for_backward(packed)
        return packed.inner.square()

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad * ctx.saved_tensors[0]


class WithBuffer(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.sketch = Packed(torch.ones(32)), torch.empty(3, device="meta")

    def forward(self, x):
        self.sketch.zero_()
        return x * self.gain.mul_(1.5).inner.clone()


def nested(x, layout):
    return torch.cat(torch.nested.as_nested_tensor([x[:5], x[5:]], layout=layout).relu().unbind())


LAYERS = {
    "a wrapper between custom functions": lambda: Apply(lambda x: Square.apply(Pack.apply(x))),
    "a wrapper that the step writes": WithBuffer,
    "a nested tensor": lambda: Apply(lambda x: nested(x, torch.strided)),
    "a jagged tensor": lambda: Apply(lambda x: nested(x, torch.jagged)),
    "a sparse tensor": lambda: Apply(
        lambda x: torch.sparse.mm(torch.eye(16).to_sparse(), x.float().to_sparse().to_dense())
    ),
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.slow
def test_it_is_checked_and_a_fault_beside_it_is_named(name, precision):
    def build(factor):
        module = Net(nn.Sequential(Fault(factor), LAYERS[name]()))
        module.trace = lambda: [bits(part.gain.inner) for part in module.modules() if isinstance(part, WithBuffer)]
        return module

    if precision != "32-true" and name == "a sparse tensor":
        pytest.skip("PyTorch has no sparse product in bfloat16 on a CPU")
    assert_passes(harmless(lambda: build(1.0), precision=precision), at_least=3)
    assert_names(harmless(lambda: build(1.3), precision=precision), "middle.0")
