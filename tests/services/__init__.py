"""Real servers that the tests and benchmarks start for themselves, on loopback."""

import fcntl
import os
import socket
from contextlib import contextmanager
from pathlib import Path

import pytest

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "megaflow-tests"
"""Downloads and built images, kept between runs."""

is_quick = False
"""Whether this is a run of `make check`."""


def needed(mark):
    """Keeps `make check` quick, and free of anything that has to be installed."""
    if is_quick:
        pytest.fail(f"this test needs a mark: @pytest.mark.{mark}", pytrace=False)


def unavailable(reason):
    """A missing service is a loud skip for a user and a failure in CI."""
    if os.environ.get("CI"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(f"NOT TESTED: {reason}")


@contextmanager
def installing(name):
    """Tests run side by side, and only one of them may fill a place in the cache."""
    needed("download")
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
