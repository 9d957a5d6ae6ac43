import copy
import dataclasses
import logging
import os
import pickle
import signal

import lightning.pytorch
import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn

import gradguard
from gradguard import BrokenGradientError, GradGuard, GradGuardWarning
from gradguard.guard.schedule import Schedule
from tests.helpers import FIRST, Apply, Fault, Net, Notes, assert_passes, batches, bits, first_report, fit, harmless


def deep(layers, factor=1.0):
    return Net(
        nn.Sequential(Fault(factor), *(part for _ in range(layers) for part in (nn.Linear(32, 32), nn.LayerNorm(32))))
    )


def test_every_n_steps_counts_batches_across_epochs():
    guard = GradGuard(every_n_steps=3)
    fit(Net(), guard, data=batches(4), max_epochs=3)
    assert [report.step for report in guard.reports] == [0, 3, 6, 9]


def test_the_default_checks_early_batches():
    guard = GradGuard()
    fit(Net(), guard, data=batches(20))
    assert [report.step for report in guard.reports] == [0, 3, 15]


@pytest.mark.parametrize("budget", [0.01, 0.05])
@pytest.mark.parametrize("watch", [0.0, 0.004])
def test_the_default_schedule_spends_its_budget_and_no_more(budget, watch):
    schedule = Schedule(None, budget)
    for batch in range(20_000):
        due = schedule.claim(batch)
        schedule.trained(1.0)
        schedule.watch_seconds += watch
        if due:
            schedule.check_seconds += 4.0
            schedule.checked(batch, 4.0)
    assert 0.8 * budget < schedule.overhead <= 0.9 * budget


def test_both_lightning_packages_accept_the_bare_callback():
    class Other(lightning.pytorch.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(8, 4)

        def training_step(self, batch, batch_idx):
            self.log("loss", loss := F.cross_entropy(self.layer(batch[0]), batch[1]))
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    assert_passes(harmless(Other, package=lightning.pytorch), at_least=3)
    for package in (pl, lightning.pytorch):
        assert isinstance(package.Trainer(callbacks=GradGuard(), logger=False).callbacks[0], GradGuard)


@dataclasses.dataclass
class Example:
    features: dict
    names: list


class Structured(Net):
    def training_step(self, batch, batch_idx):
        x = batch.features.pop("x").mul_(2)
        batch.names.append("seen")
        return F.cross_entropy(self(x), batch.features["y"]) * len(batch.names)


def test_a_structured_batch_that_the_step_mutates():
    assert_passes(
        harmless(Structured, data=lambda: [Example({"x": x, "y": y}, ["a"]) for x, y in batches()]), at_least=3
    )


def test_a_bounded_sample_covers_every_tensor_in_the_stated_number_of_checks():
    guard, module = GradGuard(every_n_steps=1, max_tensors=5), deep(3)
    fit(module, guard, data=batches(4))
    assert [len(report.checked) for report in guard.reports] == [5] * 4
    assert {name for report in guard.reports for name in report.checked} == set(dict(module.named_parameters()))


def test_include_and_exclude_narrow_the_sample():
    assert first_report(Net(), include="*.weight", exclude=["last.*"]).checked == ("first.weight",)
    assert first_report(Net(2.0), exclude="first.*").verdict == "pass"


def test_tied_frozen_and_unused_parameters_pass():
    def build():
        module = Net(nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 32)))
        module.middle[2].weight, module.spare = module.middle[0].weight, nn.Linear(2, 2)
        module.first.requires_grad_(False)
        return module

    report = harmless(build).reports[0]
    assert report.verdict == "pass"
    assert report.checked == ("middle.0.weight", "middle.0.bias", "middle.2.bias", "last.weight", "last.bias")
    assert report.unexercised == ("spare.weight", "spare.bias")


def test_the_distance_is_the_relative_one():
    report = first_report(Net(0.5))
    assert report.distance == pytest.approx(1 / 3, rel=1e-4)
    assert report.broken["first.bias"].distance == pytest.approx(1 / 3, rel=1e-4)
    assert report.error_bar < 1e-4


def test_one_tensor_of_a_hundred_that_is_one_percent_off_is_caught():
    class OneOff(nn.Linear):
        def forward(self, x):
            return F.linear(x, self.weight, Fault(1.01)(self.bias))

    module = deep(25)
    module.middle[21] = OneOff(32, 32)
    assert list(first_report(module).broken) == ["middle.21.bias"]


def test_a_passing_check_takes_as_many_forwards_for_500_tensors_as_for_10():
    class Wide(nn.Module):
        def __init__(self, count):
            super().__init__()
            self.branches = nn.ModuleList(nn.Linear(32, 32) for _ in range(count))

        def forward(self, x):
            modes.append(torch.is_grad_enabled())
            return sum(branch(x) for branch in self.branches) / len(self.branches)

    class Modes:
        seen = Notes()
        append = seen.append

    modes, counts = Modes(), []
    for count in (3, 248):
        Modes.seen.clear()
        assert first_report(Net(Wide(count))).verdict == "pass"
        counts.append(list(Modes.seen))
    assert counts[0] == counts[1] == [True] * 3  # the real one, the recording, and the audit


