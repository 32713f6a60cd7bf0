"""Our readers of test logs, beside those of the swebench package."""

import subprocess
import sys

import pytest

from megaflow.domain.grading.testlogs import parser
from megaflow.domain.grading.testlogs.swebench import READERS
from megaflow.schemas.errors import BadInput
from tests.services.swebench_releases import with_swebench

PYTEST = """\
PASSED t.py::test_path[/tmp/x/y.txt]
PASSED t.py::test_url[//host/y]
PASSED t.py::test_click[MouseButton.LEFT]
PASSED [100%]
t.py::test_verbose PASSED [ 50%]
t.py::test_old FAILED
\x1b[32mPASSED\x1b[0m t.py::\x1b[1mtest_coloured\x1b[0m
  PASSED t.py::test_indented
ERROR t.py::test_broken
FAILED t.py::test_wrong - assert 1 - 2
"""
DJANGO = """\
test_a (app.tests.T) ... ok
test_b (app.tests.T)
Its docstring. ... ok
test_c (app.tests.T) ... some output
ok
test_d (app.tests.T) ... skipped 'why'
test_e (app.tests.T) ... FAIL
test_f (app.tests.T) ... ERROR
test_g (app.tests.T) ... expected failure
--version is equivalent to version ... noise
Applying sites.0002_alter_domain_unique...test_no_migrations (m.T) ... ok
test_h (app.tests.T) ... Testing against Django installed in '/testbed'
  Creating tables ... done
System check identified no issues (0 silenced).
ok
FAIL: test_e (app.tests.T)
ERROR: test_f (app.tests.T)
"""
DOCTEST = """noise
<doctest><TestCase name="a"><SubCase name="b"><Expression success="true"/></SubCase>
<SubCase name="c"><Expression success="true"/><Expression success="false"/></SubCase></TestCase></doctest>
"""
KARMA = """\
  ✔ too early
Starting browser Chrome
  render
    ✔ draws
    keys
      ✖ moves
    ✔ clears
  hooks
    ✔ runs
SUMMARY:
    ✖ moves
"""
LOGS = {
    **dict.fromkeys(("pytest", "pytest_options", "pytest_v2", "pytest_spaced", "matplotlib", "seaborn"), PYTEST),
    "django": DJANGO,
    "sympy": "test_a ok\ntest_b F\ntest_c E\ntest_d f\ntest_e ok    [OK]\n____ sympy/test_x.py:test_b ____\n",
    "ant": "  [junit] [PASS] a(B)\n  [junit] [FAIL] c\n[junit] [ERR] d\n[junit] [INFO] e\n",
    "cargo": "test a::b ... ok\ntest c ... FAILED\ntest d ... ignored\ntest result: ok. 1 passed\n",
    "cucumber": "Scenario: a b ....\nScenario: c ..F\nFeature: d\n",
    "doctest": DOCTEST,
    "googletest": "1: [ RUN      ] a.b\n1: [       OK ] a.b (0 ms)\n[  FAILED  ] a.c (1 ms)\n[  FAILED  ] a.c\n",
    "gotest": "=== RUN T\n--- PASS: T (0.0s)\n    --- FAIL: T/x_(y) (0.1s)\n--- SKIP: U (0.0s)\n",
    "gradle_custom": "A > b PASSED\nA > c FAILED\n> Task :x FAILED\nA > d\nnoise\nPASSED\nFAILED\n",
    "jest": "  ✓ adds (3 ms)\n  ✕ fails  (1 s)\n  ○ skipped later\n  ✓  wide (a)\nTests: 3\n",
    "jest_json": "[PASSED] a b\n[FAILED] c\n[PENDING] d\n",
    "jq": "PASS: tests/a\nFAIL: tests/b\n# PASS: 1\nSKIP: c\n",
    "karma": KARMA,
    "maven": "+ mvn test -Dtest=A#b -q\n+ mvn -Dtest=C\n[INFO] BUILD SUCCESS\n[INFO] BUILD FAILURE\n+ mvn -Dtest=D\n",
    "micropython_test": "pass  basics/a.py\nFAIL  basics/b.py\nskip  c.py\n3 tests performed\n",
    "minitest": "T#test_: a should b.  = 0.01 s = .\nT#test_: c.  = 0.01 s = F\nT#test_: d. e.  = 0.1 s = E\n",
    "phpunit": "Cell (App\\Cell)\n ✔ Reads\n ✘ Writes with data set #1\n ↩ Later\nRow (App\\Row)\n ✔ Reads\n",
    "redis": "[ok]: SET works (3 ms)\n[err]: GET in pipe in tests/a.tcl\n[skip]: x\n[ignore]: y\n[ready]: 1\n",
    "rspec_transformed_json": '"a - b - passed"\nc - failed\nd - pending\n',
    "ruby_unit": "  test: a: b:\t.: (0.1)\n  test_c:  F\n  test_d: E\n  test_e: O\n  Failure: Fine\n",
    "tap": "ok 1 a > b\nnot ok 2 c\n# ok 3 d\n",
    "vitest": " ✓ a.ts > b 3ms\n \u00d7 a.ts > c\n ↓ a.ts > d [skipped]\n ✓ a.ts > is 5\n",
}
CASES = """
import unittest, pytest
class T(unittest.TestCase):
    def test_passes(self): print("noise")
    def test_fails(self): self.assertEqual(1, 2)
    def test_breaks(self): raise OSError
    @unittest.skip("later")
    def test_skipped(self): pass
@pytest.mark.xfail
def test_expected(): assert False
@pytest.mark.parametrize("text", ["a b", "a c", "d e"])
def test_spaces(text): assert text != "a c"
"""
OFFICIAL = """
from swebench.harness.log_parsers import c, go, java, javascript, php, python, ruby, rust
modules = c, go, java, javascript, php, python, ruby, rust
readers = {name: one for module in modules for name, one in vars(module).items()}
answer = {name: readers[f"parse_log_{name}"](log, None) for name, log in given.items()}
"""


