import csv
import logging
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import pytorch_lightning as pl
from pytorch_lightning.callbacks import RichProgressBar, TQDMProgressBar
from pytorch_lightning.loggers import CSVLogger, TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugin_util import markdown_to_safe_html
from torch import nn
from torch.utils.tensorboard import SummaryWriter

import gradguard
from gradguard import BrokenGradientError, GradGuard, Report, Site, progress
from gradguard.outputs import dashboard
from gradguard.outputs.history import History
from gradguard.outputs.markdown import as_markdown
from gradguard.report import Distance, Workings
from scripts import browser
from tests.helpers import Apply, Fault, Net, batches, fit, harmless


def events(folder):
    return EventAccumulator(str(folder), size_guidance={"scalars": 0, "images": 0, "tensors": 0}).Reload()


def series(folder, tag):
    return [(event.step, event.value) for event in events(folder).Scalars(tag)]


class Logging(Net):
    def training_step(self, batch, batch_idx):
        self.logger.experiment.add_scalar("direct", 1.0, batch_idx)
        return super().training_step(batch, batch_idx)


def test_scalars_share_the_users_step_axis_and_reach_every_logger():
    loggers = [TensorBoardLogger("a"), TensorBoardLogger("b"), CSVLogger("c")]
    fit(
        Logging(),
        GradGuard(every_n_steps=4),
        data=batches(12),
        logger=loggers,
        accumulate_grad_batches=2,
        log_every_n_steps=1,
    )
    for logger in loggers[:2]:
        assert series(logger.log_dir, "gradguard/status") == [(0, 1), (2, 1), (4, 1)]
        assert [step for step, _ in series(logger.log_dir, "loss_step")] == list(range(6))
        assert max(value for _, value in series(logger.log_dir, "gradguard/distance")) < 1e-4
        assert events(logger.log_dir).Tags()["images"] == ["gradguard/layers"]
    assert len(series(loggers[0].log_dir, "direct")) == 12
    rows = csv.DictReader(Path(loggers[2].log_dir, "metrics.csv").read_text().splitlines())
    assert [row["gradguard/coverage"] for row in rows if row["gradguard/status"]] == ["1.0"] * 3


def test_a_failure_is_on_disk_before_the_error_is_raised():
    class Reading(pl.Callback):
        def on_exception(self, trainer, module, exception):
            self.found = events(trainer.logger.log_dir)

    with pytest.raises(BrokenGradientError):
        fit(Net(2.0), reader := Reading(), GradGuard(), logger=TensorBoardLogger("logs"))
    assert reader.found.Scalars("gradguard/status")[0].value == -1
    assert b"first.weight" in reader.found.Tensors("gradguard/alerts/text_summary")[0].tensor_proto.string_val[0]
    assert set(reader.found.Tags()["images"]) == {"gradguard/layers", "gradguard/worst_tensor", "gradguard/imbalance"}


def test_an_inconclusive_check_draws_no_distance():
    logger = TensorBoardLogger("logs")
    fit(Net(Apply(lambda x: x[:: 1 + gradguard.is_checking()])), GradGuard(), logger=logger)
    assert series(logger.log_dir, "gradguard/status") == [(0, 0)]
    assert not [tag for tag in events(logger.log_dir).Tags()["scalars"] if "distance" in tag]


def test_a_logger_that_fails_does_not_end_the_run():
    class Picky(CSVLogger):
        def log_metrics(self, metrics, step=None):
            if "gradguard/status" in metrics:
                raise OSError("refused")

    assert harmless(Net, trainer=lambda: {"logger": Picky("logs")}).verdicts == ["pass"] * 3


@pytest.mark.slow
def test_a_thousand_checks_of_a_thousand_tensors_stay_small(monkeypatch):
    monkeypatch.setattr(dashboard, "REDRAW_SECONDS", 0)
    names = [f"blocks.{i // 2}.{('weight', 'bias')[i % 2]}" for i in range(1000)]
    board = dashboard.Board([writer := SummaryWriter("logs")])
    for step in range(1000):
        distances = {name: 10.0 ** -((i * step * 7919) % 83 / 10) for i, name in enumerate(names)}
        board.add(report := Report("pass", step, 1e-6, 1e-6, 0.002, _workings=Workings(distances=distances)), names)
        board.chart(report, figures := dashboard.scalars(report, 1.0, 0.01, 0), is_news=False)
        for tag, value in figures.items():
            writer.add_scalar(tag, value, step)
        if board.picture_is_stale():
            board.draw_history()
    writer.close()
    assert sum(path.stat().st_size for path in Path("logs").rglob("events*")) < 20e6
    assert sum(len(tags) for tags in events("logs").Tags().values() if isinstance(tags, list)) == 18


