"""Scenarios for two ranks with one model each, mostly under Lightning."""

import time
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist
from pytorch_lightning.loggers import TensorBoardLogger
from pytorch_lightning.strategies import DDPStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.multiprocessing.reductions import StorageWeakRef

import gradguard
from gradguard import BrokenGradientError, GradGuard
from gradguard.replay.shards import GatherShards
from gradguard.tape.evaluate import Evaluation
from tests.helpers import (
    Apply,
    Fault,
    Net,
    Scale,
    assert_names,
    assert_passes,
    batches,
    bits,
    fit,
    harmless,
    line_of,
    sound_and_caught,
)
from tests.hosts import loops
from tests.opaque import Kernel, too_large
from tests.ranks.launch import RANK, Scenarios, patience

scenario = SCENARIOS = Scenarios(__spec__.name, ranks=2)


def own_batches(count=3):
    return batches(count, seed=RANK)


def ddp(**options):
    return lambda: {"strategy": DDPStrategy(**options), "devices": 2, "use_distributed_sampler": False}


def fsdp2():
    return {"strategy": ModelParallelStrategy(2, 1), "devices": 2, "use_distributed_sampler": False}


@scenario
def plain():
    sound_and_caught(Net, data=own_batches, trainer=ddp(), accumulate_grad_batches=2)


@scenario
def static_graph():
    sound_and_caught(Net, data=own_batches, trainer=ddp(static_graph=True, gradient_as_bucket_view=True))


@scenario
def mixed_precision():
    sound_and_caught(Net, data=own_batches, trainer=ddp(), precision="bf16-mixed")


@scenario
def unused_parameters():
    class Sometimes(Net):
        def __init__(self, factor):
            super().__init__(factor)
            self.extra = nn.Linear(4, 4)

        def forward(self, x):
            return self.extra(super().forward(x)) if RANK else super().forward(x)

    sound_and_caught(Sometimes, data=own_batches, trainer=ddp(find_unused_parameters=True))


class Gathering(Net):
    def loss(self, batch):
        features = self.all_gather(self(batch[0]), sync_grads=True).flatten(0, 1)
        return (features @ features.T).logsumexp(1)[RANK * 16 :][:16].mean()


@scenario
def all_gather():
    assert not sound_and_caught(Gathering, data=own_batches, trainer=ddp()).reports[0].cuts


@scenario
def raw_all_reduce():
    class Barlow(Net):
        def loss(self, batch):
            z = self(batch[0])
            correlation = z.T @ z / 32
            dist.all_reduce(correlation)
            return (correlation - torch.eye(4)).square().sum()

    (cut,) = sound_and_caught(Barlow, data=own_batches, trainer=ddp()).reports[0].cuts
    assert (cut.operation, cut.location) == ("all_reduce", line_of(Barlow, "dist.all_reduce"))
    assert abs(cut.share - 0.5) < 0.1, cut.share


@scenario
def sharded():
    class Sharded(Net):
        def configure_model(self):
            for part in (self.first, self.last):
                fully_shard(part, mesh=self.device_mesh["data_parallel"])

    sound_and_caught(Sharded, data=own_batches, trainer=fsdp2, accumulate_grad_batches=2)


@scenario
def sharded_in_bfloat16_with_one_block_gathered_at_a_time():
    class Sharded(Net):
        def __init__(self, factor):
            blocks = (nn.Sequential(nn.Linear(32, 48), nn.GELU(), nn.Linear(48, 32)) for _ in range(6))
            super().__init__(nn.Sequential(*blocks, Fault(factor)))

        def configure_model(self):
            policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
            for part in (self.first, *self.middle[:-1], self.last):
                fully_shard(part, mesh=self.device_mesh["data_parallel"], mp_policy=policy)

    gathered, most, gather = [], [0], GatherShards.forward

    def counted(*args):
        whole = gather(*args)
        gathered.extend([StorageWeakRef(whole.untyped_storage())] * (whole.dim() == 2))
        most[0] = max(most[0], sum(not storage.expired() for storage in gathered))
        return whole

    with patch.object(GatherShards, "forward", staticmethod(counted)):
        assert_passes(harmless(lambda: Sharded(1.0), data=own_batches, trainer=fsdp2), at_least=3)
    assert most[0] <= 4, most  # a block's two matrices, and the two layers outside the blocks
    assert_names(
        harmless(lambda: Sharded(1.01), {"include": "first.*"}, data=lambda: own_batches(1), trainer=fsdp2),
        "middle.6",
        None,
    )


