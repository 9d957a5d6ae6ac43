import gc
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradguard
from gradguard.command import main
from gradguard.command.options import PROBLEMS
from gradguard.hosts.script.recovery import recording
from gradguard.report import Kind
from tests.helpers import Scale
from tests.script.running import execute, line_of, watched

TWO = """
encoder, head = mlp(4, 4, Fused()), nn.Linear(4, 1)
optimizer = torch.optim.Adam([*encoder.parameters(), *head.parameters()])
for step in range(STEPS):
    x = torch.randn(16, 4)
"""


def two_models(*lines, steps=2):
    return TWO.replace("STEPS", str(steps)) + "".join(f"    {line}\n" for line in lines)


PLAIN = two_models("update(optimizer, head(encoder(x)).square().mean())")


def test_names_are_the_scripts_variables():
    script = """
    class Agent:
        def __init__(self):
            self.nets, self.alpha = {"actor": mlp(4, 1, Fused())}, torch.zeros(1, requires_grad=True)
            self.optimizer = torch.optim.Adam([*self.nets["actor"].parameters(), self.alpha, shift])
        def learn(self):
            update(self.optimizer, (self.nets["actor"](torch.randn(8, 4)) * self.alpha.exp() + shift).square().mean())
    shift = nn.Parameter(torch.ones(1))
    (agent := Agent()).learn()
    """
    assert {"agent.alpha", "shift", "0.weight"} <= set(watched(script).reports[0].checked)
    report = watched(PLAIN, 1.05).reports[0]
    assert (report.culprit.module, set(report.broken)) == ("encoder.2", {"encoder.0.weight", "encoder.0.bias"})


@pytest.mark.parametrize("allow", ["Skew", "Fused", "encoder.2", "2"])
def test_allow_takes_a_class_by_its_name_and_a_module_with_or_without_its_variable(allow):
    assert all(watched(PLAIN, 1.05, allow=[allow]).reports)


def test_a_glob_selects_and_one_that_matches_nothing_is_refused():
    assert set(watched(PLAIN, include="head.*").reports[0].checked) == {"head.weight", "head.bias"}
    with pytest.raises(ValueError, match="matches no parameter"):
        watched(PLAIN, exclude="decoder.*")


CUTS = {
    "detach": ["features = encoder(x).detach()"],
    "no_grad": ["with torch.no_grad():", "    features = encoder(x)"],
    ".data": ["features = encoder(x).data.requires_grad_()"],
}


@pytest.mark.parametrize("operation", CUTS)
def test_a_cut_between_modules_that_starves_one_fails_at_its_line(operation):
    report = watched(two_models(*CUTS[operation], "update(optimizer, head(features).square().mean())")).reports[0]
    assert (report.verdict, report.culprit.operation) == ("fail", operation), report
    assert report.culprit.location.endswith(line_of(CUTS[operation][0]))


def test_a_partial_cut_is_listed_and_a_scripts_filter_for_warnings_sees_nothing(capsys):
    script = two_models("update(optimizer, (head(out := encoder(x)) - out.detach()[:, :1]).square().mean())")
    with warnings.catch_warnings():
        warnings.simplefilter("error", gradguard.GradGuardWarning)
        (report,) = watched(script).reports
    assert report and report.cuts[0].location.endswith(line_of("out.detach()"))
    assert "a cut in" in capsys.readouterr().err


def test_a_sample_is_told_from_other_cuts():
    sample = "noisy = torch.distributions.Normal(out := encoder(x), 1).sample()"
    (cut,) = watched(two_models(sample, "update(optimizer, head(noisy + out).square().mean())")).reports[0].cuts
    assert "rsample()" in cut.operation and cut.location.endswith(line_of(sample))


def test_a_loss_that_is_made_of_a_number_is_no_pass_and_is_said_to_train_nothing(capsys):
    reports = watched(
        two_models("update(optimizer, torch.tensor(encoder(x).mean().item(), requires_grad=True))")
    ).reports
    assert not any(reports) and "so it trains nothing" in capsys.readouterr().err


