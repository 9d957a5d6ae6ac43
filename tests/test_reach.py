"""Whatever a step can reach ends as it does without a guard, and what is not the step's is left alone."""

import collections
import contextlib
import copy
import csv
import ctypes
import hashlib
import heapq
import io
import itertools
import multiprocessing
import pickle
import queue
import sqlite3
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import pytorch_lightning as pl
import torch
from torch import nn

from gradguard import GradGuard, check_model
from tests.helpers import Fault, Net, assert_names, assert_passes, batches, bits, fit, harmless, sound_and_caught


class Holding(Net):
    """Keeps ``make()``, and adds ``use(it)`` to the loss's weight in each step."""

    def __init__(self, factor, make, use, look=pickle.dumps):
        super().__init__(factor)
        self.thing, self.use, self.look = make(), use, look

    def loss(self, batch):
        return super().loss(batch) * (1 + float(self.use(self.thing) or 0) % 3)

    def trace(self):
        return self.look(self.thing)


def frame(rows=4):
    return pd.DataFrame({"seen": np.zeros(rows), "name": "a"})


def count_in(table):
    table.loc[1, "seen"] += 1
    return table.loc[1, "seen"]


def add_row(table):
    table.loc[len(table)] = [1.0, "b"]
    return len(table)


def add_column(table):
    table[f"column {table.shape[1]}"] = 1.0
    return table.shape[1]


def lists_in_an_array():
    return np.fromiter(([] for _ in range(3)), object)


def bump(owner, key):
    owner[key] += 1
    return owner[key]


def renew_oldest(recent):
    recent[max(recent) + 1] = recent.pop(min(recent))
    return max(recent)


def records(count=5000):
    return [{"seen": 0} for _ in range(count)]


def as_lists(table):
    return table.to_dict("list")


REWOUND = {
    "a cell of a table": (frame, count_in, as_lists),
    "a row of a table": (frame, add_row, as_lists),
    "a column of a table": (frame, add_column, as_lists),
    "a large table": (lambda: frame(600_000)[["seen"]].copy(), count_in, lambda table: table["seen"].sum()),
    "an array of objects": (lists_in_an_array, lambda bins: bins[1].append(0) or len(bins[1])),
    "a large array in a tuple": (lambda: (np.zeros(1 << 20),), lambda pair: bump(pair[0], 7)),
    "a large array that is filled": (lambda: np.zeros(1 << 20), lambda array: array.fill(array[0] + 1)),
    "a counter": (collections.Counter, lambda counter: bump(counter, "a")),
    "keys that change": (lambda: {0: True, 1: True}, renew_oldest),
    "a bytearray": (lambda: bytearray(2), lambda data: bump(data, 1)),
    "a default argument": (lambda: lambda seen=[]: seen.append(0) or len(seen), lambda f: f(), lambda f: f()),
    "a thread's locals": (threading.local, lambda local: vars(local).setdefault("x", 1), vars),
    "one of many records": (records, lambda many: bump(many[7], "seen")),
    "all of many records": (records, lambda many: [bump(record, "seen") for record in many].pop()),
    "a growing store": (records, lambda many: many.append({}) or len(many)),
    "a store that is a heap": (lambda: list(range(5000)), heapq.heappop),
    "a large dict": (lambda: {key: [0] for key in range(5000)}, lambda store: bump(store.get(3), 0)),
    "a count": (itertools.count, next, next),
    "a zip of iterators": (lambda: zip(range(9), itertools.cycle([1, 2]), strict=False), lambda z: next(z)[1], next),
    "a map over a generator": (lambda: map(abs, (n for n in range(9))), next, next),
    "a bound next": (lambda: (n for n in range(9)).__next__, lambda take: take(), lambda take: take()),
    "text in memory": (io.StringIO, lambda text: print("x", file=text), io.StringIO.getvalue),
    "a queue that is fed": (queue.Queue, lambda inbox: inbox.put(1), queue.Queue.qsize),
    "a lock": (threading.Lock, lambda lock: lock.acquire() and lock.release(), lambda lock: lock.locked()),
    "a sparse tensor": (lambda: torch.eye(2).to_sparse(), lambda t: t.mul_(2) is None, bits),
}