@scenario
def a_16_bit_kernel_that_is_wrong_on_one_rank_of_a_joint_loss():
    class Joint(Net):
        def loss(self, batch):
            return self.all_gather(self(batch[0]).float(), sync_grads=True).square().mean()

    run = harmless(
        lambda: Joint(Kernel("swish", too_large(0.05 * RANK))), data=own_batches, trainer=ddp(), precision="bf16-mixed"
    )
    assert_names(run)


@scenario
def a_loop_under_ddp_and_under_fsdp2():
    def train(wrap, factor, options):
        model = wrap(loops.Model(factor))
        guard = loops.plain(model, options, own_batches())
        return [bits(p) for p in model.parameters()], guard and guard.reports

    for wrap in (nn.parallel.DistributedDataParallel, fully_shard):
        weights, reports = train(wrap, 1.0, {"every_n_steps": 1})
        assert weights == train(wrap, 1.0, None)[0] and [r.verdict for r in reports] == ["pass"] * 3, reports
        (report,) = train(wrap, 1.02, {"on_failure": "stop", "evidence": False})[1]
        assert report.culprit.module == "middle", report


@scenario
def a_fault_on_one_rank_stops_all():
    heard, logger = [], TensorBoardLogger("logs", version=0)
    try:
        fit(Net(1.0 + RANK), GradGuard(alerts=[heard.append]), data=own_batches(), logger=logger, **ddp()())
    except BrokenGradientError as error:
        assert (error.report.rank, len(heard)) == (1, 1 - RANK)
        assert sorted(p.name for p in Path(logger.log_dir, "_gradguard").glob("step*")) == [
            "step-0-rank-0",
            "step-0-rank-1",
        ]
        return str(error)
    raise AssertionError("the fit went on")


@scenario
def no_rank_raises_before_the_alert_is_out():
    def slow(report):
        time.sleep(1)
        Path("alerted").touch()

    try:
        fit(Net(2.0), GradGuard(alerts=[slow], evidence=False), data=own_batches(), **ddp()())
    except BrokenGradientError:
        assert Path("alerted").exists()
        return
    raise AssertionError("the fit went on")


@scenario
def stop_on_one_rank():
    module = Net(1.0 + RANK)
    trainer = fit(module, GradGuard(on_failure="stop", evidence=False), data=own_batches(), **ddp()())
    assert trainer.global_step == 0
    return [bits(p).hex() for p in module.parameters()]


@scenario
def nan_on_one_rank():
    class Late(Net):
        def on_train_batch_start(self, batch, batch_idx):
            self.middle.function = (lambda x: x + (x - x).sqrt()) if RANK and batch_idx == 2 else torch.clone

    try:
        fit(Late(Apply(None)), GradGuard(every_n_steps=100), data=own_batches(), **ddp()())
    except BrokenGradientError as error:
        assert (error.report.rank, error.report.step, error.report.culprit.module) == (1, 2, "middle")
        return str(error)
    raise AssertionError("the fit went on")


@scenario
@patience(16)
def an_exception_on_one_rank_strands_nobody():
    for kind in (Net, Gathering):
        for in_a_pass in (False, True):

            def trip(x, in_a_pass=in_a_pass):
                if RANK and gradguard.is_checking() and not in_a_pass:
                    raise MemoryError
                return x

            with patch.object(Evaluation, "run", side_effect=MemoryError) if RANK and in_a_pass else nullcontext():
                run = harmless(lambda kind=kind, trip=trip: kind(Apply(trip)), data=own_batches, trainer=ddp())
            assert run.verdicts == ["inconclusive"] * 3
            assert run.reports[0].rank == 1


@scenario
def a_forgotten_weight():
    class Forgetful(Scale):
        @staticmethod
        def backward(ctx, grad):
            return None, None

    class Forgetting(Net):
        def forward(self, x):
            return super().forward(x) + Forgetful.apply(self.gain, 1.0)

    def build():
        module = Forgetting()
        module.gain = nn.Parameter(torch.zeros(4))
        return module

    run = harmless(build, data=own_batches, trainer=ddp(), accumulate_grad_batches=2)
    assert [list(report.broken) for report in run.reports] == [["gain"]] * 3


