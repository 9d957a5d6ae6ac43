"""One small network, ways to spread it over ranks, and a run of it whose gradients are set beside one device's."""

from contextlib import nullcontext
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from gradguard import LoopGuard
from tests.helpers import Fault, bits

SAMPLE = ("stem.bias", "blocks.0.down.weight", "head.weight")
"""A failing check measures each tensor apart, which takes long among ranks."""


def added(x, group=None):
    dist.all_reduce(x := x.clone(memory_format=torch.contiguous_format), group=group)
    return x


def joined(x, dim=1, group=None):
    parts = [torch.empty(x.shape, dtype=x.dtype) for _ in range(dist.get_world_size(group))]
    dist.all_gather(parts, x.contiguous(), group)
    return torch.cat(parts, dim)


def mine(x, dim=1, group=None):
    return x.chunk(dist.get_world_size(group), dim)[dist.get_rank(group)].clone()


class Communicate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, forward, backward):
        ctx.backward = backward
        return forward(x)

    @staticmethod
    def backward(ctx, grad):
        return ctx.backward(grad), None, None


class Border(nn.Module):
    def __init__(self, forward=torch.clone, backward=torch.clone):
        super().__init__()
        self.both = forward, backward

    def forward(self, x):
        return Communicate.apply(x, *self.both)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.enter, self.up = nn.LayerNorm(16), nn.Identity(), nn.Linear(16, 32)
        self.middle, self.down, self.leave = Fault(), nn.Linear(32, 16, bias=False), nn.Identity()
        nn.init.zeros_(self.up.bias)

    def forward(self, x):
        return x + self.leave(self.down(self.middle(F.gelu(self.up(self.enter(self.norm(x)))))))


class Network(nn.Module):
    def __init__(self, depth=2):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.blocks = nn.Linear(8, 16), nn.Sequential(*(Block() for _ in range(depth)))
        self.last, self.head, self.total = Fault(), nn.Linear(16, 5), nn.Identity()

    def forward(self, x, y):
        logits = self.head(self.last(self.blocks(self.stem(x.to(self.stem.weight.dtype)))))
        return self.total(F.cross_entropy(logits.flatten(0, 1).float(), y.flatten()))


class Layout:
    """As it is, every rank has the whole network and the whole batch."""

    def __init__(self, depth=2):
        self.model, self.cuts = self.single(depth), {}

    single = Network

    def split(self, name, dim, group=None):
        owner, _, key = name.rpartition(".")
        part = mine(self.model.get_parameter(name).detach(), dim, group)
        setattr(self.model.get_submodule(owner), key, nn.Parameter(part))
        self.cuts[name] = dim, group

    def split_blocks(self, enter, leave, group=None):
        for index, block in enumerate(self.model.blocks):
            block.enter, block.leave = Border(*enter), Border(*leave)
            for name, dim in (("up.weight", 0), ("up.bias", 0), ("down.weight", 1)):
                self.split(f"blocks.{index}.{name}", dim, group)

    def whole(self):
        return [p for name, p in self.model.named_parameters() if name not in self.cuts]

    def own_part(self, x):
        return x

    def accumulating(self, is_last):
        return nullcontext()

    def reduce(self):
        pass

    def clip(self):
        pass

    def spoilt(self, batches):
        """The tensors whose gradient, on any rank, is not that of one device."""
        single, names = self.single(len(self.model.blocks)), []
        for batch in batches:
            (single(*batch) / len(batches)).backward()
        for name, parameter in self.model.named_parameters():
            ours, true = parameter.grad, single.get_parameter(name).grad
            ours = ours.full_tensor() if hasattr(ours, "full_tensor") else ours
            true = mine(true, *self.cuts[name]) if name in self.cuts else true
            names += [name] * bool((ours - true).norm() > 1e-3 * true.norm())
        dist.all_gather_object(ranks := [None] * dist.get_world_size(), names)
        return {name for names in ranks for name in names}


def batch_at(index):
    x = torch.randn(4, 8, 8, generator=torch.Generator().manual_seed(index))
    return x, x[..., :5].argmax(-1)


@dataclass
class Outcome:
    reports: list
    spoilt: set
    weights: list

    @property
    def problems(self):
        return [problem for report in self.reports for problem in report.problems]

    @property
    def accused(self):
        return {n for r in self.reports for n in r.broken} | {n for p in self.problems for n in p.parameters}

    def __repr__(self):
        return "\n".join(map(str, [*self.reports, *self.problems, f"spoilt: {sorted(self.spoilt)}"]))


def train(layout, updates=2, window=1, guarded=True, compared=True, **options):
    model, spoilt = layout.model, set()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    options = {"every_n_steps": 1, "on_failure": "warn", "evidence": False} | options
    guard = LoopGuard(model, optimizer, **options) if guarded else None
    with guard or nullcontext():
        for update in range(updates):
            batches = [batch_at(update * window + index) for index in range(window)]
            for batch in batches:
                with layout.accumulating(batch is batches[-1]):
                    own = [layout.own_part(each) for each in batch]
                    ((guard.run(model, *own) if guard else model(*own)) / window).backward()
            layout.reduce()
            spoilt = layout.spoilt(batches) if compared and not update else spoilt
            layout.clip()
            optimizer.step()
            optimizer.zero_grad()
    return Outcome(guard.reports if guard else [], spoilt, [bits(p) for p in model.parameters()])


def is_left_alone(build, **options):
    run = train(build(), **options)
    assert run.weights == train(build(), **options | {"guarded": False, "compared": False}).weights
    assert run.reports and all(run.reports) and not (run.spoilt or run.problems), run
    assert not any(report.cuts or report.unresolved for report in run.reports), run
    assert len(run.reports[0].checked) >= len(run.weights), run
    return run


def is_named(layout, module, rank=None, **options):
    """A failure, in that module, of no tensor that is right."""
    run = train(layout, **{"updates": 1, "include": SAMPLE} | options)
    report = run.reports[0]
    assert report.verdict == "fail" and [site.module for site in report.culprits] == [module], run
    assert rank in (None, report.rank) and (not run.spoilt or run.accused <= run.spoilt), run
    return run


def is_a_problem(layout, kind, **options):
    """Of the very tensors that are wrong."""
    run = train(layout, **options)
    assert {problem.kind for problem in run.problems} == {kind} and all(run.reports), run
    assert not run.spoilt or run.accused == run.spoilt, run
    return run


def with_fault(layout, module, factor=1.02):
    layout.model.get_submodule(module).factor = factor
    return layout