def test_merged_columns_keep_the_worst_distance_and_unchecked_cells_stay_empty():
    history = History(["a.weight", "b.weight"])
    for step in range(500):
        history.add(Report("pass", step, _workings=Workings(distances={"a.weight": 0.5 if step == 123 else 1e-6})))
    assert len(history.columns) <= 96
    assert [step for step, column in zip(history.steps, history.columns, strict=True) if column[0] == 0.5] == [120]
    assert all(column[1] != column[1] for column in history.columns)


HOSTILE = "a`b``*c*_d_|<img src=x onerror=alert(1)>[e](http://f)\n# g\\"


def test_names_stay_text():
    site = Site(HOSTILE, HOSTILE, HOSTILE)
    report = Report(
        "fail",
        0,
        reason=HOSTILE,
        broken={HOSTILE: Distance(1, 0)},
        culprits=(site,),
        notes=(HOSTILE,),
        evidence=HOSTILE,
    )
    for variant in (report, replace(report, verdict="inconclusive")):
        page = markdown_to_safe_html(as_markdown(variant))
        assert not any(tag in page for tag in ("<img", "<a ", "<em>", "<h1>"))
    assert markdown_to_safe_html(as_markdown(report)).count("<td>") == 2


@pytest.mark.parametrize("bar", [TQDMProgressBar, RichProgressBar])
def test_progress_gets_lines_of_its_own_beside_a_progress_bar(bar, monkeypatch, capfd):
    monkeypatch.setattr(progress, "PATIENCE", 0)
    monkeypatch.setattr(logging.getLogger(), "handlers", [])
    monkeypatch.setattr("sys.stdout", sys.stderr)
    fit(Net(), GradGuard(), bar(), enable_progress_bar=True)
    ours = [line for line in capfd.readouterr().err.replace("\r", "\n").splitlines() if "gradguard:" in line]
    assert any("still running" in line for line in ours), ours
    assert all(line.startswith("gradguard:") for line in ours), ours


@pytest.mark.skipif(not browser.CHROMIUM, reason="the browser test needs chromium on PATH, or its path in $CHROMIUM")
def test_tensorboard_shows_the_chart_the_picture_and_the_alert():
    class Breaking(Net):
        def on_train_start(self):
            self.logger.experiment.add_custom_scalars({"mine": {"my loss": ["Multiline", ["loss_step"]]}})

        def on_train_batch_start(self, batch, batch_idx):
            self.middle[0].factor = 1.5 if batch_idx == 4 else 1.0

    module = Breaking(nn.Sequential())
    module.middle.add_module("<b>$x_$", Fault())
    with pytest.raises(BrokenGradientError):
        fit(module, GradGuard(every_n_steps=1), data=batches(5), logger=TensorBoardLogger("logs"), log_every_n_steps=1)
    with browser.dashboard("logs") as board:
        page = board.page
        board.show("custom_scalars", browser.CHART, 7)
        chart = page.locator(browser.CHART, has_text="BROKEN")
        ticks = [float(tick.replace("−", "-")) for tick in chart.locator(".y-axis .tick-label").all_text_contents()]
        assert chart.locator("path[d*='L']").count() and max(ticks) >= 1
        assert not page.get_by_text("Missing Tags").count()
        assert page.get_by_text("my loss").first.is_visible()
        board.show("images", "tf-image-loader img", 3)
        assert all(
            image.evaluate("image => image.naturalWidth") > 400 for image in page.locator("tf-image-loader img").all()
        )
        board.show("text", "tf-markdown-view h3")
        alert = " ".join(page.locator("tf-markdown-view #markdown").all_inner_texts())
        for words in ("BROKEN GRADIENT", "middle.<b>$x_$", "1.50 times", "What to do next"):
            assert words in alert


def test_frozen_layers_get_no_row_until_they_are_unfrozen(monkeypatch):
    class Thawing(Net):
        def on_train_batch_start(self, batch, batch_idx):
            self.first.requires_grad_(batch_idx >= 2)

    rows, draw = [], dashboard.layers_against_steps
    monkeypatch.setattr(
        dashboard, "layers_against_steps", lambda history, state: rows.append(history.rows) or draw(history, state)
    )
    fit(Thawing(), GradGuard(every_n_steps=1), logger=TensorBoardLogger("logs"))
    assert rows == [["last"], ["first", "last"]]
