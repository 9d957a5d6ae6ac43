"""A small Llama in bfloat16, with FSDP2 along one axis of a mesh, and tensor parallelism along another."""

from contextlib import contextmanager

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import LlamaConfig, LlamaForCausalLM

from tests.helpers import Fault
from tests.ranks.layouts import Layout, mine


class Tokens(nn.Module):
    def __init__(self, width=32, layers=1, vocabulary=64):
        super().__init__()
        torch.manual_seed(0)
        sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": layers}
        config = LlamaConfig(vocab_size=vocabulary, num_attention_heads=4, num_key_value_heads=2, **sizes)
        self.llama = LlamaForCausalLM(config)
        for layer in self.llama.model.layers:
            layer.mlp.act_fn = nn.Sequential(nn.SiLU(), Fault())

    def forward(self, x, y):
        ids = (x.flatten(1) * 1000).long() % self.llama.config.vocab_size
        return self.llama(ids, labels=ids, use_cache=False).loss


def spread(model, mesh, dtype):
    if "tensor" in mesh.mesh_dim_names:
        columns, rows = ("self_attn.q", "self_attn.k", "self_attn.v", "mlp.gate", "mlp.up"), ("self_attn.o", "mlp.down")
        plan = {f"model.layers.*.{name}_proj": ColwiseParallel() for name in columns}
        plan |= {f"model.layers.*.{name}_proj": RowwiseParallel() for name in rows}
        plan["model.embed_tokens"] = RowwiseParallel(input_layouts=Replicate())
        plan["lm_head"] = ColwiseParallel(output_layouts=Replicate())
        parallelize_module(model.llama, mesh["tensor"], plan)
    for part in (*model.llama.model.layers, model) if "shard" in mesh.mesh_dim_names else ():
        policy = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
        fully_shard(part, mesh=mesh["shard"], mp_policy=policy)
    return model


class Llama(Layout):
    def __init__(self, mesh):
        self.model, self.group = spread(Tokens(), mesh, torch.bfloat16), mesh.get_group("shard")

    def own_part(self, x):
        return mine(x, 0, self.group)

    @contextmanager
    def accumulating(self, is_last):
        self.model.set_requires_gradient_sync(is_last)
        yield

    def clip(self):
        gradients = [parameter.grad for parameter in self.model.parameters()]
        norm = torch.stack([gradient.norm().full_tensor() for gradient in gradients]).norm()
        for gradient in gradients:
            gradient.mul_((0.1 / norm).clamp(max=1).item())
