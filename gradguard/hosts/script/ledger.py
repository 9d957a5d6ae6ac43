"""What has been found about each of a script's losses, also in the processes that it has started."""

import json
import os
import tempfile
import time
from collections import deque
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gradguard.outputs.plain import as_posted

if TYPE_CHECKING:
    from gradguard.report import Report

FORMAT_VERSION = 1
MOST_REPORTS = 10_000


@dataclass
class Row:
    """One place that calls ``backward``, or one trainer."""

    loss: str
    verdicts: list[str] = field(default_factory=list)
    checked: list[str] = field(default_factory=list)
    tensors: list[str] = field(default_factory=list)
    seconds: float = 0.0
    """Of its latest check."""
    step_seconds: float = 0.0
    obstacle: str = ""
    """The latest reason why a check was put off."""

    @property
    def verdict(self) -> str:
        return next((each for each in ("fail", "pass", "inconclusive") if each in self.verdicts), "unchecked")


class Ledger(deque["Report"]):
    """The reports of every guard in a script."""

    def __init__(self, file: str | None = None) -> None:
        super().__init__(maxlen=MOST_REPORTS)
        self.file, self.rows = file, dict[str, Row]()
        self.row: Row | None = None
        self.added, self.is_first_rank = 0, os.environ.get("RANK", "0") == "0"
        self.has_ended = False
        """A preflight has ended the script, in this process or in one that it has started."""
        self._saved, self._next_save, self._others = 0, 0.0, list[dict[str, Any]]()
        self._replaces = False

    @property
    def has_news(self) -> bool:
        return self.file is not None and self._saved != self.added

    def turn_to(self, loss: str) -> Row:
        self.row = self.rows.get(loss) or self.rows.setdefault(loss, Row(loss))
        return self.row

    def pop(self) -> "Report":  # type: ignore[override]
        """A report comes back with the problems of its update."""
        self._replaces = True
        return super().pop()

    def append(self, report: "Report") -> None:
        super().append(report)
        replaces, self._replaces, self.added = self._replaces, False, self.added + 1
        if (row := self.row) is not None and (report.verdict == "fail" or not replaces):
            row.verdicts.append(report.verdict)
            row.checked = list(dict.fromkeys([*row.checked, *report.checked, *report.broken]))
            row.tensors = list(dict.fromkeys([*row.tensors, *row.checked, *report.unexercised, *report.unresolved]))

    def save(self, *, is_last: bool = False) -> None:
        """After a new report, since a job may be killed. Less often once there are many."""
        is_due = self.has_news and (time.monotonic() >= self._next_save or self[-1].verdict == "fail")
        if self.file is None or not self.is_first_rank or not (is_due or is_last):
            return
        self._saved, self._next_save, target = self.added, time.monotonic() + len(self) / 100, Path(self.file)
        contents = {
            "format_version": FORMAT_VERSION,
            "reports": [*self._others, *map(as_posted, self)],
            "losses": [asdict(row) for row in self.rows.values()],
            "ended_early": self.has_ended,
        }
        if target.exists() and not target.is_file():  # as /dev/stderr is
            target.write_text(json.dumps(contents, indent=1), encoding="utf-8") if is_last else None
            return
        with tempfile.NamedTemporaryFile("w", encoding="utf-8", dir=target.parent, prefix=".", delete=False) as file:
            json.dump(contents, file, indent=1)
        os.chmod(file.name, 0o644)
        os.replace(file.name, target)

    def take_in(self, file: Path) -> None:
        """What another process has saved."""
        contents = json.loads(file.read_text(encoding="utf-8"))
        self._others += contents["reports"]
        self.has_ended |= contents["ended_early"]
        for row in (Row(**fields) for fields in contents["losses"]):
            row.verdicts += self.rows[row.loss].verdicts if row.loss in self.rows else []
            self.rows[row.loss] = row
