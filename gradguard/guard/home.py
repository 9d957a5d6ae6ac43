"""Carry reports from a spawned worker back to the process that made the guard."""

import multiprocessing
import os
import pickle
import tempfile
import uuid
import weakref
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from gradguard.report import Report


class Home:
    """A launcher returns nothing of a callback, so they wait in a file whose name only the two know."""

    def __init__(self) -> None:
        self._process, self._name = os.getpid(), f"gradguard-{uuid.uuid4().hex}"
        weakref.finalize(self, _remove, self._name, self._process)

    def send(self, reports: Iterable[Report]) -> None:
        if getattr(multiprocessing.parent_process(), "pid", None) == self._process:
            with suppress(OSError):  # a full disk is no reason to end the run
                with tempfile.NamedTemporaryFile(delete=False) as file:
                    pickle.dump(list(reports), file)
                os.replace(file.name, _path(self._name))

    def collect(self) -> list[Report] | None:
        if os.getpid() != self._process or not (path := _path(self._name)).exists():
            return None
        reports: list[Report] = pickle.loads(path.read_bytes())
        path.unlink()
        return reports


def _path(name: str) -> Path:
    return Path(tempfile.gettempdir(), name)


def _remove(name: str, process: int) -> None:
    if os.getpid() == process:
        with suppress(OSError):
            _path(name).unlink()
