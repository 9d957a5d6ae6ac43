"""Ranks that do not keep step: uneven data, a guard on one of them, and the stages of a pipeline."""

import time
import warnings
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import gradguard
from gradguard import BrokenGradientError, GradGuardWarning, LoopGuard
from tests.helpers import Fault, batches, bits
from tests.ranks.launch import RANK, Scenarios, patience
from tests.ranks.layouts import Border, added

scenario = SCENARIOS = Scenarios(__spec__.name, ranks=2)


def mlp(factor=1.0):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 32), nn.Tanh(), Fault(factor), nn.Linear(32, 4))


def loss_of(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def train(loop, model, guarded=True, **options):
    """``loop`` gets a function that computes a loss, and one that updates. Gives weights, reports and warnings."""
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    guard = LoopGuard(model, optimizer, **{"on_failure": "warn", "evidence": False} | options) if guarded else None

    def update():
        optimizer.step()
        optimizer.zero_grad()

    with warnings.catch_warnings(record=True) as caught, guard or nullcontext():
        warnings.simplefilter("always", GradGuardWarning)
        loop(model, guard.run if guard else lambda step, *args: step(*args), update)
    said = [str(each.message) for each in caught if each.category is GradGuardWarning]
    return [bits(p) for p in model.parameters()], guard.reports if guard else [], said


def unharmed(loop, build=lambda: DistributedDataParallel(mlp()), **options):
    weights, reports, said = train(loop, build(), **options)
    assert weights == train(loop, build(), guarded=False)[0]
    return reports, said


def even(model, run, update, count=3):
    for batch in batches(count, seed=RANK):
        run(loss_of, model, batch).backward()
        update()


def packed(model, run, update, count=3):
    for batch in batches(count, seed=RANK):
        for _ in range(2 * RANK):
            with model.no_sync():
                run(loss_of, model, batch).backward()
        run(loss_of, model, batch).backward()
        update()


@scenario
def different_numbers_of_micro_batches():
    reports, said = unharmed(lambda *args: packed(*args, count=30), max_overhead=0.9)
    assert len(reports) > 5 and all(reports) and not said, (reports, said)
    weights, (report,), _ = train(
        lambda *args: packed(*args, 1), DistributedDataParallel(mlp(1 + RANK)), on_failure="stop"
    )
    assert (report.rank, report.culprit.module, weights) == (1, "2", [bits(p) for p in mlp().parameters()])
    return len(reports)


@scenario
def join_in_each_epoch():
    def epochs(model, run, update):
        for epoch in range(2):
            with model.join():
                even(model, run, update, 3 if epoch == RANK else 1)
        model.module[2].factor += RANK
        even(model, run, update, 1)

    began = time.monotonic()
    reports, said = unharmed(epochs, every_n_steps=1)
    assert [report.verdict for report in reports] == ["pass"] * 4 + ["fail"] and reports[-1].rank == 1, reports
    assert len(said) == 1 - RANK and time.monotonic() - began < 20, said


@scenario
def a_guard_on_one_rank_alone():
    def communicating():
        return DistributedDataParallel(nn.Sequential(mlp(), Border(added, added)))

    with patience(4):
        reports, said = unharmed(even, guarded=RANK == 0, every_n_steps=1)
        assert RANK or ([r.verdict for r in reports] == ["pass"] * 3 and "not every rank has a guard" in said[0])
        reports, said = unharmed(even, communicating, guarded=RANK == 1, every_n_steps=1)
        assert not RANK or ([r.verdict for r in reports] == ["inconclusive"] and "not every rank" in said[0])
    assert [report.rank for report in train(even, DistributedDataParallel(mlp(1 + RANK)))[1]] == [1]


@scenario
def an_update_that_one_rank_makes_alone():
    def loop(model, run, update):
        for index, batch in enumerate(batches(4)):
            run(loss_of, model, batch).backward()
            if RANK == 0 or index != 1:
                update()
            dist.barrier()

    with patience(4):
        reports, said = unharmed(loop, mlp)
    assert all(reports) and (RANK or "missed each other" in said[0]), (reports, said)


@scenario
def no_check_outlasts_the_time_out():
    def slow(model, batch):
        time.sleep(1.1 * gradguard.is_checking())
        return loss_of(model, batch)

    def loop(model, run, update):
        run(slow, model, batches(1)[0]).backward()

    with patience(3):
        (report,) = train(loop, mlp(), max_seconds=600)[1]
    assert "ran out of time" in report.reason


@scenario
def a_batch_of_transfers_is_never_left_open():
    def swapping(model, batch):
        own = model(batch[0])
        theirs = torch.empty_like(own)
        with dist._coalescing_manager(async_ops=True):
            transfers = [dist.isend(own.detach(), 1 - RANK), dist.irecv(theirs, 1 - RANK)]
        for transfer in transfers:
            transfer.wait()
        return (own - theirs).square().mean()

    def loop(model, run, update):
        run(swapping, model, batches(1, seed=RANK)[0]).backward()
        update()
        assert added(torch.ones(())) == 2

    (report,), _ = unharmed(loop)
    assert report and [cut.operation for cut in report.cuts] == ["detach"], report


@scenario
def replicated_weights_are_written_once():
    try:
        train(even, DistributedDataParallel(mlp(1.5 + RANK)), on_failure="raise", evidence="once")
    except BrokenGradientError as error:
        folders = sorted(Path("once").iterdir())
        counts = [len(torch.load(folder / "state.pt")["weights"]) for folder in folders]
        assert counts == [4, 0] and Path(error.report.evidence).samefile(folders[0])
        assert list(gradguard.outputs.evidence.read_evidence(folders[1]).weights) == list(mlp().state_dict())
        return
    raise AssertionError("the run went on")


@scenario
def replicas_that_drift_between_checks():
    def loop(model, run, update):
        for index, batch in enumerate(batches(33, seed=RANK)):
            run(loss_of, model, batch).backward()
            update()
            model.module[3].bias.data += 0.01 * RANK * (index == 20)

    (report,) = train(loop, DistributedDataParallel(mlp()), every_n_steps=1000)[1]
    assert [(problem.kind, problem.parameters) for problem in report.problems] == [("diverged", ("3.bias",))]


class Stage(nn.Module):
    def __init__(self, factor=1.0):
        super().__init__()
        torch.manual_seed(0)
        self.add_module("head" if RANK else "embedding", nn.Linear(8, 8, bias=False))
        self.body = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), Fault(factor))

    def forward(self, x):
        return self.head(self.body(x)) if RANK else self.body(self.embedding(x))


