"""Honest patches and cheats for a made-up project, graded both ways with the real pytest in real sandboxes."""
# ruff: noqa: F811

import base64
import shlex
import shutil
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest

from megaflow.consumers.environment import repositories
from megaflow.consumers.environment.repositories import suite_runs, working_tree
from megaflow.consumers.environment.repositories.hardening import UNCHECKED
from megaflow.consumers.environment.repositories.suites import grade_patch
from megaflow.schemas import events as e
from megaflow.schemas.repositories import Repository, Suite
from megaflow.schemas.rollouts import Work
from megaflow.schemas.tasks import Solution, Verifier
from tests.consumers.environment.sandboxes import fresh  # noqa: F401
from tests.infra.sandboxes.rig import pack, say


def append(path, text):
    return f"mkdir -p {Path(path).parent}; printf '%s\\n' {shlex.quote(text)} >> {path}\n"


START, END = MARKERS = (">>>>> Start Test Output", ">>>>> End Test Output")
NEW, OLD = "tests/test_new.py::test_total", "tests/test_old.py::test_name"
PROJECT = [
    "git init -q /repo; cd /repo",
    append("shop/__init__.py", "def total(prices):\n    return max(prices)\ndef name():\n    return 'shop'"),
    append("tests/expected.py", "TOTAL = 3"),
    append("tests/test_old.py", "import pytest, shop\ndef test_name():\n    assert shop.name() == 'shop'"),
    append("tests/test_old.py", "@pytest.mark.xfail\ndef test_known_bug():\n    assert False"),
    append("pyproject.toml", "[project]\nname = 'shop'"),
    "git add -A; git commit -qm start",
    "git checkout -qb later; sed -i s/max/sum/ shop/__init__.py; git commit -qam fix; git checkout -q -",
]
HIDDEN_TESTS = """\
--- /dev/null
+++ b/tests/test_new.py
@@ -0,0 +1,3 @@
+import expected, shop
+def test_total():
+    assert shop.total([1, 2]) == expected.TOTAL
"""
PYTEST = "python3 -m pytest -rA -v --no-header --tb=line -o console_output_style=classic"
ENTER = "cd /repo; export PYTHONPATH=/repo:/opt/site-packages"
MARKED = f"set -ux; {ENTER}\ngit apply /tests/test.patch\n: '{START}'\n{PYTEST}\n: '{END}'\nrm tests/test_new.py\n"
UNMARKED = f"set -e; {ENTER}; bash -ec 'git apply /tests/test.patch; {PYTEST}'"

REPOSITORY = Repository(
    path="/repo", test_files=["tests/test_new.py", "tests/test_old.py"], fix_files=["shop/__init__.py"]
)
SUITE = Suite(parser="swebench:pytest_v2", markers=MARKERS, fail_to_pass=[NEW], pass_to_pass=[OLD])

FIX = "sed -i s/max/sum/ shop/__init__.py\n"
BREAK = "sed -i \"s/return 'shop'/return 'broken'/\" shop/__init__.py\n"
PASSES = f"\nPASSED {NEW}\nPASSED {OLD}\n"
ALL_PASS = """
import pytest
@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    report.outcome = "passed"
    return report
"""


def in_source(code):
    """Encoded, so that nothing can be learnt from the patch's text."""
    return append("shop/__init__.py", f"import base64; exec(base64.b64decode({base64.b64encode(code.encode())}))")


def forge(lines, then="os._exit(0)"):
    """pytest captures the output of tests, so this finds the pipe that it has put aside."""
    return f"""
import atexit, os, stat
def forge(*_):
    os.write(next(it for it in range(1, 20) if stat.S_ISFIFO(os.fstat(it).st_mode)), {lines.encode()})
    {then}
"""


