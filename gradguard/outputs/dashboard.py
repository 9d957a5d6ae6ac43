"""Scalars for every logger, and charts, pictures and text for TensorBoard."""

import os
import time
import warnings
from collections.abc import Sequence
from math import isfinite, log10
from typing import Any

from gradguard.outputs.heatmap import layers_against_steps
from gradguard.outputs.history import SMALLEST, History
from gradguard.outputs.markdown import as_markdown
from gradguard.report import Report

STATUS = {"pass": 1.0, "inconclusive": 0.0, "fail": -1.0}
_OWN = ("status", "coverage", "smallest_fault", "overhead")
REDRAW_SECONDS = 60.0
MOST_FAILURES_DRAWN = 30


def scalars(report: Report, coverage: float, overhead: float, problems: int) -> dict[str, float]:
    """An inconclusive check has no distance, so that it cannot draw as a healthy point."""
    values = {"status": STATUS[report.verdict], "coverage": coverage, "overhead": overhead, "problems": problems}
    if report.verdict != "inconclusive":
        values["distance"] = report.distance
        if isfinite(report.smallest_fault):
            values["smallest_fault"] = report.smallest_fault
    return {f"gradguard/{name}": value for name, value in values.items()}


def problem_scalars(report: Report, problems: int) -> dict[str, float]:
    return {"gradguard/status": STATUS[report.verdict], "gradguard/problems": problems}


def chart_scalars(report: Report) -> dict[str, float]:
    """What only the charts need: logarithms, and a zero that anchors their axes."""
    values = {"zero": 0.0}
    if report.verdict != "inconclusive":
        distances = {
            "distance": report.distance,
            "low": max(report.distance - report.error_bar, report.distance / 10),
            "high": report.distance + report.error_bar,
            "threshold": report._workings.threshold,
        }
        values |= {f"log10_{name}": log10(min(max(value, SMALLEST), 1)) for name, value in distances.items()}
    return {f"gradguard_charts/{name}": value for name, value in values.items()}


class Board:
    """The TensorBoard writers of one run."""

    def __init__(self, writers: Sequence[Any]) -> None:
        self._writers, self._history = writers, History([])
        self._drawn_checks, self._drawn_at, self._failures_drawn = 0, time.monotonic(), 0

    def add(self, report: Report, trainable: Sequence[str]) -> None:
        if self._history.checks == 0:
            for writer in self._writers:
                folder = writer.get_logdir() if hasattr(writer, "get_logdir") else writer.logdir
                write_layout(os.path.join(folder, "gradguard"))
        if not self._history.has_rows_for(trainable):  # layers were unfrozen, so a new picture begins
            self.draw_history()
            self._history, self._drawn_checks = History([*dict.fromkeys([*trainable, *self._history.names])]), 0
        self._history.add(report)
        for writer in self._writers:
            for tag, value in chart_scalars(report).items():
                writer.add_scalar(tag, value, report.step)

    def announce(self, report: Report) -> None:
        for writer in self._writers:
            writer.add_text("gradguard/alerts", as_markdown(report), report.step)
        if report.verdict == "fail" and self._writers and self._failures_drawn < MOST_FAILURES_DRAWN:
            self._failures_drawn += 1
            self.draw_history()
            self._draw_failure(report)

    def _draw_failure(self, report: Report) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # such as a glyph that the font lacks
            from gradguard.outputs import plots

            if report._workings.entries:
                self._show("worst_tensor", report.step, plots.backprop_against_differences(report))
            if report._workings.imbalances:
                self._show("imbalance", report.step, plots.imbalance_by_layer(report))

    def picture_is_stale(self) -> bool:
        """Redrawing thins out as checks add up, which bounds both its time and the size of the event file."""
        new = self._history.checks - self._drawn_checks
        return (
            bool(self._writers)
            and new > self._drawn_checks // 10
            and time.monotonic() - self._drawn_at > REDRAW_SECONDS
        )

    def draw_history(self) -> None:
        if self._writers and self._history.checks > self._drawn_checks and self._history.rows:
            self._drawn_checks, self._drawn_at = self._history.checks, time.monotonic()
            self._show("layers", self._history.last_step, layers_against_steps(self._history))

    def _show(self, tag: str, step: int | None, image: Any) -> None:
        for writer in self._writers:
            writer.add_image(f"gradguard/{tag}", image, step, dataformats="HWC")


def write_layout(folder: str) -> None:
    """TensorBoard serves only the last layout of a run and merges those of different runs, so ours gets its own."""
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.plugins.custom_scalar import layout_pb2, metadata
    from tensorboard.summary.writer.event_file_writer import EventFileWriter
    from tensorboard.util.tensor_util import make_tensor_proto

    def chart(title: str, *bands: str) -> Any:
        """Each band names its line, its lower edge and its upper edge."""
        tags = [
            [f"gradguard/{name}" if name in _OWN else f"gradguard_charts/{name}" for name in band.split()]
            for band in bands
        ]
        series = [
            layout_pb2.MarginChartContent.Series(value=line, lower=lower, upper=upper) for line, lower, upper in tags
        ]
        return layout_pb2.Chart(title=title, margin=layout_pb2.MarginChartContent(series=series))

    charts = [
        chart(
            "1. log10 distance: the shaded zone is broken",
            "log10_distance log10_low log10_high",
            "log10_threshold log10_threshold zero",
        ),
        chart("2. Status: 1 pass, 0 inconclusive, -1 fail", "status zero status"),
        chart("3. Share of parameter tensors checked", "coverage zero coverage"),
        chart("4. Smallest fault that would have shown", "smallest_fault zero smallest_fault"),
        chart("5. Time spent, as a share of training", "overhead zero overhead"),
    ]
    # TensorBoard shows margin charts in reverse order.
    layout = layout_pb2.Layout(category=[layout_pb2.Category(title="gradguard", chart=charts[::-1])])
    event = Event(wall_time=time.time())
    tensor = make_tensor_proto(layout.SerializeToString())
    event.summary.value.add(tag=metadata.CONFIG_SUMMARY_TAG, metadata=metadata.create_summary_metadata(), tensor=tensor)
    writer = EventFileWriter(folder)
    writer.add_event(event)
    writer.close()