@pytest.mark.parametrize("name", REWOUND)
@pytest.mark.slow
def test_it_is_checked_and_ends_as_without_a_guard(name):
    sound = sound_and_caught(lambda factor: Holding(factor, *REWOUND[name]))
    assert len(sound.reports) >= 2  # what is large and read is saved from the second batch on


def database():
    connection = sqlite3.connect(":memory:")
    connection.execute("create table steps (n)")
    return connection


BEYOND_UNDOING = {
    "a database": (database, lambda db: not db.execute("insert into steps values (1)"), lambda db: db.total_changes),
    "a hash": (hashlib.md5, lambda digest: digest.update(b"x"), lambda digest: digest.hexdigest()),
    "a shared value": (
        lambda: multiprocessing.Value("i"),
        lambda v: setattr(v, "value", v.value + 1),
        lambda v: v.value,
    ),
    "a C array": (lambda: (ctypes.c_int * 2)(), lambda array: bump(array, 0), list),
    "a pool": (lambda: (ThreadPoolExecutor(1), []), lambda p: p[0].submit(p[1].append, 1).result(), lambda p: p[1]),
    "a generator that is sent to": (lambda: (n for n in range(9)), lambda g: g.send(None) and g.send(None), next),
}


@pytest.mark.parametrize("name", BEYOND_UNDOING)
def test_a_write_that_cannot_be_undone_is_not_made_and_its_attribute_is_named(name):
    run = harmless(lambda: Holding(1.0, *BEYOND_UNDOING[name]))
    assert run.verdicts == ["inconclusive"] * 3
    assert "the step uses self.thing" in run.reports[0].reason


def test_a_csv_writer_gets_each_row_once():
    def make():
        return (text := io.StringIO()), csv.writer(text)

    assert_passes(harmless(lambda: Holding(1.0, make, lambda p: p[1].writerow([1]) and 0, lambda p: p[0].getvalue())))


def test_a_stream_that_the_step_never_touches_is_not_in_the_way():
    assert_passes(harmless(lambda: Holding(1.0, lambda: (database(), (n for n in "ab")), lambda thing: 0, len)), 3)


class Curriculum(torch.utils.data.Dataset):
    def __init__(self):
        self.items, self.level = batches(4), 0

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        x, y = self.items[index]
        return x * (1 + self.level), y


class Tally(pl.Callback):
    count = 0


class Meddling(Net):
    """Changes all that it can reach through the trainer, and lets that into its loss."""

    def training_step(self, batch, batch_idx):
        trainer, scheduler = self.trainer, self.lr_schedulers()
        if batch_idx == 2:
            trainer.optimizers[0].add_param_group({"params": self.first.parameters(), "initial_lr": 0.01})
            scheduler.base_lrs.append(0.01)
            scheduler.lr_lambdas.append(scheduler.lr_lambdas[0])
        for state in trainer.optimizers[0].state.values():
            state["exp_avg"].mul_(0.5)
        scheduler.base_lrs[0] *= 0.5
        trainer.train_dataloader.dataset.level += 1
        trainer.callbacks[0].count += 1
        trainer.steps_seen = getattr(trainer, "steps_seen", 0) + 1
        return self.loss(batch) * (trainer.train_dataloader.dataset.level + trainer.steps_seen + scheduler.base_lrs[0])

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.last.parameters(), 1e-2)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def trace(self):
        return self.trainer.train_dataloader.dataset.level, self.trainer.callbacks[0].count, self.trainer.steps_seen


def test_what_lies_behind_the_trainer():
    options = {
        "data": lambda: torch.utils.data.DataLoader(Curriculum(), None),
        "trainer": lambda: {"callbacks": [Tally()]},
        "guard": {"allow": ["problem:unoptimized"]},  # a layer joins the optimizer late
    }
    assert len(sound_and_caught(Meddling, **options).reports) == 4


def test_a_manual_step_may_read_the_global_step_between_its_updates():
    class Counting(Net):
        def __init__(self, factor):
            super().__init__(factor)
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            for _ in range(2):
                self.optimizers().zero_grad()
                self.manual_backward(self.loss(batch) * (1 + self.global_step))
                self.optimizers().step()

    assert len(sound_and_caught(Counting).reports) == 6


class Ramp:
    """An iterator that starts again in ``__iter__``, and can also be indexed and called."""

    position = 0

    def __iter__(self):
        self.position = 0
        return self

    def __next__(self):
        self.position += 1
        if self.position > 9:
            raise StopIteration
        return self.position

    __call__ = __next__

    def __getitem__(self, index):
        return index


