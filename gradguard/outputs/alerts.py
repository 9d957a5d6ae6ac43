"""Call the user's alerts without letting any of them hide a failure or hold up training."""

import asyncio
import inspect
import threading
import time
from collections.abc import Callable, Sequence

from gradguard.outputs.webhook import wait_for_webhooks
from gradguard.report import Report

Alert = Callable[[Report], object]

DEADLINE = 10.0
"""Seconds that all alerts together may hold training. A slower one goes on in the background."""


def send_alerts(alerts: Sequence[Alert], report: Report, *, last: bool = False) -> list[str]:
    """Returns what went wrong. After the ``last`` report of a run there is no training to hold up."""
    problems: list[str] = []

    def deliver(alert: Alert) -> None:
        try:
            if inspect.isawaitable(result := alert(report)):
                asyncio.run(asyncio.wait_for(result, None))
        except BaseException as error:
            problems.append(f"the alert {_name(alert)} raised {type(error).__name__}: {error}")

    threads = [threading.Thread(target=deliver, args=(alert,), name="gradguard-alert", daemon=True) for alert in alerts]
    for thread in threads:
        thread.start()
    _join(threads, time.monotonic() + DEADLINE)
    if last and wait_for_webhooks():
        _join(threads, time.monotonic() + 1)
    late = [alert for alert, thread in zip(alerts, threads, strict=True) if thread.is_alive()]
    return [*problems, *(f"the alert {_name(alert)} did not finish within {DEADLINE:g} s" for alert in late)]


def _join(threads: list[threading.Thread], deadline: float) -> None:
    for thread in threads:
        thread.join(max(0.0, deadline - time.monotonic()))


def _name(alert: Alert) -> str:
    return str(getattr(alert, "__name__", type(alert).__name__))
