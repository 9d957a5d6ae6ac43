"""What the guard takes of the device's memory, and how often it makes the host wait. These are counts, not times."""

import gc
from itertools import pairwise

import pytest
import pytorch_lightning as pl
import torch
from torch import nn

from gradguard import GradGuard, check_model
from tests.devices import simdevice
from tests.devices.kit import at_each_precision, on_gpu, over_tokens, simulated
from tests.helpers import Fault, Net, batches, fit

pytestmark = simulated


class Meter(pl.Callback):
    """Takes a reading before each batch, and after the last."""

    def __init__(self, read):
        self.read, self.readings = read, []

    def on_train_batch_start(self, *_):
        self.readings.append(self.read())

    on_train_epoch_end = on_train_batch_start


def guard(every=1):
    return GradGuard(every_n_steps=every, on_failure="warn", evidence=False)


def readings(read, build, data, *callbacks, precision="32-true", **options):
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    torch.manual_seed(0)
    before, meter = read(), Meter(read)
    fit(build(), meter, *callbacks, data=data, **on_gpu(precision), **options)
    return [reading - before for reading in meter.readings]


def wide(factor=1.0):
    return Net(nn.Sequential(Fault(factor), nn.Linear(32, 512), nn.ReLU(), nn.Dropout(0.1), nn.Linear(512, 32)))


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize(("factor", "room"), [(1.0, 100), (1.5, 100), (1.0, 1.05)], ids=["pass", "fail", "no room"])
def test_a_check_leaves_nothing_on_the_device(no_collector, factor, room, precision):
    job = (lambda: wide(factor), batches(4, 256))
    plain = readings(torch.cuda.memory_allocated, *job, precision=precision)
    with simdevice.memory_limit(room * readings(torch.cuda.max_memory_allocated, *job, precision=precision)[-1]):
        guarded = readings(torch.cuda.memory_allocated, *job, callback := guard(), precision=precision)
    assert guarded == plain
    assert {report.verdict == "fail" for report in callback.reports} == {factor != 1}


def test_copies_of_accumulating_gradients_take_no_room_from_the_real_backward():
    def build():
        return Net(nn.Sequential(nn.Linear(32, 256), nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 32)))

    job, options = (torch.cuda.max_memory_allocated, build, batches(4, 512)), {"accumulate_grad_batches": 2}
    with simdevice.memory_limit(1.01 * readings(*job, **options)[-1]):
        readings(*job, callback := guard(), **options)
    assert len(callback.reports) == 4 and all(report.verdict != "fail" for report in callback.reports)


def test_check_model_leaves_nothing_on_the_device(no_collector):
    net, x = wide(1.5).cuda(), torch.randn(256, 8, device="cuda")
    gc.collect()
    before = torch.cuda.memory_allocated()
    assert check_model(net, lambda: net(x).square().mean()).verdict == "fail"
    assert torch.cuda.memory_allocated() == before


@pytest.mark.parametrize(("precision", "dropout"), [("32-true", 0.0), ("bf16-mixed", 0.1)])
def test_a_long_sequence_is_checked_without_its_score_matrix(precision, dropout):
    def build():
        return over_tokens(nn.TransformerEncoderLayer(32, 4, 64, dropout=dropout, batch_first=True), length=1024)

    job = (torch.cuda.max_memory_allocated, build, batches(1, 1024))
    peak = readings(*job, callback := guard(), precision=precision)[-1]
    assert peak < 4 * 1024 * 1024 * 8 and callback.reports[0]


def waits(build, data, *callbacks, **options):
    return [after - before for before, after in pairwise(readings(simdevice.syncs, build, data, *callbacks, **options))]


@at_each_precision
@pytest.mark.parametrize("accumulate", [1, 2])
def test_between_checks_the_host_waits_for_no_more_than_an_event(precision, accumulate):
    """The simulator's events have always happened, so any wait that it counts would empty a real queue."""

    def build():
        net = Net()
        net.unused = nn.Linear(4, 4)
        return net

    options = {"precision": precision, "accumulate_grad_batches": accumulate}
    plain = waits(build, batches(36), **options)
    guarded = waits(build, batches(36), GradGuard(), **options)
    assert guarded[20:] == plain[20:]


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.attention = nn.BatchNorm1d(8), nn.MultiheadAttention(32, 2, dropout=0.1, batch_first=True)

    def forward(self, x):
        y = self.norm(x)
        return x + self.attention(y, y, y, need_weights=False)[0].relu() / 4


@at_each_precision
def test_the_waits_in_a_passing_check_do_not_grow_with_depth(precision):
    def fewest(depth):
        return min(
            waits(lambda: over_tokens(*(Residual() for _ in range(depth))), batches(3), guard(), precision=precision)
        )

    assert fewest(18) - fewest(2) < 16
