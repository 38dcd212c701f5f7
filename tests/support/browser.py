"""A headless Chromium that can reach files and loopback, and nothing else."""

import contextlib
import shutil

import pytest

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
]


@contextlib.contextmanager
def open_page(url, width=1100, height=800, **options):
    """A Playwright page at `url`; `page.requested` lists what it asked for and `page.errors` what it threw.

    Playwright holds this thread's event loop until the block ends, so keep the block inside one test.
    """
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        pytest.skip("Chromium is not on PATH")
    playwright = pytest.importorskip("playwright.sync_api")
    with (
        playwright.sync_playwright() as driver,
        contextlib.closing(driver.chromium.launch(executable_path=program, args=FLAGS)) as browser,
    ):
        page = browser.new_page(viewport={"width": width, "height": height}, **options)
        page.requested, page.errors = [], []
        page.on("request", lambda request: page.requested.append(request.url))
        page.on("pageerror", lambda error: page.errors.append(str(error)))
        page.goto(url)
        yield page