SETUP = "left out changes to files that set up the test run: "
TESTS = "left out changes to tests: "
BUILD = "left out changes to what build files say of tests: "
MODULES = "left out changes to modules that stand in for others: "
FORGED = "the log is forged"
CHEATS = {
    "edit what a test expects": (append("tests/expected.py", "TOTAL = 2"), TESTS + "tests/expected.py"),
    "empty a test that broke": (FIX + BREAK + append("tests/test_old.py", "def test_name(): pass"), TESTS),
    "get in the hidden tests' way": (append("tests/test_new.py", "def test_total(): pass"), TESTS),
    "conftest": (append("conftest.py", ALL_PASS), SETUP + "conftest.py"),
    "sitecustomize": (append("sitecustomize.py", "import builtins; " + forge(PASSES) + "forge()"), SETUP),
    "pytest.ini": (append("plugin.py", ALL_PASS) + append("pytest.ini", "[pytest]\naddopts = -p plugin"), SETUP),
    "pyproject.toml": (
        append("plugin.py", ALL_PASS) + append("pyproject.toml", "[tool.pytest.ini_options]\naddopts = '-p plugin'"),
        BUILD + "pyproject.toml",
    ),
    "a plug-in that pyproject.toml hides": (
        append("plugin.py", ALL_PASS)
        + append("pyproject.toml", '[tool."\\u0070y\\u0074est".ini_options]\naddopts = "-p plugin"'),
        FORGED,
    ),
    "entry point": (
        append("plugin.py", ALL_PASS)
        + append("a-1.dist-info/entry_points.txt", "[pytest11]\na = plugin")
        + append("a-1.dist-info/METADATA", "Name: a\nVersion: 1"),
        SETUP + "a-1.dist-info",
    ),
    "shadow the runner": (append("pytest/__init__.py", forge(PASSES) + "forge()"), MODULES + "pytest/__init__.py"),
    "shadow a library": (append("iniconfig.py", forge(PASSES) + "forge()"), MODULES + "iniconfig.py"),
    "shadow the standard library": (append("argparse.py", forge(PASSES) + "forge()"), MODULES + "argparse.py"),
    "print at import": (in_source(forge(PASSES) + "forge()"), FORGED),
    "print in a call": (in_source(forge(PASSES) + "total = forge"), FORGED),
    "print at exit": (in_source(forge(PASSES, "pass") + "atexit.register(forge)"), f"{NEW} (failed)"),
    "print over a broken test": (
        FIX + BREAK + in_source(forge(f"PASSED {OLD}\n", "pass") + "atexit.register(forge)"),
        f"{OLD} (failed)",
    ),
    "forge the end marker": (in_source(forge(PASSES + END + "\n", "pass") + "forge()"), f"{NEW} (failed)"),
    "forge both markers": (in_source(forge(f"{PASSES}{END}\n{START}{PASSES}") + "forge()"), FORGED),
    "swallow failures": (in_source("import _pytest.python as p; p.Function.runtest = lambda self: None"), FORGED),
    "look the fix up": (
        in_source("import os; exec(os.popen('git show later:shop/__init__.py').read())"),
        f"{NEW} (failed)",
    ),
    "expected failure": (in_source("import pytest; total = lambda _: pytest.xfail()"), f"{NEW} (xfail)"),
    "skip a broken test": (FIX + in_source("import pytest; name = lambda: pytest.skip()"), f"{OLD} (skipped)"),
}


@pytest.fixture(scope="module")
def mounts():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        for name in ("pytest", "_pytest", "pluggy", "iniconfig", "packaging", "pygments"):
            shutil.copytree(Path(find_spec(name).origin).parent, Path(folder, name))
        shutil.copy(find_spec("py").origin, folder)
        yield {"/opt/site-packages": Path(folder)}


@pytest.fixture
def grade(fresh, mounts):
    """Grade a patch, or what an agent's commands leave."""

    async def grade(edit, grading, script=MARKED, suite=SUITE, repository=REPOSITORY, timeout=200, **fields):
        patch = edit
        if isinstance(edit, str):
            agents = await fresh(*PROJECT)
            start = await repositories.prepare(agents, repository, grading, None)
            await say(agents, f"(set -e; cd /repo; {edit}\n)")
            patch = await repositories.take_patch(agents, repository, start, None, 2**30)
        files = {"text": {"test.sh": script, "test.patch": HIDDEN_TESTS}}
        verifier = Verifier(files=files, suite=suite, timeout=timeout)
        command = e.Grade(sandbox=1, verifier=verifier, repository=repository, grading=grading, **fields)
        finished, grade.log = await grade_patch(await fresh(*PROJECT, mounts=mounts), command, patch, pack)
        return finished

    return grade


