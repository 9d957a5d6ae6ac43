"""The distance of each layer at each check, in a table whose size does not grow with the model or the run."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from gradguard.report import Report, Workings

SMALLEST = 1e-9
"""Charts and pictures show distances from here to 1."""
MOST_ROWS, MOST_COLUMNS = 32, 96


def group_layers(names: Sequence[str]) -> dict[str, list[str]]:
    """Parameters by the layer that owns them; if there are too many layers, by runs of neighbours."""
    layers: dict[str, list[str]] = {}
    for name in names:
        layers.setdefault(name.rpartition(".")[0] or name, []).append(name)
    labels, size = list(layers), -(-len(layers) // MOST_ROWS) or 1
    runs = [labels[start : start + size] for start in range(0, len(labels), size)]
    return {
        run[0] if len(run) == 1 else f"{run[0]} … {run[-1]}": [n for label in run for n in layers[label]]
        for run in runs
    }


class History:
    def __init__(self, names: Sequence[str]) -> None:
        groups = group_layers(names)
        self.names, self.rows = names, list(groups)
        self._row_of = {name: row for row, members in enumerate(groups.values()) for name in members}
        self.steps: list[int] = []
        self.columns: list[NDArray[np.float64]] = []
        """The worst distance in each row, or NaN where nothing was checked."""
        self.checks = self.last_step = 0
        self.threshold = Workings.threshold
        self._checks_per_column = 1

    def has_rows_for(self, names: Sequence[str]) -> bool:
        return all(name in self._row_of for name in names)

    def add(self, report: Report) -> None:
        self.threshold = max(self.threshold, report._workings.threshold)
        column = np.full(len(self.rows), np.nan)
        for name, distance in report._workings.distances.items():
            if name in self._row_of:
                column[self._row_of[name]] = np.fmax(column[self._row_of[name]], distance)
        if self.checks == MOST_COLUMNS * self._checks_per_column:
            self.columns = [np.fmax(a, b) for a, b in zip(self.columns[::2], self.columns[1::2], strict=True)]
            self.steps, self._checks_per_column = self.steps[::2], 2 * self._checks_per_column
        if self.checks % self._checks_per_column:
            self.columns[-1] = np.fmax(self.columns[-1], column)
        else:
            self.columns.append(column)
            self.steps.append(report.step or 0)
        self.checks, self.last_step = self.checks + 1, report.step or 0
