"""Scalars for every logger, and charts, pictures and text for TensorBoard."""

import os
import time
import warnings
from collections.abc import Mapping, Sequence
from math import ceil, isfinite, log10
from typing import Any

from gradguard.outputs.heatmap import layers_against_steps
from gradguard.outputs.history import SMALLEST, History
from gradguard.outputs.markdown import as_markdown
from gradguard.report import Report

STATUS = {"pass": 1.0, "inconclusive": 0.0, "fail": -1.0}
_SHARES = ("distance", "coverage", "overhead")
CHARTS = {
    "broken": "1. BROKEN: 1 where a gradient is wrong",
    "problems": "2. PROBLEMS found so far: see the Text tab",
    "blind": "3. BLIND: 1 where a check gave no verdict",
    "distance_percent": "4. Distance from the true gradient, in %",
    "coverage_percent": "5. Parameter tensors checked, in %",
    "overhead_percent": "6. Time spent, in % of training",
}
REPEATS = 0.5
"""TensorBoard leaves a twentieth of the points at each end off its charts, and smooths the rest. Bad news is
written again, this often for each earlier point, so that it stays on a chart of several runs."""
REDRAW_SECONDS = 60.0
MOST_FAILURES_DRAWN, LEAST_REPEATS, MOST_POINTS = 30, 16, 2000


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


def chart_scalars(report: Report, figures: Mapping[str, float]) -> dict[str, float]:
    """Each kind of trouble has a line of its own, which stays at zero in a healthy run."""
    values = {
        "broken": float(bool(report.broken)),
        "blind": float(report.verdict == "inconclusive"),
        "problems": figures["gradguard/problems"],
    }
    values |= {
        f"{name}_percent": round(100 * figures[tag], 2) for name in _SHARES if (tag := f"gradguard/{name}") in figures
    }
    if "gradguard/distance" in figures:
        distances = {
            "distance": report.distance,
            "low": max(report.distance - report.error_bar, report.distance / 10),
            "high": report.distance + report.error_bar,
            "threshold": report._workings.threshold,
        }
        values |= {f"log10_{name}": log10(min(max(value, SMALLEST), 1)) for name, value in distances.items()}
    return {f"gradguard_charts/{name}": value for name, value in {**values, "zero": 0.0}.items()}


def state_of(report: Report, problems: float) -> str:
    if report.broken:
        return "BROKEN"
    return "PROBLEM" if problems else "BLIND" if report.verdict == "inconclusive" else "HEALTHY"


class Board:
    """The TensorBoard writers of one run."""

    def __init__(self, writers: Sequence[Any]) -> None:
        self._writers, self._history = writers, History([])
        self._points, self._state, self._drawn_state = 0, "", ""
        self._drawn_checks, self._drawn_at, self._failures_drawn = 0, time.monotonic(), 0

    def add(self, report: Report, trainable: Sequence[str]) -> None:
        if not self.has_begun:
            for writer in self._writers:
                folder = writer.get_logdir() if hasattr(writer, "get_logdir") else writer.logdir
                write_layout(os.path.join(folder, "gradguard"))
        if not self._history.has_rows_for(trainable):  # layers were unfrozen, so a new picture begins
            self.draw_history()
            self._history, self._drawn_checks = History([*dict.fromkeys([*trainable, *self._history.names])]), 0
        self._history.add(report)

    @property
    def has_begun(self) -> bool:
        return self._points > 0

    def chart(self, report: Report, figures: Mapping[str, float], *, is_news: bool) -> None:
        self._points += 1
        self._state = state_of(report, figures["gradguard/problems"])
        for writer in self._writers:
            for tag, value in chart_scalars(report, figures).items():
                stands_out = is_news and self._state != "HEALTHY" and tag.partition("/")[2] in list(CHARTS)[:4]
                for _ in range(1 + stands_out * max(LEAST_REPEATS, ceil(REPEATS * min(self._points, MOST_POINTS)))):
                    writer.add_scalar(tag, value, report.step)

    def announce(self, report: Report) -> None:
        for writer in self._writers:
            writer.add_text("gradguard/alerts", as_markdown(report), report.step)
        if (
            (self._state != "HEALTHY" or self._drawn_state)
            and self._writers
            and self._failures_drawn < MOST_FAILURES_DRAWN
        ):
            self._failures_drawn += 1
            self.draw_history()
            if report.broken:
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
        has_changed = self._history.checks > self._drawn_checks or self._state != self._drawn_state
        if self._writers and has_changed and self._history.checks and self._history.rows:
            self._drawn_checks, self._drawn_at, self._drawn_state = self._history.checks, time.monotonic(), self._state
            self._show("layers", self._history.last_step, layers_against_steps(self._history, self._state))

    def _show(self, tag: str, step: int | None, image: Any) -> None:
        for writer in self._writers:
            writer.add_image(f"gradguard/{tag}", image, step, dataformats="HWC")


def write_layout(folder: str) -> None:
    """TensorBoard serves only the last layout of a run and merges those of different runs, so ours gets its own."""
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.plugins.custom_scalar import layout_pb2, metadata
    from tensorboard.summary.writer.event_file_writer import EventFileWriter
    from tensorboard.util.tensor_util import make_tensor_proto

    charts = [
        layout_pb2.Chart(title=title, multiline=layout_pb2.MultilineChartContent(tag=[f"^gradguard_charts/{name}$"]))
        for name, title in CHARTS.items()
    ]
    layout = layout_pb2.Layout(category=[layout_pb2.Category(title="gradguard", chart=charts)])
    event = Event(wall_time=time.time())
    tensor = make_tensor_proto(layout.SerializeToString())
    event.summary.value.add(tag=metadata.CONFIG_SUMMARY_TAG, metadata=metadata.create_summary_metadata(), tensor=tensor)
    writer = EventFileWriter(folder)
    writer.add_event(event)
    writer.close()