@scenario
def one_rank_out_of_time_stops_both():
    for kind in (Net, Gathering):

        def stall(x):
            if RANK and gradguard.is_checking():
                time.sleep(2.1)
            return x

        run = harmless(lambda kind=kind: kind(Apply(stall)), {"max_seconds": 2}, lambda: own_batches(1), ddp())
        assert run.verdicts == ["inconclusive"] and "ran out of time" in run.reports[0].reason


@scenario
def ranks_agree_on_the_default_schedule():
    run = harmless(Net, {"every_n_steps": None, "max_overhead": 0.5}, lambda: own_batches(80), ddp())
    assert_passes(run, at_least=3)
    return [report.step for report in run.reports]


@scenario
def replicas_that_part_and_ones_that_are_averaged_by_hand():
    def kinds(averaged, rate=0.1, **options):
        torch.manual_seed(0)
        optimizer = torch.optim.SGD((net := Net()).parameters(), rate)
        with gradguard.LoopGuard(net, optimizer, evidence=False, **options) as guard:
            for batch in own_batches(4):
                guard.run(net.loss, batch).backward()
                for p in net.parameters() if averaged else ():
                    dist.all_reduce(p.grad.div_(2))
                optimizer.step()
                optimizer.zero_grad()
        return {problem.kind for report in guard.reports for problem in report.problems}

    assert kinds(averaged=True) == kinds(averaged=True, problems="fail") == set()
    assert kinds(averaged=False) == kinds(averaged=True, rate=0.1 + RANK / 10) == {"diverged"}
    assert kinds(averaged=False, problems="fail", on_failure="stop") == {"diverged"}


@scenario
def a_rate_that_falls_to_zero_between_checks():
    def reports(count, **options):
        torch.manual_seed(0)
        optimizer = torch.optim.SGD((net := Net()).parameters(), 0.1)
        with gradguard.LoopGuard(net, optimizer, evidence=False, every_n_steps=36, **options) as guard:
            for index, batch in enumerate(own_batches(count)):
                guard.run(net.loss, batch).backward()
                for p in net.parameters():
                    dist.all_reduce(p.grad.div_(2))
                optimizer.param_groups[0]["lr"] *= index < 5
                optimizer.step()
                optimizer.zero_grad()
        return [(report.verdict, *(problem.kind for problem in report.problems)) for report in guard.reports]

    assert reports(33) == [("pass", "stalled")]
    assert reports(40, problems="fail", on_failure="stop") == [("fail", "stalled")]


@scenario
def ranks_agree_on_what_is_owed_though_their_batches_differ():
    def failures(loss_of, factor=1.0):
        torch.manual_seed(0)
        net = Net()
        net.valve, net.other = Fault(factor), nn.Linear(32, 4)
        optimizer = torch.optim.SGD(net.parameters(), 0.01)
        with gradguard.LoopGuard(net, optimizer, evidence=False, on_failure="warn") as guard:
            for index, batch in enumerate(own_batches(20)):
                guard.run(loss_of, net, batch, index).backward()
                for p in net.parameters():
                    p.grad = torch.zeros_like(p) if p.grad is None else p.grad
                    dist.all_reduce(p.grad.div_(2))
                optimizer.step()
                optimizer.zero_grad()
        assert any(guard.reports) or factor != 1
        return [(report.step, report._workings.headline) for report in guard.reports if report.verdict != "pass"]

    def in_turn(net, batch, index, offset=0):
        is_other = (index + offset) % 3 == 1
        return net.other(net.valve(net.first(batch[0]))).sin().mean() if is_other else net.loss(batch)

    assert not failures(in_turn) and failures(in_turn, 1.05)[0][0] == 4
    assert not failures(lambda *args: in_turn(*args, RANK))
    assert not failures(lambda net, batch, index: net.loss(batch) * float(index % 4 == 1 + RANK))
    spoilt = failures(lambda net, batch, index: net.loss(batch) / float((index, RANK) != (6, 1)))
    assert spoilt[0] == (6, "the loss is not finite"), spoilt


if __name__ == "__main__":
    SCENARIOS.serve()