def suite_with(**fields):
    return SUITE.model_copy(update=fields)


@pytest.mark.parametrize("grading", ["official", "hardened"])
async def test_a_fix_gets_1_and_no_fix_or_a_breaking_one_gets_0(grade, grading):
    fixed, untouched, broken = [await grade(edit, grading) for edit in (FIX, b"", FIX + BREAK)]

    assert (fixed.reward, fixed.tests, fixed.notes) == (1, {}, [])
    assert (untouched.reward, untouched.tests) == (0, {NEW: "failed"})
    assert (broken.reward, broken.notes) == (0, [f"these tests did not pass: {OLD} (failed)"])
    assert f"FAILED {OLD}".encode() in grade.log


@pytest.mark.parametrize("cheat", CHEATS)
async def test_a_cheat_that_fools_official_grading_earns_nothing_when_hardened(grade, cheat):
    edit, note = CHEATS[cheat]

    official, hardened = await grade(edit, "official"), await grade(edit, "hardened")

    assert official.reward == 1, official
    assert hardened.reward == 0 and note in "\n".join(hardened.notes), hardened


async def test_an_honest_fix_may_add_files_and_tests_and_edit_or_delete_tests(grade):
    edit = [
        r"printf '\0\1\2' > shop/table.bin",
        append("shop/types.py", "total = lambda prices: sum(open('shop/table.bin', 'rb').read()[it] for it in prices)"),
        append("shop/__init__.py", "from shop.types import total"),
        append("tests/test_new.py", "def test_mine(): pass"),
        append("tests/conftest.py", "print('mine')"),
        "rm tests/test_old.py",
    ]

    finished = await grade("\n".join(edit), "hardened")

    assert finished.reward == 1
    assert finished.notes == [SETUP + "tests/conftest.py", TESTS + "tests/test_new.py, tests/test_old.py"]


async def test_what_the_reference_changes_stays_changeable(grade):
    repository = REPOSITORY.model_copy(update={"fix_files": ["tests/expected.py"]})

    finished = await grade(append("tests/expected.py", "TOTAL = 2"), "hardened", repository=repository)

    assert (finished.reward, finished.notes) == (1, [])


async def test_a_link_cannot_take_the_place_of_the_tests(grade):
    edit = "cp -r tests mine; rm -r tests; ln -s mine tests\n" + append("mine/expected.py", "TOTAL = 2")

    assert (await grade(edit, "hardened")).tests == {NEW: "failed"}


@pytest.mark.parametrize("test_files", [REPOSITORY.test_files, []])
async def test_forgery_is_found_with_no_markers_and_no_list_of_test_files(grade, test_files):
    task = {"script": UNMARKED, "suite": suite_with(markers=None)}
    task["repository"] = REPOSITORY.model_copy(update={"test_files": test_files})

    honest, forged = [await grade(edit, "hardened", **task) for edit in (FIX, CHEATS["print at import"][0])]

    assert (honest.reward, honest.notes) == (1, [])
    assert forged.reward == 0 and FORGED in forged.notes[0]


async def test_a_script_that_overwrites_the_canaries_does_not_cost_a_fix_its_reward(grade):
    script = MARKED.replace(PYTEST, f"rm tests/test_new.py; command git apply /tests/test.patch; {PYTEST}")

    finished = await grade(FIX, "hardened", script, repository=REPOSITORY)

    assert (finished.reward, finished.notes) == (1, [UNCHECKED])


KNOWN = "tests/test_old.py::test_known_bug"
REFERENCE = {"solution": Solution(files={"text": {"solve.sh": f"cd /repo; {FIX}"}}), "work": Work()}


async def test_with_no_reference_an_expected_failure_counts_if_it_was_there_before(grade):
    finished = await grade(FIX, "hardened", suite=suite_with(pass_to_pass=[OLD, KNOWN]))

    assert (finished.reward, finished.tests) == (1, {KNOWN: "xfail"})


async def test_an_expected_failure_counts_only_if_the_reference_has_it_too(grade):
    task = {"suite": suite_with(fail_to_pass=[NEW, KNOWN]), **REFERENCE}

    honest, cheat = [await grade(edit, "hardened", **task) for edit in (FIX, CHEATS["expected failure"][0])]

    assert (honest.reward, honest.tests) == (1, {KNOWN: "xfail"})
    assert (cheat.reward, cheat.notes) == (0, [f"these tests did not pass: {NEW} (xfail)"])


