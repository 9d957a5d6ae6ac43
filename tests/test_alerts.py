import asyncio
import json
import os
import socket
import subprocess
import sys
import threading
import time
import traceback
from contextlib import contextmanager
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from torch import nn

import gradguard
from gradguard import BrokenGradientError, GradGuard, Report, Site, Webhook
from gradguard.outputs import alerts, webhook
from gradguard.report import Distance
from tests.helpers import ROOT, Apply, Fault, Net, batches, fit

FAILURE = Report("fail", 3, 0.5, 0.0, reason="wrong sign", broken={"w": Distance(0.5, 0.0)})


@contextmanager
def server(*answers):
    """Each answer is a status with headers, or None to say nothing until the end."""
    bodies, script, over = [], iter(answers), threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.headers["Content-Type"] == "application/json"
            bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"])), parse_constant=pytest.fail))
            if (answer := next(script)) is None:
                over.wait(30)
                return
            self.send_response(answer[0])
            for name, value in answer[1].items():
                self.send_header(name, value)
            self.end_headers()

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as httpd:
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{httpd.server_port}/hooks/SECRET", bodies
        finally:
            over.set()
            httpd.shutdown()


@pytest.fixture
def pauses(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(webhook.time, "sleep", (taken := []).append)
    return taken


JOB = """
import sys
from gradguard import GradGuard, Webhook
from gradguard.outputs import alerts
from tests.helpers import Net, batches, fit

alerts.DEADLINE = 0.1
fit(Net(1.5), GradGuard(alerts=[lambda report: Webhook(sys.argv[1])(report)], on_failure=sys.argv[2]), data=batches(1))
"""


@pytest.mark.parametrize("on_failure", ["raise", "warn"])
@pytest.mark.slow
def test_a_webhook_that_is_told_to_wait_outlasts_the_run(on_failure):
    with server((429, {"Retry-After": "3"}), (200, {})) as (url, bodies):
        environment = {**os.environ, "PYTHONPATH": str(ROOT), "no_proxy": "127.0.0.1"}
        done = subprocess.run([sys.executable, "-c", JOB, url, on_failure], env=environment, capture_output=True)
    assert (len(bodies), b"BrokenGradientError" in done.stderr) == (2, on_failure == "raise")


def test_a_failure_reaches_the_webhook_before_the_error(pauses):
    with server((200, {})) as (url, bodies), pytest.raises(BrokenGradientError):
        fit(Net(2.0), GradGuard(alerts=[Webhook(url)]))
    (body,) = bodies
    assert "Scale.backward" in body["text"]
    assert (body["report"]["verdict"], body["report"]["culprits"][0]["module"]) == ("fail", "middle")


def test_a_name_cannot_ping_a_channel_or_overflow_the_message(pauses):
    name = "``` <!channel> @here <@U1> & " * 500
    with server((200, {})) as (url, bodies):
        Webhook(url)(
            Report("fail", culprits=(Site(name, "op", "f.py:1"),), broken={f"w{i}": Distance(1, 0) for i in range(999)})
        )
    text = bodies[0]["text"]
    assert len(text) <= 4000
    assert not any(mention in text for mention in ("<", "@here"))
    assert text.count("```") == 2
    assert len(bodies[0]["report"]["broken"]) == 20


def test_retries_respect_retry_after(pauses):
    with server((429, {"Retry-After": "7"}), (503, {"Retry-After": formatdate(time.time() + 20)}), (200, {})) as (
        url,
        bodies,
    ):
        Webhook(url)(FAILURE)
    assert (len(bodies), pauses[0]) == (3, 7)
    assert 5 < pauses[1] <= 20


@pytest.mark.parametrize(
    ("answers", "attempts", "words"),
    [
        ([(500, {})] * 9, 3, "HTTP 500"),
        ([(404, {})] * 9, 1, "HTTP 404"),
        ([(302, {"Location": "/elsewhere"})], 1, "HTTP 302"),
        ([(429, {"Retry-After": "3600"})], 1, "HTTP 429"),
        ([None] * 9, 3, "Timeout"),
    ],
)
def test_a_failing_or_slow_server_gets_bounded_attempts_and_no_secret_leaks(answers, attempts, words, pauses):
    with server(*answers) as (url, bodies), pytest.raises(ConnectionError, match=words) as caught:
        Webhook(url, timeout=0.5)(FAILURE)
    assert len(bodies) == attempts
    assert "SECRET" not in "".join(traceback.format_exception(caught.value))


def test_a_closed_port_hides_neither_the_failure_nor_the_secret(pauses, caplog):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        hook = Webhook(f"http://127.0.0.1:{closed.getsockname()[1]}/SECRET")
        with pytest.raises(BrokenGradientError):
            fit(Net(2.0), GradGuard(alerts=[hook]))
    assert "ConnectionRefusedError" in caplog.text
    assert "SECRET" not in caplog.text + repr(hook) + repr(vars(hook))


@pytest.mark.parametrize(
    "url", ["file:///SECRET", "SECRET", "http:///SECRET", "http://host:SECRET/", "http://host/ SECRET", None]
)
def test_a_bad_url_is_refused_without_quoting_it(url):
    with pytest.raises(ValueError, match="url must be") as caught:
        Webhook(url)
    assert "SECRET" not in str(caught.value)


def test_an_alert_that_raises_or_hangs_stops_nothing(monkeypatch, caplog):
    monkeypatch.setattr(alerts, "DEADLINE", 0.5)
    heard, never = [], threading.Event()
    with pytest.raises(BrokenGradientError) as caught:
        fit(Net(2.0), GradGuard(alerts=[lambda report: never.wait(60), lambda report: 1 / 0, heard.append]))
    never.set()
    assert heard == [caught.value.report]
    assert "ZeroDivisionError" in caplog.text
    assert "did not finish" in caplog.text


def test_a_lasting_fault_alerts_once_again_when_it_moves_and_once_when_it_clears():
    class Moving(Net):
        def on_train_batch_start(self, batch, batch_idx):
            for index, fault in enumerate(self.middle):
                fault.factor = 2.0 if batch_idx in ((1, 2), (3, 4))[index] else 1.0

    heard = []
    fit(
        Moving(nn.Sequential(Fault(), Fault())),
        GradGuard(every_n_steps=1, on_failure="warn", alerts=heard.append),
        data=batches(7),
    )
    assert [(r.step, r.verdict, r.culprit and r.culprit.module) for r in heard] == [
        (1, "fail", "middle.0"),
        (3, "fail", "middle.1"),
        (5, "pass", None),
    ]


def test_a_pass_of_other_tensors_does_not_clear_a_fault():
    heard = []
    fit(Net(2.0), GradGuard(every_n_steps=1, max_tensors=2, on_failure="warn", alerts=[heard.append]), data=batches(5))
    assert [report.step for report in heard] == [0]


def test_the_alerts_hear_once_that_the_guard_is_blind():
    heard = []
    fit(
        Net(Apply(lambda x: x[:: 1 + gradguard.is_checking()])),
        GradGuard(every_n_steps=1, alerts=[heard.append]),
        data=batches(6),
    )
    assert [(report.step, report.verdict) for report in heard] == [(2, "inconclusive")]


def test_an_async_alert_is_awaited_also_where_a_loop_is_running():
    async def alert(report):
        await asyncio.sleep(0)
        heard.append(report.verdict)

    async def notebook():
        fit(Net(2.0), GradGuard(alerts=[alert], on_failure="warn", evidence=False))

    heard = []
    asyncio.run(notebook())
    assert heard == ["fail"]
