"""FSDP2 and ``DTensor``, on two ranks and on a mesh of four."""

from contextlib import contextmanager
from functools import cache, partial
from unittest.mock import patch

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module

from gradguard.parallel import _private
from gradguard.parallel.group import Group
from gradguard.tape.evaluate import Evaluation
from tests.ranks.by_hand import Columns
from tests.ranks.launch import RANK, Scenarios
from tests.ranks.layouts import Layout, added, is_a_problem, is_left_alone, is_named, mine, train, with_fault

scenario = SCENARIOS = Scenarios(__spec__.name, ranks=2)
on_four = FOUR = Scenarios(__spec__.name, ranks=4)


@cache
def mesh_of(*axes):
    return init_device_mesh("cpu", (2,) * len(axes), mesh_dim_names=axes)


def split_columns(model, mesh):
    parallelize_module(model, mesh, {"blocks.*.up": ColwiseParallel(), "blocks.*.down": RowwiseParallel()})


def split_sequences(model, mesh):
    """Between its layers the model holds ``DTensor``s."""
    kept = {"use_local_output": False}
    plan = {
        "stem": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1), **kept),
        "blocks.*.norm": SequenceParallel(),
        "blocks.*.up": ColwiseParallel(input_layouts=Shard(1), **kept),
        "blocks.*.down": RowwiseParallel(output_layouts=Shard(1), **kept),
        "head": RowwiseParallel(input_layouts=Shard(1)),
    }
    parallelize_module(model, mesh, plan)


class Meshed(Layout):
    def __init__(self, *axes, split=split_columns, defers=None, depth=1, **options):
        super().__init__(depth)
        mesh, self.defers = mesh_of(*axes), defers
        if "tensor" in axes:
            split(self.model, mesh["tensor"])
        data = tuple(axis for axis in axes if axis != "tensor")
        self.groups = [mesh.get_group(axis) for axis in data]
        self.units = [
            fully_shard(part, mesh=mesh[data], **options) for part in (*self.model.blocks, self.model) if data
        ]

    def own_part(self, x):
        for group in self.groups:
            x = mine(x, 0, group)
        return x

    @contextmanager
    def accumulating(self, is_last):
        for switch in self.defers or ():
            getattr(self.model, f"set_{switch}")(is_last)
        yield


@scenario
def accumulation_without_a_sync():
    for defers in (["requires_gradient_sync"], ["requires_gradient_sync", "reshard_after_backward"]):
        build = partial(Meshed, "shard", defers=defers)
        assert len(is_left_alone(build, window=2).reports) == 2
    is_named(with_fault(build(), "last", 1 + RANK / 50), "last", rank=1, window=2)


@scenario
def a_divide_factor_for_all_modules_or_for_one():
    def build(*factors):
        layout = Meshed("shard")
        for unit, factor in zip(layout.units, factors, strict=True):
            unit.set_force_sum_reduction_for_comms(True)
            unit.set_gradient_divide_factor(factor)
        return layout

    is_left_alone(partial(build, 3.0, 3.0), compared=False)
    is_named(with_fault(build(1.0, 1.0), "last"), "last", compared=False)
    is_a_problem(build(1.0, 2.0), "altered")


@scenario
def offloaded_and_split_by_columns():
    def placed(parameter):
        return Shard(parameter.dim() - 1)

    build = partial(Meshed, "shard", offload_policy=CPUOffloadPolicy(pin_memory=False), shard_placement_fn=placed)
    is_left_alone(build, window=2)
    is_named(with_fault(build(), "last"), "last")


@scenario
def shards_that_are_clipped_by_their_own_norms():
    def build(local):
        layout = Meshed("shard")
        if local:
            gradients = lambda: [p.grad.to_local() for p in layout.model.parameters()]  # noqa: E731
            layout.clip = lambda: torch._foreach_mul_(gradients(), 0.01 / nn.utils.get_total_norm(gradients()))
        else:
            layout.clip = lambda: nn.utils.clip_grad_norm_(layout.model.parameters(), 0.01)
        return layout

    is_left_alone(partial(build, local=False))
    assert "head.weight" in is_a_problem(build(local=True), "altered").accused