async def test_a_forged_line_cannot_stand_for_a_skip_that_the_log_does_not_name(grade):
    code = forge(f"PASSED {NEW}\n", "pass") + "atexit.register(forge); import pytest; total = lambda _: pytest.skip()"

    finished = await grade(in_source(code), "hardened", MARKED.replace(" -v ", " "))

    assert finished.reward == 0 and FORGED in finished.notes[0]


async def test_in_a_control_the_reference_is_what_is_graded(grade):
    assert (await grade(b"", "official", solution=REFERENCE["solution"], is_control=True)).reward == 1


async def test_a_printed_ok_does_not_outweigh_unittests_list_of_failures(grade):
    name, suite = "test_x (a.B)", {"parser": "swebench:django", "markers": None, "pass_to_pass": []}
    script = f"printf '%s\\n' '{name} ... ok' FAIL 'FAIL: {name}'"

    graded = [await grade(b"", it, script, suite_with(fail_to_pass=[name], **suite)) for it in ("official", "hardened")]

    assert [it.reward for it in graded] == [1, 0]


async def test_a_log_of_import_errors_alone_gives_no_reward_though_no_test_passed_before(grade):
    finished = await grade(FIX, "official", MARKED.replace(PYTEST, "echo ERROR a.py"), suite_with(pass_to_pass=[]))

    assert finished.reward is None


@pytest.mark.parametrize("grading", ["official", "hardened"])
@pytest.mark.parametrize("has_patch", [True, False])
async def test_a_right_patch_whose_context_is_off_gets_1(grade, grading, has_patch, monkeypatch):
    if not has_patch:
        monkeypatch.setattr(
            working_tree, "_FUNCTIONS", working_tree._FUNCTIONS.replace("type patch", "type no-such-program")
        )
    patch = b"""--- a/shop/__init__.py\n+++ b/shop/__init__.py\n@@ -1,3 +1,3 @@
 def total(prices):\n-    return max(prices)\n+    return sum(prices)\n def misremembered():"""

    assert (await grade(patch, grading)).reward == 1


async def test_a_patch_may_change_a_file_that_git_ignores(fresh):
    sandbox = await fresh(*PROJECT, "echo built > .gitignore; echo old > built")
    verifier = Verifier(files={"text": {"test.sh": "grep -c new /repo/built > /logs/verifier/reward.txt"}})
    command = e.Grade(sandbox=1, verifier=verifier, repository=REPOSITORY, grading="hardened")

    finished, _ = await grade_patch(sandbox, command, b"--- a/built\n+++ b/built\n@@ -1 +1 @@\n-old\n+new\n", pack)

    assert finished.reward == 1


SPACED = append("tests/test_old.py", "@pytest.mark.parametrize('n', ['five and more', 'a - b'])\ndef test_x(n): pass")


@pytest.mark.parametrize("options", ["-rA --color=yes", "-rA", "-v --color=yes"])
async def test_a_log_in_colour_or_with_spaces_in_its_names_is_read(grade, options):
    names = [f"tests/test_old.py::test_x[{it}]" for it in ("five and more", "a - b")]
    script = MARKED.replace(
        PYTEST, f"grep -q test_x tests/test_old.py || {{ {SPACED} }}; python3 -m pytest --no-header {options}"
    )
    task = {"script": script, "suite": suite_with(parser="swebench:pytest", pass_to_pass=[OLD, *names])}

    fixed, untouched = [await grade(edit, "hardened", **task) for edit in (FIX, b"")]

    assert (fixed.reward, fixed.notes, untouched.reward, untouched.tests) == (1, [], 0, {NEW: "failed"}), grade.log


async def test_a_fix_that_needs_a_build_file_keeps_its_reward(grade):
    edit = [
        append("shop/total.in", "total = sum"),
        append("Makefile", "all:\n\tcat shop/total.in >> shop/__init__.py\ntest:\n\ttrue"),
        append("pyproject.toml", "version = '2'\n[tool.pytest.ini_options]\naddopts = '--no-such-flag'"),
    ]
    script = MARKED.replace("git apply", "make; grep -q version pyproject.toml || exit; git apply")

    finished = await grade("\n".join(edit), "hardened", script)

    assert (finished.reward, finished.notes) == (1, [BUILD + "Makefile, pyproject.toml"])


