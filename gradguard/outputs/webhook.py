"""An alert that posts to a Slack or Mattermost incoming webhook."""

import html
import json
import threading
import time
import urllib.error
import urllib.request
from email.utils import parsedate_to_datetime
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from gradguard.outputs.plain import as_posted

if TYPE_CHECKING:
    from gradguard.report import Report

LONGEST_TEXT = 4000
"""Slack advises at most 4,000 characters, and Mattermost splits posts at 16,383."""
LONGEST_LIST = 20
LONGEST_WAIT = 30.0
"""A server that asks for a longer pause gets no retry."""

_KEEPER = "gradguard-webhook"
_INVISIBLE = "\u200b"
_OPENINGS = {
    "fail": "gradguard found a broken gradient",
    "inconclusive": "gradguard cannot check this run's gradients",
    "pass": "gradguard: the gradients are right again",
}


class Webhook:
    """Post each alert as JSON, with the message under ``text`` and the structured report under ``report``.

    Args:
        url: The incoming webhook. It is a secret, and appears in no log, error, ``repr`` or checkpoint.
        timeout: Seconds to wait for the server on each attempt.
        retries: Further attempts after a failed connection, a 429 or a 5xx.
    """

    def __init__(self, url: str, *, timeout: float = 3.0, retries: int = 2) -> None:
        if not _is_web_address(url):
            raise ValueError("url must be an http:// or https:// address with a host, and without spaces or a password")
        if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not 0 < timeout < float("inf"):
            raise ValueError(f"timeout must be a positive number of seconds, but got {timeout!r}")
        if isinstance(retries, bool) or not isinstance(retries, int) or not 0 <= retries <= 10:
            raise ValueError(f"retries must be a whole number from 0 to 10, but got {retries!r}")
        self._url, self._timeout, self._retries = _Secret(url.strip()), timeout, retries

    def __repr__(self) -> str:
        return "Webhook(<secret>)"

    def __call__(self, report: "Report") -> None:
        body = json.dumps({"text": chat_text(report), "report": as_posted(report, LONGEST_LIST)}).encode()
        # Alerts run in daemon threads. This one is not, and keeps the process alive for as long as a delivery may take.
        done, longest = threading.Event(), (self._retries + 1) * self._timeout + self._retries * LONGEST_WAIT
        threading.Thread(target=done.wait, args=(longest,), name=_KEEPER, daemon=False).start()
        try:
            self._deliver(body)
        finally:
            done.set()

    def _deliver(self, body: bytes) -> None:
        for attempt in range(self._retries + 1):
            problem, pause = self._post(body, 0.5 * 2**attempt)
            if problem is None:
                return
            if pause is None or pause > LONGEST_WAIT or attempt == self._retries:
                raise ConnectionError(f"the webhook was not delivered: {problem}")
            time.sleep(pause)

    def _post(self, body: bytes, backoff: float) -> tuple[str | None, float | None]:
        """What went wrong, and the pause before a retry. No exception leaves here, since it might quote the URL."""
        try:
            request = urllib.request.Request(self._url.value, body, {"Content-Type": "application/json"})
            urllib.request.build_opener(_NoRedirects).open(request, timeout=self._timeout).close()
        except urllib.error.HTTPError as error:
            error.close()
            passing = error.code in (408, 429) or error.code >= 500
            return f"HTTP {error.code}", _pause(error.headers.get("Retry-After"), backoff) if passing else None
        except Exception as error:
            return type(getattr(error, "reason", error)).__name__, backoff
        return None, None


def wait_for_webhooks() -> bool:
    """Says whether any was still on its way."""
    keepers = [thread for thread in threading.enumerate() if thread.name == _KEEPER and thread.is_alive()]
    for keeper in keepers:
        keeper.join()
    return bool(keepers)


def chat_text(report: "Report") -> str:
    """The message in a code block that nothing in it can close, with every kind of mention defused."""
    text = html.escape(str(report), quote=False)  # Slack reads <!channel> even in code
    text = text.replace("@", "@" + _INVISIBLE).replace("`", "'")
    is_problem = report.problems and not report.broken
    opening = f"{'gradguard found a problem in training' if is_problem else _OPENINGS[report.verdict]}\n```\n"
    room = LONGEST_TEXT - len(opening) - len("\n```")
    return opening + (text if len(text) <= room else text[: room - 1] + "…") + "\n```"


class _Secret:
    """Keeps the URL out of ``vars()`` dumps and of tracebacks that show local variables."""

    __slots__ = ("value",)

    def __init__(self, value: str) -> None:
        self.value = value

    def __repr__(self) -> str:
        return "<secret>"


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """A redirect would turn the POST into a GET, and so lose the alert while seeming to succeed."""

    def redirect_request(self, *args: Any, **kwargs: Any) -> None:
        return None


def _is_web_address(url: object) -> bool:
    if not isinstance(url, str) or len(url.split()) != 1:
        return False
    try:
        parts = urlsplit(url.strip())
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0 and not parts.username
    except ValueError:
        return False


def _pause(retry_after: str | None, backoff: float) -> float:
    """``Retry-After`` is a number of seconds or a date."""
    try:
        return max(0.0, float(retry_after or backoff))
    except ValueError:
        try:
            return max(0.0, parsedate_to_datetime(str(retry_after)).timestamp() - time.time())
        except ValueError:
            return backoff
