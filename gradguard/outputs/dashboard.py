"""Scalars for every logger, and charts, pictures and text for TensorBoard."""

import os
import time
import warnings
from collections.abc import Sequence
from math import isfinite, log10
from typing import Any

from gradguard.outputs.history import History
from gradguard.outputs.markdown import as_markdown
from gradguard.report import Report

STATUS = {"pass": 1.0, "inconclusive": 0.0, "fail": -1.0}
REDRAW_SECONDS = 60.0
MOST_FAILURES_DRAWN = 30


def scalars(report: Report, coverage: float, overhead: float) -> dict[str, float]:
    """An inconclusive check has no distance, so that it cannot draw as a healthy point."""
    values = {"status": STATUS[report.verdict], "coverage": coverage, "overhead": overhead}
    if report.verdict != "inconclusive":
        values["distance"] = report.distance
        if isfinite(report.smallest_fault):
            values["smallest_fault"] = report.smallest_fault
    tagged = {f"gradguard/{name}": value for name, value in values.items()}
    if report.verdict != "inconclusive":
        chart = {
            "distance": report.distance,
            "low": max(report.distance - report.error_bar, report.distance / 10),
            "high": report.distance + report.error_bar,
            "threshold": report._workings.threshold,
        }
        tagged |= {f"gradguard_log10/{name}": log10(max(value, 1e-9)) for name, value in chart.items()}
    return tagged


class Board:
    """The TensorBoard writers of one run."""

    def __init__(self, writers: Sequence[Any], parameter_names: Sequence[str]) -> None:
        self._writers, self._history = writers, History(parameter_names)
        self._drawn_checks, self._drawn_at, self._failures_drawn = 0, time.monotonic(), 0

    def add(self, report: Report) -> None:
        if self._history.checks == 0:
            for writer in self._writers:
                write_layout(
                    os.path.join(writer.get_logdir() if hasattr(writer, "get_logdir") else writer.logdir, "gradguard")
                )
        self._history.add(report)

    def announce(self, report: Report, tag: str = "alerts") -> None:
        for writer in self._writers:
            writer.add_text(f"gradguard/{tag}", as_markdown(report), report.step)
        if report.verdict == "fail" and self._writers and self._failures_drawn < MOST_FAILURES_DRAWN:
            self._failures_drawn += 1
            self.draw_history()
            if report._workings.entries:
                self._draw("worst_tensor", report.step, "backprop_against_differences", report)
            if report._workings.imbalances:
                self._draw("imbalance", report.step, "imbalance_by_layer", report)

    def picture_is_stale(self) -> bool:
        """Redrawing thins out as checks add up, which bounds both its time and the size of the event file."""
        new = self._history.checks - self._drawn_checks
        return new > self._drawn_checks // 10 and time.monotonic() - self._drawn_at > REDRAW_SECONDS

    def draw_history(self) -> None:
        if self._history.checks > self._drawn_checks and self._history.rows:
            self._drawn_checks, self._drawn_at = self._history.checks, time.monotonic()
            self._draw("layers", self._history.last_step, "layers_against_steps", self._history)

    def _draw(self, tag: str, step: int | None, plot: str, *arguments: Any) -> None:
        if not self._writers:
            return
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # such as a glyph that the font lacks
            from gradguard.outputs import plots

            image = getattr(plots, plot)(*arguments)
        for writer in self._writers:
            writer.add_image(f"gradguard/{tag}", image, step, dataformats="HWC")


def write_layout(folder: str) -> None:
    """TensorBoard serves only the last layout of a run and merges those of different runs, so ours gets its own."""
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.plugins.custom_scalar import layout_pb2, metadata
    from tensorboard.summary.writer.event_file_writer import EventFileWriter
    from tensorboard.util.tensor_util import make_tensor_proto

    def lines(title: str, *names: str) -> Any:
        return layout_pb2.Chart(
            title=title, multiline=layout_pb2.MultilineChartContent(tag=[f"^gradguard/{n}$" for n in names])
        )

    def band(*names: str) -> Any:
        value, lower, upper = (f"gradguard_log10/{name}" for name in names)
        return layout_pb2.MarginChartContent.Series(value=value, lower=lower, upper=upper)

    bands = [band("distance", "low", "high"), band("threshold", "threshold", "threshold")]
    charts = [
        layout_pb2.Chart(
            title="log10 distance: healthy below the threshold", margin=layout_pb2.MarginChartContent(series=bands)
        ),
        lines("Status: 1 pass, 0 inconclusive, -1 fail", "status"),
        lines("Share of parameters checked so far", "coverage"),
        lines("Smallest fault that would have shown", "smallest_fault"),
        lines("Time spent, as a share of training", "overhead"),
    ]
    layout = layout_pb2.Layout(category=[layout_pb2.Category(title="gradguard", chart=charts)])
    event = Event(wall_time=time.time())
    tensor = make_tensor_proto(layout.SerializeToString())
    event.summary.value.add(tag=metadata.CONFIG_SUMMARY_TAG, metadata=metadata.create_summary_metadata(), tensor=tensor)
    writer = EventFileWriter(folder)
    writer.add_event(event)
    writer.close()
