import json
import sys
import warnings
from pathlib import Path

import lightning.pytorch.cli
import numpy as np
import pytest
import pytorch_lightning.cli
import torch

from gradguard import GradGuard, GradGuardWarning, Webhook
from tests.helpers import QUIET, ROOT, Apply, Net, assert_passes, batches, fit, harmless, loader, trainer_with


def with_cut():
    return Net(Apply(lambda x: x + x.detach()))


def test_the_schedule_the_coverage_and_the_warnings_survive():
    first, second = (GradGuard(every_n_steps=4, max_tensors=2) for _ in range(2))
    with pytest.warns(GradGuardWarning, match="a cut"):
        fit(with_cut(), first).save_checkpoint("saved.ckpt")
    with warnings.catch_warnings():
        warnings.simplefilter("error", GradGuardWarning)
        fit(with_cut(), second, max_epochs=3, ckpt_path="saved.ckpt")
    assert [(report.step, report.checked[0]) for report in first.reports + second.reports] == [
        (0, "first.weight"),
        (4, "last.weight"),
        (8, "first.weight"),
    ]


def test_the_default_schedule_checks_a_resumed_run_at_once_and_does_not_start_over():
    fit(Net(), GradGuard(), data=batches(5)).save_checkpoint("saved.ckpt")
    fit(Net(), guard := GradGuard(), data=batches(5), max_epochs=4, ckpt_path="saved.ckpt")
    assert [report.step for report in guard.reports] == [5, 15]


def test_the_state_is_plain_and_versioned_and_holds_no_secret():
    fit(Net(), GradGuard(alerts=[Webhook("http://127.0.0.1:9/hooks/SECRET")])).save_checkpoint("saved.ckpt")
    state = torch.load("saved.ckpt", weights_only=True)["callbacks"]["GradGuard"]
    assert json.loads(json.dumps(state)) == state
    assert state["format_version"] == 1
    assert b"SECRET" not in Path("saved.ckpt").read_bytes()


def test_the_state_of_format_1_still_loads():
    guard, saved = GradGuard(), json.loads((ROOT / "tests/data/state-1.json").read_text())
    guard.load_state_dict(saved)
    assert guard.state_dict() == saved


def test_a_newer_state_is_no_reason_to_refuse_a_checkpoint(caplog):
    GradGuard().load_state_dict({"format_version": 99})
    assert "format version 99" in caplog.text


@pytest.mark.parametrize("guarded_first", [False, True])
def test_checkpoints_load_with_and_without_the_guard(guarded_first):
    guard = GradGuard(every_n_steps=1)
    fit(Net(), *[guard] * guarded_first).save_checkpoint("saved.ckpt")
    assert fit(Net(), *[guard] * (not guarded_first), max_epochs=2, ckpt_path="saved.ckpt").global_step == 6
    assert [report.step for report in guard.reports] == ([0, 1, 2] if guarded_first else [3, 4, 5])


def test_a_second_fit():
    guard, module = GradGuard(), Net()
    trainer = fit(module, guard)
    trainer.fit_loop.max_epochs = 2
    trainer.fit(module, loader(batches()))
    fit(Net(), guard)
    assert [report.step for report in guard.reports] == [0, 3, 0]


def test_two_guards():
    other = []

    def trainer():
        other.append(GradGuard(every_n_steps=2, include="last.*"))
        return {"callbacks": [other[-1]], "accumulate_grad_batches": 2}

    run = harmless(Net, trainer=trainer)
    assert_passes(run, at_least=3)
    assert [report.verdict for report in other[-1].reports] == ["pass"] * 2
    assert "training_step" not in vars(run.trainer.strategy)
    assert trainer_with(GradGuard(), GradGuard(include="first.*"))


class WithData(Net):
    def __init__(self):
        super().__init__()

    def train_dataloader(self):
        return loader(batches())


@pytest.mark.parametrize("package", [pytorch_lightning, lightning.pytorch])
def test_lightning_cli_with_a_yaml_file(package, monkeypatch):
    Path("config.yaml").write_text(
        """
trainer:
  callbacks:
    - class_path: gradguard.GradGuard
      init_args:
        every_n_steps: 2
        on_failure: stop
        max_overhead: 1e-2
        include: ["*.weight"]
        allow: [middle]
        evidence: false
        alerts:
          - class_path: gradguard.Webhook
            init_args: {url: "http://127.0.0.1:9/hook"}
"""
    )
    monkeypatch.setattr(sys, "argv", ["train"])
    model = WithData if package is pytorch_lightning else lightning.pytorch.LightningModule
    cli = package.cli.LightningCLI(
        model,
        run=False,
        args=["--config", "config.yaml"],
        save_config_callback=None,
        trainer_defaults={"max_epochs": 1, **QUIET},
    )
    (guard,) = cli.trainer.callbacks
    assert isinstance(guard, GradGuard)
    if package is pytorch_lightning:
        cli.trainer.fit(cli.model)
        assert [report.checked for report in guard.reports] == [("first.weight", "last.weight")] * 2


def test_numpy_numbers_as_options_leave_a_checkpoint_that_loads_safely():
    guard = GradGuard(every_n_steps=np.int64(2), max_tensors=np.int32(3), max_overhead=np.float32(0.1))
    fit(Net(), guard).save_checkpoint("last.ckpt")
    assert guard.state_key in torch.load("last.ckpt", weights_only=True)["callbacks"]