def in_stages(ties=True, clips=False):
    def loop(model, run, update):
        for x, y in batches(4):
            if RANK:
                dist.recv(x, 0)
                run(loss_of, model, (x.requires_grad_(), y)).backward()
                dist.send(x.grad, 0)
            else:
                dist.send((out := run(model, x)).detach(), 1)
                dist.recv(gradient := torch.empty_like(out), 1)
                out.backward(gradient)
            if ties:
                dist.all_reduce(next(model.parameters()).grad)
            if clips:
                nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            update()

    return loop


@scenario
def stages_are_declined_once():
    (report,), said = unharmed(in_stages(), Stage, every_n_steps=1)
    assert "pipeline" in report.reason and not report.problems and len(said) == 1 - RANK, (report.problems, said)
    assert train(in_stages(), Stage(1.02))[1][-1].culprit.module == "body.2"


@scenario
def stages_whose_tied_weights_come_apart():
    (report,) = train(in_stages(ties=False), Stage())[1]
    assert [(p.kind, set(p.parameters)) for p in report.problems] == [("diverged", {"embedding.weight", "head.weight"})]
    problems = train(in_stages(clips=True), Stage())[1][0].problems
    assert "another factor on each rank" in str(problems), problems


@scenario
def stages_under_pytorchs_schedules():
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    def loop(model, run, update):
        stage = PipelineStage(model, RANK, 2, torch.device("cpu"))
        schedule = Schedule1F1B(stage, 2, F.cross_entropy)

        def step(x, y):
            schedule.step(target=y, losses=(losses := [])) if RANK else schedule.step(x)
            return sum(losses) if RANK else None

        for batch in batches(5):
            run(step, *batch)
            dist.all_reduce(next(model.parameters()).grad)
            update()

    (report,), said = unharmed(loop, Stage)
    assert "pipeline" in report.reason and not report.problems and len(said) == 1 - RANK, (report.problems, said)


if __name__ == "__main__":
    SCENARIOS.serve()
