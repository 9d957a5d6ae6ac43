"""Tensor, sequence, context and expert parallelism, written by hand for two ranks."""

from functools import partial

import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
from torch import nn

from tests.helpers import Apply
from tests.opaque import Kernel, too_large
from tests.ranks.launch import RANK, Scenarios
from tests.ranks.layouts import (
    Border,
    Layout,
    Network,
    added,
    is_a_problem,
    is_left_alone,
    is_named,
    joined,
    mine,
    train,
    with_fault,
)

scenario = SCENARIOS = Scenarios(__spec__.name, ranks=2)


class Columns(Layout):
    def __init__(self, depth=2, group=None):
        super().__init__(depth)
        self.split_blocks((torch.clone, partial(added, group=group)), (partial(added, group=group), torch.clone), group)


@scenario
def columns():
    is_left_alone(Columns, window=2)
    assert all((run := train(Columns(1), max_tensors=4)).reports) and not run.problems, run
    is_named(with_fault(Columns(), "blocks.1.middle"), "blocks.1.middle")


@scenario
def columns_with_a_fault_on_one_rank_in_what_both_compute():
    run = is_named(with_fault(Columns(1), "last", 1 + RANK / 50), "last", rank=1, updates=3)
    assert run.reports[0].distance < 0.02 and not run.problems, run


@scenario
def columns_with_a_fault_that_looks_like_a_count_of_ranks():
    layout = Columns(1)
    layout.model.total = Network().last
    is_named(with_fault(layout, "total", 2.0), "total")


@scenario
def columns_with_one_reduction_missing_or_doubled():
    missing, doubled = Columns(), Columns()
    missing.model.blocks[1].enter, doubled.model.blocks[0].leave = Border(), Border(added, added)
    for layout, module in ((missing, "blocks.1.leave"), (doubled, "blocks.0.leave")):
        run = is_named(layout, module, updates=2, include="*.bias")
        assert run.accused >= {name for name in run.spoilt if name.endswith("bias")}, run


@scenario
def columns_whose_drift_spreads_accuse_no_more_tensors():
    layout = Columns(1)
    layout.model.blocks[0].enter = Border()
    is_named(layout, "blocks.0.leave", updates=3)


@scenario
def columns_in_bfloat16_with_a_kernel_on_each_side_of_the_border():
    def build(excess=0.0):
        model = (layout := Columns(1)).model
        model.blocks[0].middle, model.last = Kernel("swish", too_large(excess)), Kernel("swish", too_large(0.0))
        model.bfloat16()
        return layout

    is_left_alone(build, updates=1, compared=False)
    is_named(build(0.08), "blocks.0.middle", compared=False)


@scenario
def columns_whose_shards_are_drawn_from_one_seed():
    def build():
        layout = Columns(1)
        for name in layout.cuts:
            dist.broadcast(layout.model.get_parameter(name).data, 0)
        return layout

    is_left_alone(build, compared=False)


class Heads(nn.Module):
    """One norm for all heads, which every rank applies to its own, and a gain for each feature."""

    def __init__(self):
        super().__init__()
        self.norm, self.gain = nn.RMSNorm(8), nn.Parameter(torch.ones(32))

    def forward(self, x):
        return self.norm(x.unflatten(-1, (-1, 8))).flatten(-2) * self.gain


class SplitHeads(Columns):
    def __init__(self, reduces=True):
        super().__init__(1)
        self.split("blocks.0.middle.gain", 0)
        self.reduced = [self.model.blocks[0].middle.norm.weight] * reduces

    @staticmethod
    def single(depth):
        (model := Network(depth)).blocks[0].middle = Heads()
        return model

    def reduce(self):
        for parameter in self.reduced:
            dist.all_reduce(parameter.grad)


@scenario
def constants_that_are_shards_and_constants_that_are_not():
    is_left_alone(SplitHeads)
    run = train(SplitHeads(reduces=False))
    assert run.accused == run.spoilt == {"blocks.0.middle.norm.weight"}, run


class Gathered(Layout):
    """Each rank has its own rows, and all go on with everyone's."""

    def __init__(self, back):
        super().__init__(1)
        self.model.last = Border(partial(joined, dim=0), back)

    def own_part(self, x):
        return mine(x, 0) if x.is_floating_point() else x

    def reduce(self):
        for parameter in self.model.parameters():
            parameter.grad = added(parameter.grad) / 2


