"""Lines for the console, which share it politely with progress bars."""

import logging
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

log = logging.getLogger("gradguard")

PATIENCE = 5.0
"""Seconds of silence before a long piece of work says how far it is."""

_streams: list[Any] = []


@contextmanager
def only_to(stream: Any) -> Iterator[None]:
    """Keep out of a script's logs, and of its filters for warnings. None stands for today's standard error."""
    _streams.append(stream)
    try:
        yield
    finally:
        _streams.pop()


def above_progress_bars() -> AbstractContextManager[Any]:
    """tqdm's bars are cleared and redrawn around the block. Rich's handle that through ``sys.stderr``."""
    tqdm = sys.modules.get("tqdm")
    return tqdm.tqdm.external_write_mode(file=sys.stderr) if tqdm else nullcontext()


class _Fallback(logging.Handler):
    """Prints our lines unless the user has set up logging."""

    def emit(self, record: logging.LogRecord) -> None:
        if len(log.handlers) == 1 and not logging.getLogger().handlers:
            try:
                print(self.format(record), file=sys.stderr, flush=True)
            except Exception:
                self.handleError(record)


log.addHandler(_Fallback())
if log.level == logging.NOTSET:
    log.setLevel(logging.INFO)


def say(text: str, level: int = logging.INFO) -> None:
    if _streams:
        _print(f"gradguard: {text}")
    elif log.isEnabledFor(level):
        with above_progress_bars():
            log.log(level, "gradguard: %s", text)


def show_warning(text: str, category: type[Warning]) -> None:
    if _streams:
        return _print(f"{category.__name__}: gradguard: {text}")
    with above_progress_bars():  # no line of the user's is running, and one of ours would say nothing
        return warnings.warn_explicit(f"gradguard: {text}", category, "<GradGuard>", 0, "gradguard")


def _print(line: str) -> None:
    with above_progress_bars(), suppress(OSError, ValueError):  # it may have been closed
        print(line, file=_streams[-1] or sys.stderr, flush=True)


class Progress:
    """Call it once for each piece of work."""

    def __init__(self, label: str, total: int | None = None, unit: str = "replays") -> None:
        self._label, self._total, self._unit, self._done = label, total, unit, 0
        self._began = self._spoke = time.monotonic()

    def __call__(self) -> None:
        now = time.monotonic()
        if now - self._spoke >= max(PATIENCE, (now - self._began) / 4):
            self._spoke = now
            done = f"{self._done}" if self._total is None else f"{self._done} of {self._total}"
            say(f"{self._label} is still running: {done} {self._unit} in {now - self._began:.0f} s")
        self._done += 1