def test_a_hook_that_is_registered_after_its_tensor_was_used_is_named():
    lines = ["loss = head(out := encoder(x)).square().mean()", "out.register_hook(lambda g: g * 1.05)"]
    report = watched(two_models(*lines, "update(optimizer, loss)")).reports[0]
    assert report.culprit.location.endswith(line_of("register_hook")), report


SLIPS = {
    "stale": ["head(encoder(x)).square().mean().backward()", "optimizer.step()"],
    "dropped": ["head(encoder(x)).square().mean().backward()", "optimizer.zero_grad()", "optimizer.step()"],
    "altered": [
        "scaler = torch.amp.GradScaler('cpu') if step == 0 else scaler",
        "optimizer.zero_grad(), scaler.scale(head(encoder(x)).square().mean()).backward()",
        "nn.utils.clip_grad_norm_(optimizer.param_groups[0]['params'], 1.0), scaler.step(optimizer), scaler.update()",
    ],
    "unoptimized": [
        "extra = nn.Linear(4, 4) if step == 0 else extra",
        "extra.zero_grad()",
        "update(optimizer, head(encoder(extra(x))).square().mean())",
    ],
}


@pytest.mark.parametrize("kind", SLIPS)
def test_problems_are_found(kind):
    reports = watched(two_models(*SLIPS[kind], steps=6)).reports
    assert {problem.kind for report in reports for problem in report.problems} == {kind}, reports


@pytest.mark.parametrize(("every_n_steps", "operation"), [(None, "every_n_steps=30"), (30, "backward of sqrt")])
def test_a_nan_gradient_stops_the_script_before_the_update(every_n_steps, operation):
    script = two_models("update(optimizer, (head(encoder(x)).square() * (step != 30)).sqrt().mean())", steps=40)
    with pytest.raises(gradguard.BrokenGradientError, match="not finite") as caught:
        watched(script, on_failure="raise", every_n_steps=every_n_steps, max_overhead=1e-6)
    assert caught.value.report.step == 30
    assert operation in str(caught.value)


def test_a_place_that_comes_late_gets_its_own_early_checks():
    script = two_models(
        "if step < 100 or step % 10:",
        "    head(x).square().mean().backward()",
        "else:",
        "    head(encoder(x)).square().mean().backward()",
        "optimizer.step(), optimizer.zero_grad()",
        steps=125,
    )
    assert [report.step for report in watched(script, 1.05, max_overhead=1e-6).reports if not report] == [110]


def test_stop_ends_the_script_before_the_update():
    with pytest.raises(SystemExit, match="1"):
        watched(PLAIN, 1.05, on_failure="stop")


def test_a_failure_that_the_script_swallows_is_said_at_the_end(capsys):
    script = two_models("try: update(optimizer, head(encoder(x)).square().mean())", "except RuntimeError: pass")
    watched(script, 1.05, on_failure="raise")
    assert "Skew.backward" in capsys.readouterr().err


def test_backward_inside_compiled_code_is_no_pass_and_changes_nothing():
    script = two_models("train(x)", steps=4).replace(
        "for step",
        "train = torch.compile(lambda x: update(optimizer, head(encoder(x)).mean()), backend='eager')\nfor step",
    )
    script += "show(encoder, head)"
    plain, guard = execute(script), watched(script)
    assert guard.printed == plain and "inside compiled code" in guard.reports[0].reason


def test_a_scripts_own_guard_and_checks_go_on_as_they_are():
    script = """
    import gradguard
    model, x = mlp(4, 1, Fused()), torch.randn(8, 4)
    optimizer = torch.optim.Adam(model.parameters())
    print(gradguard.check_model(model, lambda: model(x).square().mean()).verdict)
    with gradguard.LoopGuard(model, optimizer, every_n_steps=2) as guard:
        for _ in range(3):
            update(optimizer, guard.run(lambda: model(x).square().mean()))
    print([report.step for report in guard.reports])
    """
    assert watched(script).printed == "pass\n[0, 2]\n"


def fit(model, steps, factor=1.0):
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(steps):
        optimizer.zero_grad()
        F.mse_loss(Scale.apply(model(torch.randn(8, 4)), factor), torch.randn(8, 1)).backward()
        optimizer.step()
    return optimizer