@scenario
def a_failing_check_keeps_few_gathered_weights():
    run, most = Evaluation._call, [0]

    def counted(evaluation, *args):
        made = {slot for call in evaluation._tape.calls() if "allgather" in call.traits.name for slot in call.made}
        for memory in (evaluation._values, evaluation._differences):
            most[0] = max(most[0], len(made.intersection(memory.slots)))
        run(evaluation, *args)

    with patch.object(Evaluation, "_call", counted):
        is_named(with_fault(Meshed("shard", depth=3), "blocks.0.middle"), "blocks.0.middle", include="stem.bias")
    assert 0 < most[0] <= 5, most  # one block has five tensors, and the model 19


def collectives_of_a_check(ranks):
    layout = Layout(1)
    layout.own_part = lambda x: mine(x, 0)
    fully_shard(layout.model, mesh=init_device_mesh("cpu", (ranks,)))
    with patch.object(Group, "_run", autospec=True, side_effect=Group._run) as ours:
        before = _private.collectives_so_far()
        assert all(train(layout, compared=False).reports)
    return ours.call_count + _private.collectives_so_far() - before


@scenario
def collectives_on_two_ranks():
    return collectives_of_a_check(2)


@on_four
def collectives_on_four_ranks():
    return collectives_of_a_check(4)


@scenario
def dtensor_columns():
    is_left_alone(partial(Meshed, "tensor"))
    is_named(with_fault(Meshed("tensor"), "blocks.0.middle"), "blocks.0.middle")


@scenario
def dtensor_sequences():
    build = partial(Meshed, "tensor", split=split_sequences, depth=2)
    is_left_alone(build, window=2)
    is_named(with_fault(build(), "blocks.1.middle"), "blocks.1.middle")
    is_named(with_fault(build(), "last", 1 + RANK / 50), "last", rank=1)


@scenario
def lightnings_model_parallel_strategy():
    from pytorch_lightning.strategies import ModelParallelStrategy

    from tests.helpers import Net, sound_and_caught

    class Split(Net):
        def configure_model(self):
            plan = {"first": ColwiseParallel(), "last": RowwiseParallel()}
            parallelize_module(self, self.device_mesh["tensor_parallel"], plan)

    def trainer():
        return {"strategy": ModelParallelStrategy(1, 2), "devices": 2, "use_distributed_sampler": False}

    sound_and_caught(Split, 1.02, trainer=trainer)


@on_four
def hybrid_shards():
    for defers in ("requires_gradient_sync", "requires_all_reduce"):
        is_left_alone(partial(Meshed, "replica", "shard", defers=[defers]), window=2, updates=1)
    is_named(with_fault(Meshed("replica", "shard"), "last", 1 + (RANK == 2) / 50), "last", rank=2)


class Replicated(Columns):
    """Columns by hand, inside DDP over the other axis."""

    def __init__(self, over="data"):
        mesh = mesh_of("data", "tensor")
        super().__init__(1, mesh.get_group("tensor"))
        self.group, self.over = mesh.get_group("data"), mesh.get_group(over)

    def own_part(self, x):
        return mine(x, 0, self.group)

    def reduce(self):
        for name, parameter in self.model.named_parameters():
            parameter.grad = added(parameter.grad, self.over if name == "stem.bias" else self.group) / 2


@on_four
def columns_by_hand_with_replicas_and_an_average_over_the_wrong_group():
    is_left_alone(Replicated)
    is_a_problem(Replicated(over="tensor"), "diverged", updates=1)


@on_four
def a_llama_in_bfloat16_with_accumulation_and_clipping():
    from tests.ranks.llama import Llama

    build = partial(Llama, mesh_of("shard", "tensor"))
    is_left_alone(build, window=2, compared=False)
    module = "llama.model.layers.0.mlp.act_fn.1"
    broken = with_fault(build(), module, 1 + (RANK == 3) / 20)
    is_named(broken, module, rank=3, window=2, compared=False, include=["*gate_proj*", "*model.norm*"])


if __name__ == "__main__":
    SCENARIOS.serve()
    FOUR.serve()
