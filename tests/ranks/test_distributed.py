import socket
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch

from gradguard import GradGuard
from gradguard.hosts.lightning.support import unsupported
from tests.helpers import Net, batches, bits, trainer_with
from tests.ranks import by_hand, manners, meshes, scenarios

pytestmark = pytest.mark.xdist_group("ranks")


SETS = [module.SCENARIOS for module in (scenarios, manners, by_hand, meshes)] + [meshes.FOUR]


@pytest.mark.parametrize(("scenarios", "name"), [pytest.param(each, name, id=name) for each in SETS for name in each])
def test_on_several_ranks(scenarios, name):
    scenarios.require(name)


def test_the_number_of_collectives_does_not_grow_with_the_ranks():
    assert 0 < meshes.FOUR.require("collectives_on_four_ranks") <= meshes.SCENARIOS.require("collectives_on_two_ranks")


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