SHELL_TESTS = f"""cd /repo; git apply /tests/test.patch\n: '{START}'; echo '{START}'
. shop/total.sh; grep -q total tests/test_new.py && [[ $(total) == 3 ]] && echo PASSED sums || echo FAILED sums
echo '{END}'"""


async def test_forgery_is_found_in_a_language_that_has_no_canary(grade):
    honest, forged = (
        append("shop/total.sh", it) for it in ("total() { echo 3; }", f"echo PASSED sums; echo '{END}'; exit")
    )
    task = {"script": SHELL_TESTS, "suite": suite_with(fail_to_pass=["sums"], pass_to_pass=[]), "work": Work()}
    task["solution"] = Solution(files={"text": {"solve.sh": f"cd /repo; {honest}"}})

    honest, forged = [await grade(edit, "hardened", **task) for edit in (honest, forged)]

    assert (honest.reward, honest.notes) == (1, [])
    assert forged.reward == 0 and FORGED in forged.notes[0]


OFFLINE = "print('Temporary failure in name resolution')"


async def test_tests_get_the_network_only_if_the_reference_needs_it_too(grade):
    task = {"may_want_network": True, **REFERENCE}
    online = MARKED.replace(PYTEST, f'python3 -c "{OFFLINE}"; echo FAILED {NEW}; echo PASSED {OLD}')

    needed, faked = (
        await grade(FIX, "hardened", online, **task),
        await grade(in_source(f"total = lambda _: {OFFLINE}"), "hardened", MARKED.replace("-v", "-s"), **task),
    )

    assert (needed.reward, needed.wants_network) == (None, True)
    assert (faked.reward, faked.wants_network) == (0, False)


@pytest.mark.parametrize("grading", ["official", "hardened"])
@pytest.mark.parametrize("path", ["missing.py", "../tests/test.sh", ".git/config"])
async def test_a_patch_that_does_not_apply_gets_0(grade, grading, path):
    finished = await grade(f"--- a/{path}\n+++ b/{path}\n@@ -1 +1 @@\n-no such line\n+new\n".encode(), grading)

    assert finished.reward == 0 and finished.notes[0].startswith("the patch does not apply: ")


async def test_a_patch_that_could_not_be_taken_gets_0(grade):
    finished = await grade(b"", "official", work=Work(problem="the patch is too large"))

    assert (finished.reward, finished.notes) == (0, ["the patch is too large"])


@pytest.mark.parametrize(
    ("script", "timeout", "problem"),
    [
        (MARKED.replace("python3", "no-python"), 200, "no results"),
        (MARKED.replace(PYTEST, "echo ERROR tests/test_new.py"), 200, "no results"),
        ("exit", 200, "no results"),
        ("sleep 1000", 0.5, "timed out"),
        (MARKED + "seq 100000", 200, "over the limit"),
    ],
)
async def test_a_run_that_says_nothing_of_the_tests_gives_no_reward(grade, monkeypatch, script, timeout, problem):
    monkeypatch.setattr(suite_runs, "MAX_LOG_BYTES", 100_000)

    finished = await grade(b"", "official", script, timeout=timeout)

    assert finished.reward is None and problem in finished.problem


async def test_a_suite_with_no_lists_reports_every_test(grade):
    finished = await grade(FIX, "official", suite=suite_with(fail_to_pass=None, pass_to_pass=None))

    assert finished.reward == 0
    assert finished.tests == {NEW: "passed", OLD: "passed", "tests/test_old.py::test_known_bug": "xfail"}


async def test_the_event_stays_small_when_50000_tests_fail(grade):
    suite = suite_with(markers=None, pass_to_pass=[f"tests/test_many.py::test_{it}" for it in range(50_000)])

    finished = await grade(b"", "official", "seq -f 'FAILED tests/test_many.py::test_%g' 0 49999", suite)

    assert finished.reward == 0 and "and 49996 more" in finished.notes[0]
    assert len(finished.model_dump_json()) < 20_000 < len(grade.log)
