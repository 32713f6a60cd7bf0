"""SWE-Flow's reader, on what the real pytest prints under the settings that projects have."""

import subprocess
import sys

import pytest

from megaflow.domain.grading.testlogs import parser
from megaflow.domain.grading.testlogs.sweflow import EXIT

TESTS = """
import logging, pytest

@pytest.fixture
def leaky():
    yield
    raise OSError("a.py::test_fails PASSED")

def test_logs(): logging.warning("loud"); print("loud")
def test_fails(): assert 0
def test_leaks(leaky): pass
@pytest.mark.xfail(reason="a - b")
def test_known(): assert 0
@pytest.mark.xfail(reason="mended")
def test_mended(): pass
@pytest.mark.skip(reason="no [way]")
def test_skipped(): pass
@pytest.mark.parametrize("text", ["a - b", "[x] y"])
def test_texts(text): assert "-" in text
"""


@pytest.mark.parametrize("settings", ["", "-q", "-s", "-o log_cli=true", "-n 1"])
def test_each_status_is_read(settings, tmp_path):
    (tmp_path / "a.py").write_text(TESTS)
    plugins = ["--disable-plugin-autoload", "-p", "xdist.plugin"]
    command = [sys.executable, "-m", "pytest", *plugins, *settings.split(), "--verbosity=1", "-rfEpxX", "a.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert parser("sweflow")(f"{done.stdout}\n{EXIT} {done.returncode}\n") == {
        "a.py::test_logs": "passed",
        "a.py::test_fails": "failed",
        "a.py::test_leaks": "error",
        "a.py::test_known": "xfail",
        "a.py::test_mended": "passed",
        "a.py::test_skipped": "skipped",
        "a.py::test_texts[a - b]": "passed",
        "a.py::test_texts[[x] y]": "failed",
        EXIT: "failed",
    }


@pytest.mark.parametrize(("code", "status"), [(0, "passed"), (1, "failed")])
def test_only_the_last_exit_code_counts(code, status):
    assert parser("sweflow")(f"a.py::test PASSED\n{EXIT} {1 - code}\n\n{EXIT} {code}\n")[EXIT] == status


def test_an_image_without_pytest_gives_no_results():
    assert parser("sweflow")(f"python: No module named pytest\n{EXIT} 1\n") == {}