@pytest.mark.parametrize("on_failure", ["raise", "stop"])
def test_a_failure_ends_the_fit_before_the_update(on_failure):
    module, guard = Net(1.01), GradGuard(on_failure=on_failure)
    before = [bits(p) for p in module.parameters()]
    with pytest.raises(BrokenGradientError) if on_failure == "raise" else pytest.warns(GradGuardWarning) as caught:
        trainer = fit(module, guard, min_epochs=3, max_epochs=3, min_steps=5)
    assert [bits(p) for p in module.parameters()] == before
    assert len(guard.reports) == 1
    if on_failure == "stop":
        assert (trainer.state.finished, trainer.global_step, trainer.min_epochs) == (True, 0, 3)
    else:
        error = pickle.loads(pickle.dumps(caught.value))
        assert set(error.report.broken) == FIRST
        assert str(error) == str(caught.value)
        assert all(name in str(error) for name in FIRST)


def test_warn_goes_on_and_says_a_lasting_fault_once():
    with pytest.warns(GradGuardWarning) as caught:
        run = harmless(lambda: Net(2.0))
    assert run.verdicts == ["fail"] * 3
    assert sum("disagrees" in str(warning.message) for warning in caught) == 1


class Measured(Net):
    def __init__(self):
        super().__init__(nn.Sequential(nn.BatchNorm1d(32), nn.Dropout(0.5)))
        self.accuracy, self.scores, self.seen = (
            torchmetrics.Accuracy("multiclass", num_classes=4),
            torchmetrics.CatMetric(),
            [],
        )

    def training_step(self, batch, batch_idx):
        logits = self(batch[0])
        self.accuracy(logits, batch[1])
        self.scores.update(logits.detach()[:, 0])
        self.log_dict({"accuracy": self.accuracy}, on_epoch=True)
        self.seen.append(logits.sum().item())
        return {"loss": F.cross_entropy(logits, batch[1]), "logits": logits}

    def trace(self):
        return self.seen, bits(self.scores.compute())


def test_metrics_and_python_state_are_untouched_and_their_detaches_are_no_cuts():
    run = harmless(Measured)
    assert_passes(run, at_least=3)
    assert not any(report.cuts for report in run.reports)


def failing_in_wide_replays(error):
    def act(x):
        if gradguard.is_checking():
            torch.rand(3)
            raise error
        return x

    return Net(nn.Sequential(nn.BatchNorm1d(32), Apply(act)))


@pytest.mark.parametrize(
    ("error", "reason"), [(KeyError("boom"), "KeyError: 'boom'"), (torch.OutOfMemoryError("no room"), "out of memory")]
)
def test_an_error_inside_a_check_is_inconclusive_and_said_once(error, reason):
    with pytest.warns(GradGuardWarning) as caught:
        run = harmless(lambda: failing_in_wide_replays(error))
    assert run.verdicts == ["inconclusive"] * 3
    assert reason in run.reports[0].reason
    messages = [str(warning.message) for warning in caught if warning.category is GradGuardWarning]
    assert len(messages) == 2
    assert "without a single conclusive check" in messages[1]


@pytest.mark.parametrize("by_signal", [False, True])
def test_ctrl_c_restores_everything_and_propagates(by_signal):
    class Interrupted(Net):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            if gradguard.is_checking():
                if not by_signal:
                    raise KeyboardInterrupt
                os.kill(os.getpid(), signal.SIGINT)
            return loss

    module = Interrupted(nn.BatchNorm1d(32))
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    twin, parameters = copy.deepcopy(module), list(module.parameters())
    twin.loss(batches()[0])
    try:
        with pytest.raises(SystemExit):  # Lightning's answer to Ctrl-C
            fit(module, GradGuard())
    finally:
        signal.signal(signal.SIGINT, handler)
    assert all(now is then for now, then in zip(module.parameters(), parameters, strict=True))
    assert [bits(t) for t in module.state_dict().values()] == [bits(t) for t in twin.state_dict().values()]
    assert "log" not in vars(module)
    assert not gradguard.is_checking()


def test_running_out_of_memory_while_the_real_gradient_is_copied(monkeypatch):
    def to(tensor, *args, original=torch.Tensor.to, **kwargs):
        if tensor.shape == (32, 8) and torch._C._current_autograd_node() is not None:
            raise torch.OutOfMemoryError("no room")
        return original(tensor, *args, **kwargs)

    monkeypatch.setattr(torch.Tensor, "to", to)
    run = harmless(Net, data=lambda: batches(2), accumulate_grad_batches=2)
    assert run.verdicts == ["pass", "inconclusive"]
    assert "out of memory" in run.reports[1].reason


def test_a_step_that_cannot_be_repeated_is_inconclusive():
    class Drifting(Net):
        calls = Notes()

        def loss(self, batch):
            self.calls.append(None)
            return super().loss(batch) * len(self.calls)

    report = first_report(Drifting())
    assert report.verdict == "inconclusive"
    assert "is_checking()" in report.reason
    assert "loss_fn" in report.reason


