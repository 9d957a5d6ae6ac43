import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch

from gradguard import GradGuard
from gradguard.hosts.lightning.support import unsupported
from tests.helpers import ROOT, Net, batches, bits, trainer_with
from tests.ranks.scenarios import SCENARIOS

pytestmark = pytest.mark.xdist_group("ranks")


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    shared = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": "2",
        "GLOO_SOCKET_IFNAME": socket.if_nameindex()[0][1],
    }
    ranks = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.ranks.scenarios"],
            cwd=folder,
            env={**os.environ, **shared, "PYTHONPATH": str(ROOT), "RANK": str(rank), "LOCAL_RANK": str(rank)},
        )
        for rank in range(2)
    ]
    try:
        for rank in ranks:
            rank.wait(timeout=300)
    finally:
        for rank in ranks:
            rank.kill()
    return [json.loads((folder / f"rank-{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("name", SCENARIOS)
def test_two_ranks(results, name):
    for rank in results:
        assert "error" not in rank[name], rank[name]["error"]
    assert results[0][name] == results[1][name]


class Telling(pl.Callback):
    def on_train_end(self, trainer, module):
        reports = [report for guard in trainer.callbacks if isinstance(guard, GradGuard) for report in guard.reports]
        Path(f"told-{trainer.global_rank}").write_text(
            " ".join(f"{r.verdict}:{r.culprit and r.culprit.module}" for r in reports)
        )


def test_ddp_spawn(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_nameindex()[0][1])

    def train(factor, *guards):
        torch.manual_seed(0)
        module, data = Net(factor), torch.utils.data.TensorDataset(*batches(1, 64)[0])
        trainer_with(*guards, Telling(), strategy="ddp_spawn", devices=2).fit(
            module, torch.utils.data.DataLoader(data, 16)
        )
        return [bits(p) for p in module.parameters()], Path("told-1").read_text()

    assert train(1.0, GradGuard(every_n_steps=1)) == (train(1.0)[0], "pass:None pass:None")
    assert train(1.01, guard := GradGuard(on_failure="stop"))[1] == "fail:middle"
    assert [report.culprit.module for report in guard.reports] == ["middle"]


@pytest.mark.parametrize("name", ["FSDPStrategy", "DeepSpeedStrategy"])
def test_strategies_that_have_not_been_run_are_left_alone(name):
    trainer, kind = trainer_with(), getattr(pl.strategies, name)
    trainer._accelerator_connector.strategy = kind.__new__(kind)
    assert f"{name} is not supported yet" in unsupported(trainer, Net())