@scenario
def a_loss_of_all_ranks_rows():
    is_left_alone(partial(Gathered, lambda grad: mine(added(grad), 0)))
    is_left_alone(partial(Gathered, lambda grad: 2 * mine(grad, 0)))
    run = train(Gathered(lambda grad: mine(grad, 0)))
    assert run.accused == run.spoilt, run


class Exact(Layout):
    """Each collective is differentiated exactly, so every rank's gradient is a part."""

    def __init__(self, divisor=2):
        super().__init__(1)
        self.split_blocks((), ())
        self.model.blocks[0].leave, self.divisor = Apply(differentiable.all_reduce), divisor

    def reduce(self):
        for name, parameter in self.model.named_parameters():
            parameter.grad = parameter.grad / self.divisor if name in self.cuts else added(parameter.grad) / 2


@scenario
def exact_collectives_and_shards_that_are_left_out_of_the_average():
    is_left_alone(Exact)
    is_a_problem(Exact(divisor=1), "altered")


class Owner(Layout):
    """Each rank has its own rows. The backward sends all of the head's gradient to the first rank."""

    def __init__(self, factor=1.0):
        super().__init__(1)
        head, border = self.model.head, Border(backward=lambda grad: added(grad) * factor * (RANK == 0))
        self.model.head.border = border
        head.forward = lambda x: nn.functional.linear(x, border(head.weight), head.bias)

    def own_part(self, x):
        return mine(x, 0)

    def reduce(self):
        for parameter in self.model.parameters():
            parameter.grad = added(parameter.grad) / 2


@scenario
def a_gradient_that_is_right_only_in_its_sum_over_replicas():
    is_left_alone(Owner)
    run = train(Owner(1.02), updates=1)
    assert run.accused == run.spoilt == {"head.weight"}, run


class Sequences(Layout):
    def __init__(self, forgotten=(), twice=(), in_hooks=False):
        super().__init__(1)
        self.split_blocks((joined, lambda g: mine(added(g))), (lambda x: mine(added(x)), joined))
        self.model.total = Apply(lambda loss: loss / 2)
        names = [n for n, _ in self.model.named_parameters() if n not in self.cuts and n not in forgotten]
        self.reduced = [self.model.get_parameter(name) for name in (*names, *twice)]
        while in_hooks and self.reduced:
            self.reduced.pop().register_hook(added)

    own_part = staticmethod(mine)

    def reduce(self):
        for parameter in self.reduced:
            parameter.grad = added(parameter.grad)


@scenario
def sequences():
    is_left_alone(Sequences, window=2)
    is_left_alone(partial(Sequences, in_hooks=True))
    is_a_problem(Sequences(forgotten=["blocks.0.norm.bias"]), "diverged")


@scenario
def sequences_with_a_sum_that_is_made_twice():
    layout = Sequences(twice=["blocks.0.norm.weight"])
    layout.model.total = nn.Identity()
    layout.reduce = lambda reduce=layout.reduce: [reduce(), *(p.grad.div_(2) for p in layout.model.parameters())]
    is_a_problem(layout, "altered")


@scenario
def shards_that_are_clipped_together_or_apart():
    def build(over_ranks, by_value=False):
        def clip():
            parts = (p.grad.square().sum() / (2 - (n in layout.cuts)) for n, p in layout.model.named_parameters())
            norm = over_ranks(sum(parts)).sqrt()
            for parameter in layout.model.parameters():
                parameter.grad.clamp_(-0.01, 0.01) if by_value else parameter.grad.mul_(0.01 / norm)

        layout = Sequences()
        layout.clip = clip
        return layout

    is_left_alone(partial(build, added))
    is_left_alone(partial(build, added, by_value=True))
    assert "by another factor on each rank" in str(train(build(torch.clone), updates=1).problems)


def passed_on(x):
    arriving, other = torch.empty(x.shape), 1 - RANK
    for transfer in dist.batch_isend_irecv(
        [dist.P2POp(dist.irecv, arriving, other), dist.P2POp(dist.isend, x.contiguous(), other)]
    ):
        transfer.wait()
    return arriving


class Mixing(nn.Module):
    """Each position takes in the mean of its sequence."""

    def __init__(self, ring=None):
        super().__init__()
        self.ring = ring

    def forward(self, x):
        own = x.mean(1, keepdim=True)
        return x + (own if self.ring is None else (own + self.ring(own)) / 2).tanh()


