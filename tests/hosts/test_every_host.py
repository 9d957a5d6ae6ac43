"""What the guard promises, in each host."""

import json
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import gradguard
from gradguard import BrokenGradientError, GradGuardWarning
from tests.dashboard.runs import rows_in
from tests.helpers import Apply, Net, bits
from tests.hosts import loops
from tests.hosts.loops import HOSTS, Model, step_of, trainer_for

every_host = pytest.mark.parametrize("host", HOSTS)
EACH = {"every_n_steps": 1}


def trace(model):
    return [*map(bits, model.state_dict().values()), model.calls, bits(torch.get_rng_state())]


def weights(model):
    return list(map(bits, model.parameters()))


@every_host
def test_a_correct_run_passes_and_is_unchanged(host):
    host(bare := Model(), None)
    expected, guard = trace(bare), host(guarded := Model(), EACH)
    assert [(report.verdict, len(report.checked)) for report in guard.reports] == [("pass", 6)] * 4
    assert trace(guarded) == expected


@every_host
def test_the_default_schedule_and_its_state(host):
    guard = host(Model(), {})
    assert len(guard.reports) == 2
    assert json.loads(json.dumps(guard.state_dict()))["schedule"]["next_batch"] == 15


@every_host
def test_a_fault_is_named_and_alerted_before_any_update(host):
    heard = []
    with pytest.raises(BrokenGradientError) as caught:
        host(model := Model(1.02), {"alerts": [heard.append]})
    report, name = caught.value.report, {loops.lightning: "Grad", loops.transformers: "Transformers"}.get(host, "Loop")
    assert (report.culprit.module, report.step, heard) == ("middle", 0, [report])
    assert f"{name}Guard(" in str(report)
    assert weights(model) == weights(Model())


@every_host
def test_stop_ends_the_run_without_the_update(host):
    guard = host(model := Model(1.02), {**EACH, "on_failure": "stop"})
    assert [report.verdict for report in guard.reports] == ["fail"]
    assert weights(model) == weights(Model())


@every_host
def test_the_gradient_under_test_is_the_real_one(host):
    def only_for_real(x):
        if not gradguard.is_checking():
            x.register_hook(lambda grad: 1.5 * grad)
        return x

    with pytest.raises(BrokenGradientError):
        host(Model(middle=Apply(only_for_real)), {})


@every_host
def test_the_dashboard_is_in_the_runs_own_folder(host):
    guard = host(Model(), {"every_n_steps": 2})
    folders = {path.parent for path in Path("logs").rglob("events*")}
    (events,) = [EventAccumulator(str(folder)).Reload() for folder in folders]
    assert [event.step for event in events.Scalars("gradguard/distance")] == [report.step for report in guard.reports]
    assert len(guard.reports) == 2 and [row["state"] for row in rows_in("logs")] == ["healthy"]


class LateNan(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x + (0 * x).sqrt() if self.calls >= 2 else x


@pytest.mark.parametrize("host", [host for host in HOSTS if host is not loops.scaled])
def test_a_nan_between_checks_is_named_before_its_update(host):
    with pytest.raises(BrokenGradientError) as caught:
        host(model := Model(middle=LateNan()), {"every_n_steps": 100})
    assert caught.value.report.culprit.module == "middle"
    assert all(parameter.isfinite().all() for parameter in model.parameters())


def test_a_scaler_may_discard_a_nan():
    guard = loops.scaled(Model(middle=LateNan()), {"every_n_steps": 100})
    assert [report.verdict for report in guard.reports] == ["pass"]


@pytest.mark.parametrize("host", HOSTS[1:])
def test_recheck_confirms_a_fix(host):
    with pytest.raises(BrokenGradientError) as caught:
        host(Model(1.02), {})
    folder = caught.value.report.evidence
    assert Path(folder).resolve().is_relative_to(Path("logs").resolve())
    for factor, verdict in ((1.02, "fail"), (1.0, "pass")):
        model = Model(factor).eval()
        before, step = weights(model), trainer_for(model) if host is loops.transformers else step_of(model)
        assert gradguard.recheck(folder, model, step=step).verdict == verdict
        assert weights(model) == before and not model.training
    with pytest.raises(TypeError, match="step="):
        gradguard.recheck(folder, model)


@pytest.mark.parametrize("host", [loops.plain, loops.transformers])
def test_a_set_up_that_is_not_checked_is_declined_with_one_warning(host):
    with pytest.warns(GradGuardWarning) as warned:
        guard = host(type("PipelineEngine", (Model,), {"module": property(lambda self: self.last)})(2.0), EACH)
    assert [report.verdict for report in guard.reports] == ["inconclusive"]
    assert sum("PipelineEngine" in str(warning.message) for warning in warned) == 1


def test_a_guard_in_the_wrong_place_names_the_right_one():
    from lightning_fabric import Fabric

    model = Model()
    optimizer = torch.optim.SGD(model.parameters())
    for guard in (gradguard.GradGuard(), gradguard.LoopGuard(model, optimizer)):
        with pytest.raises(TypeError, match=r"use .*TransformersGuard"):
            trainer_for(model, guard)
    with pytest.warns(GradGuardWarning, match="LoopGuard"):
        Fabric(accelerator="cpu", callbacks=[gradguard.GradGuard()]).setup(model, optimizer)
    with pytest.raises(TypeError, match="use GradGuard"):
        loops.fit(Net(), gradguard.TransformersGuard())