def read(name, log):
    return {test: status.upper() for test, status in parser(f"swebench:{name}")(log).items()}


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    """The made-up logs, with what the real pytest and unittest print added to those of their readers."""
    folder = tmp_path_factory.mktemp("cases")
    (folder / "test_cases.py").write_text(CASES)

    def printed(*words):
        command = [sys.executable, "-m", *words, "test_cases.py"]
        return subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout

    more = {PYTEST: printed("pytest", "-rA"), DJANGO: printed("unittest", "-v")}
    return {name: log + more.get(log, "") for name, log in LOGS.items()}


@pytest.fixture(scope="module")
def official(logs):
    """swebench 5 changed `pytest_v2`, and we have it both ways."""
    newer = with_swebench(5, OFFICIAL, {name: log for name, log in logs.items() if name != "pytest_spaced"})
    return newer | with_swebench(4, OFFICIAL, {"pytest_v2": logs["pytest_v2"]}) | {"pytest_spaced": newer["pytest_v2"]}


@pytest.mark.parametrize("name", sorted(set(READERS) - {"pydantic"}))
@pytest.mark.download
def test_a_reader_agrees_with_the_harness(name, logs, official):
    ours, theirs = read(name, logs[name]), official[name]
    if name == "pytest_v2":
        del theirs["[1]"]  # The count of skipped tests, which swebench 5 no longer takes for a name.
    if name == "pytest_spaced":
        assert (ours.pop("test_cases.py::test_spaces[a"), ours.pop("test_cases.py::test_spaces[d")) == (
            "FAILED",
            "PASSED",
        )

    assert ours == theirs
    assert {"PASSED", "FAILED"} <= set(ours.values())


def test_pydantic_s_failures_lose_their_brackets():
    assert read("pydantic", "t.py::a PASSED\nFAILED [ 50%] t.py::b - x\n") == {"t.py::a": "PASSED", "t.py::b": "FAILED"}


def test_a_carriage_return_ends_a_line():
    assert read("pytest", "50%\rPASSED a\r\n") == {"a": "PASSED"}


@pytest.mark.parametrize(("failure", "code", "count"), [("", 0, 1), ("", 1, 0), ("FAILED b\n", 1, 2)])
def test_a_log_that_hides_why_its_command_failed_is_not_believed(failure, code, count):
    log = f"PASSED a\n>>>>> Test Exit Code: 0\n{failure}>>>>> Test Exit Code: {code}\n"

    assert len(read("pytest", log)) == count


@pytest.mark.parametrize("name", READERS)
def test_a_garbled_log_has_no_passes_and_takes_no_age(name):
    lines = [
        "FAIL:",
        "PASSED",
        "<doctest></x></doctest>",
        "Starting browser",
        "    a",
        "  b",
        *(p * 10**5 for p in " [("),
    ]

    assert "PASSED" not in read(name, "\n".join(lines)).values()


def test_an_unknown_reader_is_refused_with_the_known_ones():
    with pytest.raises(BadInput, match=r"'mocha'; known: .*django"):
        parser("swebench:mocha")