@pytest.mark.parametrize("use", [sum, lambda r: r() + r[1], lambda r: next(copy.deepcopy(r)) + next(r)])
def test_an_iterator_written_in_python_is_rewound_like_any_object(use):
    assert len(sound_and_caught(lambda factor: Holding(factor, Ramp, use)).reports) == 3


SEEN = []


@pytest.mark.parametrize("make", [lambda: (n for n in range(9)), lambda: iter(torch.utils.data.DataLoader(range(9)))])
def test_the_real_step_gets_the_very_iterator_that_it_holds(make):
    class Watching(Holding):
        def on_train_batch_start(self, batch, batch_idx):
            SEEN[:] = [self.thing]

        def on_before_backward(self, loss):
            assert SEEN[0] is SEEN[1] and sys.getprofile() is None

    assert_passes(harmless(lambda: Watching(1.0, make, lambda it: SEEN.append(it) or next(it), next)), at_least=3)


def test_a_loader_with_workers_is_checked_and_loses_no_item():
    def make():
        return iter(torch.utils.data.DataLoader(range(9), num_workers=1))

    assert_passes(harmless(lambda: Holding(1.0, make, lambda it: next(it) + len(it), lambda it: int(next(it)))), 3)


def test_a_generator_beside_compiled_code_causes_no_compilation():
    from torch._dynamo.testing import CompileCounter

    def build():
        torch.compiler.reset()
        module = Holding(1.0, lambda: (n for n in range(9)), next, next)
        module.loss = torch.compile(module.loss, backend=counters[len(built)])
        built.append(module)
        return module

    counters, built = [CompileCounter(), CompileCounter()], []
    assert_passes(harmless(build), at_least=3)
    assert counters[0].frame_count == counters[1].frame_count > 0


TURN = threading.Barrier(2)


class Collecting(Net):
    """Another thread works on the module in the middle of every forward pass, real or not."""

    def __init__(self, factor):
        super().__init__(nn.Sequential(Fault(factor), nn.BatchNorm1d(32)))
        self.experience, self.frames, self.steps = collections.deque(), 0, 0
        self.totals, self.array, self.store = torch.zeros(1), np.zeros(1), records()
        self.dtypes = set()

    def collect(self):
        with contextlib.suppress(threading.BrokenBarrierError):
            while True:
                TURN.wait()
                self.experience.append(self.frames)
                self.frames += 1
                self.totals += 1
                self.array += 1
                self.store[0]["seen"] += 1
                self.dtypes.add(self.first.weight.dtype)
                TURN.wait()

    def loss(self, batch):
        self.steps += 1
        self.store[1]["seen"] += 1
        weight = self.steps + len(self.experience) + self.totals.item()
        TURN.wait(20), TURN.wait(20)
        return super().loss(batch) * weight


@pytest.mark.parametrize("factor", [1.0, 1.01])
def test_another_thread_loses_no_write_and_sees_nothing_of_a_replay(factor):
    module, guard = Collecting(factor), GradGuard(every_n_steps=1, on_failure="warn", evidence=False)
    (thread := threading.Thread(target=module.collect)).start()
    try:
        fit(module, guard)
    finally:
        TURN.abort()
        thread.join()
        TURN.reset()
    run = types.SimpleNamespace(reports=guard.reports)
    assert_passes(run, at_least=3) if factor == 1 else assert_names(run, "middle.0")
    assert list(module.experience) == list(range(module.frames)) and module.frames > 6
    assert module.totals.item() == module.array[0] == module.store[0]["seen"] == module.frames
    assert module.steps == module.store[1]["seen"] == 3
    assert (module.middle[1].num_batches_tracked, module.dtypes) == (3, {torch.float32})


def test_check_model_in_a_thread_beside_the_one_that_holds_the_model():
    model, x = nn.Sequential(nn.Linear(4, 4), Fault(1.01), nn.BatchNorm1d(4)), torch.randn(8, 4)
    with ThreadPoolExecutor(1) as pool:
        report = pool.submit(check_model, model, lambda: model(x).sin().sum()).result()
    assert (report.culprit.module, model[2].num_batches_tracked) == ("1", 0)
