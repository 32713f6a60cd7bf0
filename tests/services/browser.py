"""Debian's Chromium, driven by Playwright, and a real `megaflow dashboard` for it to look at."""

from contextlib import contextmanager

import pytest

from tests.services import needed
from tests.services.cli import wait_until

CHROMIUM = "/usr/bin/chromium"
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
]
PATIENCE_MS = 90_000


@contextmanager
def chromium():
    needed("browser")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE) as opened:
        yield opened


def start_dashboard(megaflow, *arguments, **settings):
    """Return the process once it listens, with its address in `url`."""
    process = megaflow.start("dashboard", "--port", 0, *arguments, **settings)
    wait_until(lambda: process.out.endswith("\n") or process.poll() is not None)
    assert process.poll() is None, process.err
    process.url = process.out.strip()
    return process


@pytest.fixture
def browser():
    """Playwright holds the thread's event loop, so it ends with each test, and that test cannot be `async`."""
    with chromium() as opened:
        yield opened


@pytest.fixture
def page(browser):
    """The test fails if a script does, or if the page breaks its Content-Security-Policy."""
    page, complaints = browser.new_page(), []
    page.set_default_timeout(PATIENCE_MS)
    page.on("pageerror", lambda error: complaints.append(str(error)))
    page.on("console", lambda line: complaints.append(line.text) if "Content Security Policy" in line.text else None)
    yield page
    assert not complaints


@pytest.fixture
def dashboard(megaflow):
    """Call it to start one on `megaflow`'s home or bus. It returns the address."""
    return lambda *arguments, **settings: start_dashboard(megaflow, *arguments, **settings).url