class Contexts(Layout):
    """The loss is the mean over both ranks' halves of each sequence, which meet in a ring."""

    def __init__(self, back=passed_on, share=0.5):
        super().__init__(1)
        self.model.blocks[0].enter, self.share = Mixing(Border(passed_on, back)), share
        self.model.total = Border(lambda loss: added(loss) / 2, lambda grad: grad * share)

    @staticmethod
    def single(depth):
        (model := Network(depth)).blocks[0].enter = Mixing()
        return model

    own_part = staticmethod(mine)

    def reduce(self):
        for parameter in self.model.parameters():
            parameter.grad = added(parameter.grad) / (2 * self.share)


@scenario
def contexts():
    is_left_alone(Contexts)
    is_left_alone(partial(Contexts, share=1.0), updates=1)
    is_named(Contexts(back=torch.clone), "blocks.0.enter.ring")


def swapped(x):
    dist.all_to_all_single(arriving := torch.empty(x.shape), x.contiguous())
    return arriving


class Routed(nn.Module):
    """Each half of a sequence has its expert. They go by their numbers among all ranks' experts."""

    def __init__(self, own=None):
        super().__init__()
        experts = {str(number): nn.Linear(32, 32) for number in range(2)}
        self.experts = nn.ModuleDict(experts if own is None else {own: experts[own]})
        self.there, self.back = (nn.Identity() if own is None else Border(swapped, swapped) for _ in range(2))

    def forward(self, x):
        parts, experts = self.there(torch.stack(x.chunk(2, 1))), 2 * list(self.experts.values())
        return torch.cat(self.back(torch.stack([f(part).tanh() for f, part in zip(experts, parts)])).unbind(), 1)  # noqa: B905


class Experts(Layout):
    def __init__(self, divisor=2):
        self.model, self.cuts, self.divisor = self.single(1, str(RANK)), {}, divisor

    @staticmethod
    def single(depth, own=None):
        model = Network(depth)
        model.blocks[0].middle = Routed(own)
        return model

    def own_part(self, x):
        return mine(x, 0)

    def reduce(self):
        for name, parameter in self.model.named_parameters():
            parameter.grad = parameter.grad / self.divisor if "experts" in name else added(parameter.grad) / 2


@scenario
def experts_with_names_of_their_own():
    assert len(is_left_alone(Experts).reports[0].checked) == 13
    is_a_problem(Experts(divisor=1), "altered")


class Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, factor):
        ctx.save_for_backward(x, weight)
        ctx.factor = factor
        return x @ weight.T

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        weight.main_grad.add_(grad.flatten(0, 1).T @ x.flatten(0, 1), alpha=ctx.factor)
        return grad @ weight, torch.empty_like(weight), None


class FusedLinear(nn.Module):
    def __init__(self, weight, factor):
        super().__init__()
        self.weight, self.factor = weight, factor

    def forward(self, x):
        return Fused.apply(x, self.weight, self.factor)


class Megatron(Sequences):
    """Gradients are added up in one buffer: that of ``down`` by its kernel, and the others by a hook."""

    def __init__(self, factor=1.0, dtype=torch.float32, **options):
        super().__init__(**options)
        block, parameters = self.model.blocks[0], list(self.model.to(dtype).parameters())
        block.down, self.buffer = FusedLinear(block.down.weight, factor), torch.zeros(sum(map(torch.numel, parameters)))
        for parameter, part in zip(parameters, self.buffer.split([p.numel() for p in parameters]), strict=True):
            parameter.main_grad = part.view(parameter.shape)
            parameter.register_post_accumulate_grad_hook(self.move)

    def move(self, parameter):
        if parameter is not self.model.blocks[0].down.weight:
            parameter.main_grad.add_(parameter.grad)
        parameter.grad = None

    def reduce(self):
        for parameter in self.reduced:
            dist.all_reduce(parameter.main_grad)
        for parameter in self.model.parameters():
            parameter.grad = parameter.main_grad.to(parameter.dtype, copy=True)
        self.buffer.zero_()


@scenario
def main_grad():
    is_left_alone(Megatron, window=2)
    is_left_alone(partial(Megatron, dtype=torch.bfloat16), updates=1, compared=False)
    assert is_named(Megatron(1.02), "blocks.0.down").accused == {"blocks.0.down.weight"}
    is_named(with_fault(Megatron(), "last"), "last")
    is_a_problem(Megatron(forgotten=["blocks.0.norm.weight"]), "diverged")


if __name__ == "__main__":
    SCENARIOS.serve()