def test_an_unsupported_set_up_is_inconclusive_once():
    class Fetching(Net):
        def training_step(self, dataloader_iter):
            return self.loss(next(dataloader_iter)[0])

    run = harmless(Fetching)
    assert run.verdicts == ["inconclusive"]
    assert "dataloader_iter" in run.reports[0].reason


def test_a_healthy_run_says_two_lines(caplog):
    with caplog.at_level(logging.INFO, "gradguard"):
        fit(Net(), GradGuard(), data=batches(5))
    first, last = (record.getMessage() for record in caplog.records if record.name == "gradguard")
    assert all(part in first for part in ("pass", "distance", "4 tensors", "0.2%", "It took", "in 3 batches"))
    assert all(part in last for part in ("2 pass, 0 fail, 0 inconclusive", "100%", "0 cuts", "s, mostly for the early"))


def test_fast_dev_run_is_a_preflight():
    with pytest.raises(BrokenGradientError):
        fit(Net(2.0), GradGuard(), fast_dev_run=True)


def test_nothing_of_the_guard_stays_on_the_trainer():
    trainer = fit(module := Net(), guard := GradGuard())
    assert not {"training_step", "backward"} & {*vars(trainer.strategy), *vars(trainer.precision_plugin)}
    assert not trainer.optimizers[0]._optimizer_step_pre_hooks
    assert not any(parameter._backward_hooks for parameter in module.parameters())
    assert len(pickle.loads(pickle.dumps(guard)).reports) == 1


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"on_failure": "riase"}, ValueError, "Did you mean 'raise'"),
        ({"cuts": "error"}, ValueError, "'warn', 'fail'"),
        ({"every_n_steps": 0}, ValueError, "at least 1"),
        ({"every_n_steps": 2.5}, TypeError, "whole number"),
        ({"every_n_steps": True}, TypeError, "whole number"),
        ({"max_overhead": 5}, ValueError, "0.01 for 1%"),
        ({"max_overhead": float("nan")}, ValueError, "max_overhead"),
        ({"max_seconds": 0}, ValueError, "above 0"),
        ({"max_seconds": "1m"}, TypeError, "number of seconds"),
        ({"evidence": "nowhere://x"}, ValueError, "cannot be opened"),
        ({"max_tensors": -1}, ValueError, "max_tensors"),
        ({"include": [3]}, TypeError, "globs"),
        ({"allow": [nn.Tanh()]}, TypeError, "classes"),
        ({"alerts": ["https://example.com/secret"]}, TypeError, "Webhook"),
        ({"evidence": 3}, TypeError, "folder"),
        ({"loss_fn": 3}, TypeError, "loss_fn"),
        ({"every_n_step": 3}, TypeError, "Did you mean 'every_n_steps'"),
    ],
)
def test_a_wrong_option_is_refused_at_construction(options, error, words):
    with pytest.raises(error, match=words):
        GradGuard(**options)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"include": ["frist.*"]}, "closest names are 'first"),
        ({"exclude": ["last"]}, r"write 'last\.\*'"),
        ({"allow": ["midle"]}, "closest names are 'middle'"),
        ({"allow": ["tests.helpers.Scael"]}, "Nor is it the path of a class.*Scael"),
        ({"allow": ["tests.helpers.batches"]}, "Nor is it a Module"),
        ({"include": "first.*", "exclude": "*"}, "no parameter to check"),
    ],
)
def test_a_glob_that_matches_nothing_is_refused_at_set_up(options, words):
    with pytest.raises(ValueError, match=words):
        fit(Net(), GradGuard(**options))


def test_a_flat_loss_is_warned_of():
    with pytest.warns(GradGuardWarning, match="no sampled parameter had a gradient"):
        fit(Net(), guard := GradGuard(loss_fn=lambda module, batch: 0 * module.loss(batch)), data=batches(6))
    assert [(report.verdict, len(report.unexercised)) for report in guard.reports] == [("inconclusive", 4)]


def test_a_preflight_that_a_zero_layer_blinds_says_so(caplog):
    def build():
        module = deep(2, factor=2.0)
        nn.init.zeros_(module.last.weight)
        return module

    with pytest.warns(GradGuardWarning, match="10 of 12 tensors had no gradient.*fast_dev_run=4"):
        fit(build(), GradGuard(), fast_dev_run=True)
    assert "17% of parameter tensors covered (not first.weight, first.bias" in caplog.text
    with pytest.raises(BrokenGradientError):
        fit(build(), GradGuard(), data=batches(4), fast_dev_run=4)


def test_one_line_that_several_modules_run_gets_one_row():
    report = first_report(Net(nn.Sequential(Fault(2.0), nn.Linear(32, 32), Fault(2.0))))
    assert len(report.culprits) == 2
    (row,) = (line for line in str(report).splitlines() if "where" in line)
    assert "middle.0" in row and "middle.2" in row
