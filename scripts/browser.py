"""Open a real TensorBoard on loopback in Chromium. The browser test and the README's screenshot both use this."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from playwright.sync_api import Page, sync_playwright

CHROMIUM = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
CHART = "tf-custom-scalar-multi-line-chart-card"
_OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
]


class Dashboard:
    def __init__(self, page: Page, address: str) -> None:
        self.page, self._address = page, address

    def show(self, tab: str, selector: str, count: int = 1) -> None:
        """Open a tab, and wait until ``count`` elements match ``selector``. Events load in the background."""
        for _ in range(20):
            self.page.goto("about:blank")
            self.page.goto(f"{self._address}#{tab}")
            for _ in range(12):
                self.page.wait_for_timeout(250)
                if self.page.locator(selector).count() >= count:
                    self.page.wait_for_timeout(1000)
                    return
        raise TimeoutError(f"the {tab} tab never showed {count} of {selector}")


@contextmanager
def dashboard(logdir: str, width: int = 1500, height: int = 900) -> Iterator[Dashboard]:
    command = [
        sys.executable,
        "-m",
        "tensorboard.main",
        "--logdir",
        logdir,
        "--host",
        "127.0.0.1",
        "--port",
        "0",
        "--load_fast",
        "false",
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert server.stderr is not None
            address = next(
                match[0] for line in server.stderr if (match := re.search(r"http://127\.0\.0\.1:\d+/", line))
            )
            with sync_playwright() as playwright:
                browser = playwright.chromium.launch(executable_path=CHROMIUM, args=_OFFLINE)
                page = browser.new_page(viewport={"width": width, "height": height})
                page.route(lambda url: not url.startswith(address), lambda route: route.abort())
                yield Dashboard(page, address)
        finally:
            server.kill()
