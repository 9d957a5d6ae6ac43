"""Call the user's alerts without letting any of them hide a failure or hold up training."""

import asyncio
import inspect
import threading
import time
from collections.abc import Callable, Sequence

from gradguard.report import Report

Alert = Callable[[Report], object]

DEADLINE = 10.0
"""Seconds that all alerts together may hold training. A slower one goes on in the background."""


def send_alerts(alerts: Sequence[Alert], report: Report) -> list[str]:
    """Returns what went wrong."""
    problems: list[str] = []

    def deliver(alert: Alert) -> None:
        try:
            if inspect.isawaitable(result := alert(report)):
                asyncio.run(asyncio.wait_for(result, None))
        except BaseException as error:
            problems.append(f"the alert {_name(alert)} raised {type(error).__name__}: {error}")

    threads = [threading.Thread(target=deliver, args=(alert,), name="gradguard-alert", daemon=True) for alert in alerts]
    deadline = time.monotonic() + DEADLINE
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(0.0, deadline - time.monotonic()))
    late = [alert for alert, thread in zip(alerts, threads, strict=True) if thread.is_alive()]
    return [*problems, *(f"the alert {_name(alert)} did not finish within {DEADLINE:g} s" for alert in late)]


def _name(alert: Alert) -> str:
    return str(getattr(alert, "__name__", type(alert).__name__))
