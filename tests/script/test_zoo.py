"""The zoo as plain scripts, held to what ``tests/test_zoo.py`` asks under Lightning."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import gradguard
from tests.helpers import bits
from tests.test_zoo import assert_located, at_each_precision
from tests.zoo.faults import CASES
from tests.zoo.healthy import HEALTHY

pytestmark = pytest.mark.slow


def train(build, case, precision):
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    holder, generator = torch.nn.ModuleDict({"model": build()}), torch.Generator().manual_seed(0)
    optimizer = torch.optim.Adam([p for p in holder.parameters() if p.requires_grad], 3e-3)
    for _ in range(41):
        batch = case.batch(generator)
        with torch.autocast("cpu", enabled=precision == "bf16-mixed", cache_enabled=False):
            loss = holder.model(*batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return [bits(value) for value in (*holder.state_dict().values(), torch.rand(1))]


def reports_on(build, case, precision):
    with gradguard.watch(every_n_steps=40, on_failure="warn", evidence=False) as guard:
        guarded = train(build, case, precision)
    assert guarded == train(build, case, precision)
    return guard.reports


@at_each_precision(HEALTHY)
def test_correct_models_pass(case, precision, monkeypatch):
    if case.name == "stateful_rnn" and precision == "bf16-mixed":  # oneDNN's LSTM needs a CPU with bfloat16
        monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    reports = reports_on(case.build, case, precision)
    assert len(reports) >= 2 and all(report and bool(report.cuts) == case.cut for report in reports), reports


@at_each_precision(CASES)
def test_faults_are_located(case, precision):
    assert_located(SimpleNamespace(reports=reports_on(lambda: case.build(True), case, precision)), case)
