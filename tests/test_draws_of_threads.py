"""Another thread's draws from the global generators are neither repeated nor lost."""

import queue
import random
import threading
from contextlib import suppress
from random import gauss

import numpy as np
import pytest
import torch
from torch import nn

import gradguard
from tests.helpers import Apply, Fault, Net, assert_passes, batches, first_report, harmless

DRAWS = {
    "random": lambda: random.random(),
    "an imported name": lambda: gauss(0, 1),
    "numpy": lambda: np.random.normal(),
    "a factory": lambda: torch.rand(()).item(),
    "a permutation": lambda: torch.randperm(9).tolist(),
    "in place": lambda: torch.empty(1).uniform_(2, 3).item(),
    "a like": lambda: (torch.randn_like(torch.ones(1)).item(), torch.randint_like(torch.ones(1), 5, 999).item()),
    "a distribution": lambda: torch.distributions.Categorical(torch.ones(999)).sample().item(),
}
TURN = threading.Barrier(2)


def seed():
    for set_seed in (random.seed, np.random.seed, torch.manual_seed):
        set_seed(0)


def serve(draw, drawn):
    with suppress(threading.BrokenBarrierError):
        while True:
            TURN.wait()
            drawn.append(draw())
            TURN.wait()


class Interrupted(Net):
    """The other thread draws in each replay, and so does the replay, from each generator."""

    def loss(self, batch):
        if gradguard.is_checking():
            random.random(), np.random.rand(), torch.rand(1)
            TURN.wait(20), TURN.wait(20)
        return super().loss(batch)

    def on_train_batch_start(self, *_):
        seed()


def assert_draws_as_alone(draw, trainer=None):
    (thread := threading.Thread(target=serve, args=(draw, drawn := []))).start()
    try:
        assert first_report(Interrupted(), trainer=trainer)
    finally:
        TURN.abort()
        thread.join()
        TURN.reset()
    assert drawn
    drawn.append(draw())
    seed()
    assert drawn == [draw() for _ in drawn]


@pytest.mark.parametrize("name", DRAWS)
def test_its_numbers_are_those_that_it_would_get_alone(name):
    assert_draws_as_alone(DRAWS[name])
    assert {type(module) for module in (random, np.random, torch)} == {type(queue)}
    assert "uniform_" not in vars(torch.Tensor)


@pytest.fixture
def idle_thread():
    (thread := threading.Thread(target=(done := threading.Event()).wait)).start()
    yield
    done.set()
    thread.join()


def noisy(x):
    return x * (1 + random.random() + np.random.rand()) + torch.randn_like(x) + torch.empty(32).uniform_()


def test_the_steps_own_draws_are_still_rewound(idle_thread):
    assert_passes(harmless(lambda: Net(nn.Sequential(Apply(noisy), nn.Dropout()))), at_least=3)


@pytest.mark.slow
def test_compiled_code_that_draws_is_not_compiled_again(idle_thread):
    from torch._dynamo.testing import CompileCounter

    def build():
        torch.compiler.reset()
        draws = torch.compile(
            lambda x: x + torch.rand(32) + torch.empty(32).uniform_(), backend=counters[len(built)], dynamic=False
        )
        built.append(Net(nn.Sequential(Apply(draws), Fault(1.5))))
        return built[-1]

    counters, built = [CompileCounter(), CompileCounter()], []
    assert harmless(build, data=lambda: batches(2)).verdicts == ["fail"] * 2
    assert counters[0].frame_count == counters[1].frame_count > 0
