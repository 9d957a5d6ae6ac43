"""The time limit, on a clock that moves one second with each run of the step and each pass over its tape."""

import os
import signal
from types import SimpleNamespace

import pytest
from torch import nn

from gradguard import GradGuard
from gradguard.guard import agenda
from gradguard.guard.schedule import Schedule
from gradguard.replay import replay
from tests.helpers import FIRST, Apply, Fault, Net, Notes, batches, fit, harmless

REPLAYS = Notes()


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    REPLAYS.clear()
    monkeypatch.setattr(replay, "free_the_last_replay", lambda: REPLAYS.append(None))
    for module in (agenda, replay):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=REPLAYS.__len__))


def timed(seconds, *layers, count=1):
    REPLAYS.clear()
    return harmless(lambda: Net(nn.Sequential(*layers)), {"max_seconds": seconds}, lambda: batches(count))


def test_a_check_ends_within_one_replay_and_a_proved_failure_is_never_lost():
    verdicts = []
    for seconds in range(1, 14):
        (report,) = timed(seconds, Fault(1.5)).reports
        assert len(REPLAYS) <= seconds + 1
        assert "max_seconds" in report.reason or set(report.broken) == FIRST
        verdicts.append(report.verdict)
    assert verdicts == sorted(verdicts, reverse=True) and set(verdicts) == {"inconclusive", "fail"}


def test_a_failure_whose_diagnosis_runs_out_says_so():
    timed(10_000, Fault(1.5))
    (report,) = timed(len(REPLAYS) - 1.5, Fault(1.5)).reports
    assert (report.verdict, report.culprit.module) == ("fail", "middle.0")
    assert "cut short" in report.notes[-1]


@pytest.mark.parametrize(("step", "limit"), [(0.1, 60), (3.0, 150)])
def test_the_default_is_the_longer_of_a_minute_and_50_steps(step, limit):
    schedule = Schedule(None, 0.01)
    assert schedule.patience(step) == limit
    schedule.trained(step)
    assert schedule.patience(1000) == limit


@pytest.mark.parametrize(("step", "limit"), [(0.01, 60), (1.0, 1000)])
def test_the_default_leaves_room_for_a_gpus_wide_dtypes(step, limit):
    assert Schedule(None, 0.01).patience(step, on_gpu=True) == limit


def test_sigterm_takes_effect_within_one_replay():
    def terminate(x):
        if REPLAYS:
            os.kill(os.getpid(), signal.SIGTERM)
        return x

    with pytest.raises(SystemExit):  # Lightning's answer
        fit(Net(nn.Sequential(Apply(terminate), Fault(2.0))), GradGuard(every_n_steps=1))
    assert len(REPLAYS) == 1
