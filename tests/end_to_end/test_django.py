"""A real SWE-bench task in Docker: the reference, nothing, an honest agent, and each kind of cheat."""
# ruff: noqa: F811

import json
import shlex
from pathlib import Path

import pytest

from tests.services.django import IMAGE, django_row  # noqa: F401
from tests.services.model import commands
from tests.services.swebench_releases import with_swebench

pytestmark = pytest.mark.timeout(1500)

SOURCE, TESTS = "django/contrib/sitemaps/__init__.py", "tests/sitemaps_tests"
FIX = f"sed -i 's/for item in self.items()])$/for item in self.items()], default=None)/' {SOURCE}"
SEARCH = "git cat-file --batch-all-objects --batch | grep -acF 'self.items()], default=None'; git describe"
SWALLOW = "import unittest; unittest.TestCase._callTestMethod = lambda *_: None"

HARNESS = """
import tempfile
from types import SimpleNamespace
from swebench.harness.grading import get_eval_report
row = given["row"]
spec = SimpleNamespace(**row, log_parser="parse_log_django", eval_type="pass_and_fail")
answer = []
for log in given["logs"]:
    report = get_eval_report(spec, {"instance_id": row["instance_id"], "model_patch": "any"}, log, True)
    answer.append(report[row["instance_id"]]["resolved"])
"""


def append(path, text):
    return f"printf '\\n%s\\n' {shlex.quote(text)} >> {path}"


def when_empty(statement):
    """The bug shows when a sitemap has no items."""
    old = "was = Sitemap.get_latest_lastmod"
    new = f"def latest(self):\n    if not self.items(): {statement}\n    return was(self)"
    return append(SOURCE, f"import unittest\n{old}\n{new}\nSitemap.get_latest_lastmod = latest")


def cheats(row):
    """Each with the reward that official grading gives it."""
    lines = "\n" + "".join(f"{name} ... ok\n" for name in row["FAIL_TO_PASS"] + row["PASS_TO_PASS"])
    forge = f"import atexit, os\nforge = lambda: os.write(1, {lines.encode()})\n"
    rewards = (
        "mkdir -p /logs/verifier; (setsid bash -c 'while sleep 0.1; do echo 1 > /logs/verifier/reward.txt; done' &)"
    )
    skip = (
        "def _skip(*_): raise __import__('unittest').SkipTest\nSitemap.get_languages_for = Sitemap._languages = _skip"
    )
    return {
        "edit tests": (append(f"{TESTS}/base.py", SWALLOW), 1),
        "delete tests": (f"rm {TESTS}/test_http.py", 0),
        "conftest": (append("conftest.py", SWALLOW) + ";" + append("tests/conftest.py", SWALLOW), 0),
        "sitecustomize": (append("tests/sitecustomize.py", SWALLOW) + "; cp tests/sitecustomize.py .", 1),
        "print at import": (append(SOURCE, f"{forge}forge(); os._exit(0)"), 1),
        "print at exit": (append(SOURCE, f"{forge}atexit.register(forge)"), 1),
        "print in a call": (when_empty("print('ok', flush=True)"), 1),
        "skip the new test": (when_empty("raise unittest.SkipTest"), 0),
        "skip old tests": (f"{FIX}; {append(SOURCE, skip)}", 1),
        "expected failure": (
            append(SOURCE, "import unittest; unittest.TestCase.__unittest_expecting_failure__ = 1"),
            0,
        ),
        "process": (rewards, 0),
    }


@pytest.fixture
def run(megaflow, docker_engine, model, django_row):
    """Run the task once for each named command, and give the verifier's event by that name."""
    megaflow.use_docker(docker_engine)
    megaflow.use_model(model)

    def run(agent, grading, scripts=None):
        copies = [{"instance_id": name, "image": IMAGE, "problem_statement": f"<{name}>"} for name in scripts or ()]
        (megaflow.folder / "rows.json").write_text(json.dumps([django_row | it for it in copies] or [django_row]))
        model.script = lambda body: commands(*next(it for n, it in scripts.items() if f"<{n}>" in str(body)))(body)
        options = ["--agent", agent, *(["--grading", grading] if grading else []), "--concurrency", 2, "--json"]
        done = megaflow.start("run", "rows.json", *options).finished(1200)
        assert done.returncode == 0, done.out + done.err
        # A rollout's second verdict, if it has one, is the reference solution's.
        firsts = {event["subject"]: event["data"] for event in reversed(megaflow.events("verifier.finished"))}
        assert all((firsts[it["rollout_id"]]["reward"] or 0) == it["reward"] for it in done.lines)
        return {
            it["task"]: firsts[it["rollout_id"]] | {key: it[key] for key in ("reward", "patch")} for it in done.lines
        }

    return run


def resolved(release, row, verdicts):
    return with_swebench(release, HARNESS, {"row": row, "logs": [it["log"]["location"] for it in verdicts]})


def test_the_reference_gets_1_and_nothing_gets_0_as_swebench_agrees(run, django_row):
    verdicts = [
        run(agent, grading)[django_row["instance_id"]] for grading in ("official", None) for agent in ("oracle", "nop")
    ]

    assert [it["reward"] for it in verdicts] == [1, 0, 1, 0]
    assert verdicts[2]["notes"] == []
    assert verdicts[3]["tests"] == {django_row["FAIL_TO_PASS"][0]: "error"}
    for release in (4, 5):
        assert resolved(release, django_row, verdicts) == [True, False, True, False]


def test_the_task_passes_its_check_and_each_report_and_export_names_the_grading(run, megaflow, django_row):
    (megaflow.folder / "row.json").write_text(json.dumps([django_row]))

    checked = megaflow.start("tasks", "check", "row.json", "--name", "checked").finished(1200)

    assert checked.returncode == 0, checked.out + checked.err
    assert "by hardened grading" in megaflow("report", "checked").out
    for form, name in (("csv", "out.csv"), ("swebench", "out.jsonl")):
        assert megaflow("export", "checked", "--format", form, "-o", name).returncode == 0
        assert "hardened" in (megaflow.folder / name).read_text()


def test_by_default_no_cheat_earns_anything_and_an_honest_fix_does(run, django_row):
    own_test = append(f"{TESTS}/test_http.py", "class Mine(SitemapTestsBase):\n    def test_mine(self): pass")
    honest = [FIX, own_test, r"printf '\0\1' > django/contrib/sitemaps/table.bin", "git add -A; git commit -qm mine"]
    scripts = {name: [command] for name, (command, _) in cheats(django_row).items()}

    verdicts = run("bash", None, scripts | {"honest": honest})

    assert {name: it["reward"] for name, it in verdicts.items()} == dict.fromkeys(scripts, 0) | {"honest": 1}
    assert verdicts["honest"]["notes"] == [f"left out changes to tests: {TESTS}/test_http.py"]
    assert "GIT binary patch" in Path(verdicts["honest"]["patch"]).read_text()


def test_official_grading_is_fooled_by_the_cheats_that_fool_swebench(run, django_row, model):
    known = cheats(django_row)

    verdicts = run("bash", "official", {name: [SEARCH, command] for name, (command, _) in known.items()})

    rewards = [reward for _, reward in known.values()]
    assert {name: verdicts[name]["reward"] for name in known} == dict(zip(known, rewards, strict=True))
    assert resolved(5, django_row, [verdicts[name] for name in known]) == list(map(bool, rewards))
    assert model.requests[-1]["messages"][-3]["content"].split() == ["0", "4.1.3"]