@pytest.mark.parametrize("steps", [1, 4, 20])
def test_a_model_that_is_dropped_is_freed_and_the_next_is_checked(steps):
    with gradguard.watch(max_overhead=1e-6) as guard:
        for _ in range(2):
            model = nn.Sequential(nn.Linear(4, 1))
            optimizer = fit(model, steps)
            with torch.no_grad():
                model(torch.randn(8, 4))
            gone = [weakref.ref(each) for each in (model, model[0].weight, optimizer)]
            del model, optimizer
            gc.collect()
            assert [each() for each in gone] == [None] * 3
    assert {0, steps} <= {report.step for report in guard.reports if report.checked == ("0.weight", "0.bias")}


@pytest.mark.parametrize("has_grad", [False, True])
def test_a_long_evaluation_is_not_kept(has_grad):
    with gradguard.watch() as guard:
        model, total, kept = nn.Linear(4, 1), 0, []
        with torch.set_grad_enabled(has_grad):
            for _ in range(1000):
                kept.append(out := model(torch.randn(7, 4)).detach())
                total += F.mse_loss(out, torch.randn(7, 1))
        gc.collect()
        batches = [each for each in gc.get_objects() if type(each) is torch.Tensor and each.shape == (7, 4)]
        assert len(batches) <= recording.MOST_UNTRACKED / 2
        fit(model, 1)
    assert guard.reports[0]


def test_a_large_batch_that_is_overwritten_is_checked_from_the_next_step():
    with gradguard.watch() as guard:
        model = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(1100, 1))
        for _ in range(2):
            model(torch.randn(1000, 1100).sub_(1)).square().mean().backward()
    assert [report.verdict for report in guard.reports] == ["pass"]


def test_evidence_confirms_the_fix():
    model = nn.Linear(4, 1)
    with pytest.raises(gradguard.BrokenGradientError) as caught, gradguard.watch():
        fit(model, 1, 1.05)
    for factor, verdict in (1.05, "fail"), (1.0, "pass"):
        step = lambda batch: F.mse_loss(Scale.apply(model(batch[0]), factor), batch[1])  # noqa: B023, E731
        assert gradguard.recheck(caught.value.report.evidence, model, step=step).verdict == verdict


def test_closing_leaves_pytorch_as_it_was():
    def state():
        names = torch.Tensor.backward, torch.autograd.backward, nn.Module.__call__, torch.optim.Optimizer.__init__
        return [*map(id, names), torch.overrides.has_torch_function((torch.ones(1),))]

    before = state()
    with gradguard.watch():
        fit(nn.Linear(4, 1), 2)
    assert state() == before


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("", "name a script"),
        ("missing.py", "no file 'missing.py'"),
        (".", "without a __main__.py"),
        ("python train.py", "leave out 'python'"),
        ("-m no_such_module", "no module named"),
        ("-m train.py", "Leave out -m"),
        ("--every 3 train.py", "--every"),
        ("--every_n_steps=0 train.py", "at least 1"),
        ("--max-overhead 5 train.py", "at most 1"),
        ("--max-seconds nan train.py", "above 0"),
        ("--include ^encoder train.py", "cannot match"),
        ("--exclude a.*,b.* train.py", "once for each"),
        ("--include= train.py", "cannot match"),
        ("--allow problem:stael train.py", "stale"),
        ("--alerts hooks.example train.py", "http"),
        ("--json train.py train.py", "a file for the reports"),
        ("--json nowhere/out.json train.py", "a folder that exists"),
        ("--log-dir train.py/logs train.py", "no folder"),
    ],
)
def test_bad_input_is_a_usage_error_before_the_script_starts(words, said, capsys, tmp_path):
    (tmp_path / "train.py").write_text("raise AssertionError")
    with pytest.raises(SystemExit, match="2"):
        main(["run", *words.split()])
    assert said in capsys.readouterr().err
    assert Kind.__args__ == PROBLEMS


def test_a_script_is_not_told_of_an_option_that_it_cannot_give():
    clock = "import time\nclass Timed(nn.Tanh):\n    def forward(self, x): return x * (1 + time.time_ns() % 1009)\n"
    (report, *_) = watched(clock + PLAIN.replace("Fused()", "Timed()")).reports
    assert "is_checking()" in report.reason and "loss_fn" not in report.reason
