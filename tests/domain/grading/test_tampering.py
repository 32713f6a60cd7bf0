"""Which changed files count as made by hand. The consumer's tests try the common cases in real sandboxes."""

import base64
import hashlib
import json
import re

import pytest

from megaflow.domain.grading import installations, runner_files
from megaflow.domain.grading.installations import File
from megaflow.domain.grading.runner_files import Places
from megaflow.domain.grading.tampering import Survey, asked_for, differing, planted_again

PATH = "/root/.pyenv/shims:/opt/conda/bin:/usr/bin"
PLACES = Places.of({"PATH": PATH, "PYTHONPATH": "src", "BASH_ENV": "/root/.bashrc"}, "/app")
SITE = "/usr/lib/python3.12/site-packages"
HOOK = b"import os; os._exit(0)"
PLUG_IN = b"[pytest11]\nmine = mine"
PYTHON = b"\x7fELF\0Py_BytesMain\0"


def file(content):
    """A text stands for a link's target."""
    if isinstance(content, str):
        return File(content, "", "", False)
    has_mark = bool(re.match(installations.PYTHONS_MARK, content))
    return File(None, hashlib.sha256(content).hexdigest(), hashlib.md5(content).hexdigest(), has_mark)


def survey(changed):
    pattern = f"{PLACES.pattern}|{installations.RECORDS}"
    changed = {path: it for path, it in changed.items() if re.search(pattern, path)}
    texts = {path: it for path, it in changed.items() if isinstance(it, bytes)}
    return Survey.of(runner_files.roles_of(changed, PLACES), {path: file(it) for path, it in changed.items()}, texts)


def record(name, content):
    return f"{name},sha256={base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode()[:-1]},1\r\n".encode()


def conda(**checksum):
    return json.dumps({"paths_data": {"paths": [{"_path": "bin/pytest", **checksum}]}}).encode()


def conda_noarch(name, content):
    """As conda lists a package that suits any Python."""
    entry = {"_path": f"site-packages/{name}", "sha256": hashlib.sha256(content).hexdigest()}
    places = {"files": [f"lib/python3.12/site-packages/{name}"], "extracted_package_dir": "/opt/conda/pkgs/a-1"}
    return json.dumps({**places, "paths_data": {"paths": [entry]}}).encode()


def editable(content):
    return {
        f"{SITE}/a.pth": content,
        f"{SITE}/a.dist-info/RECORD": record("a.pth", content),
        f"{SITE}/a.dist-info/direct_url.json": b'{"dir_info": {}}',
    }


@pytest.mark.parametrize(
    "changed",
    [
        {"/root/.bashrc": b"exit"},
        {"/app/src/_pytest/__init__.py": b""},
        {"/home/me/.local/bin/pytest": b""},
        {"/usr/lib/python312.zip": b""},
        {"/usr/lib/python3/dist-packages/apport_python_hook.py": HOOK},
        {"/usr/local/lib/libpython3.12.so.1.0": b""},
        {"/app/usercustomize/__init__.py": HOOK},
        {f"{SITE}/a.pth": b"\xef\xbb\xbf/app\r" + HOOK},
        {f"{SITE}/a.pth": "/tmp/elsewhere"},
        {SITE: "/tmp/elsewhere"},
        {f"{SITE}/pytest/__main__.py": "/tmp/__main__.py"},
        {f"{SITE}/_virtualenv.pth": HOOK, "/usr/pyvenv.cfg": b""},
        {"/usr/bin/python": "/tmp/python3", "/tmp/python3": b""},
        {f"{SITE}/a.pth": HOOK, f"{SITE}/a.dist-info/RECORD": record("b.pth", HOOK) + b"a.pth,,\n"},
        {f"{SITE}/a.pth": HOOK, f"{SITE}/a.dist-info/RECORD": b"\0\xff,sha256=!\n"},
        editable(HOOK),
        editable(b"import _a_editable\r" + HOOK),
        editable(b"import _a_editable; " + HOOK),
        {"/app/a.egg-info/entry_points.txt": PLUG_IN, f"{SITE}/a.dist-info/RECORD": record("a.py", PLUG_IN)},
        {"/usr/lib/python3.12": "/tmp/elsewhere"},
        {f"{SITE}/a.pth": HOOK, "/usr/conda-meta/a.json": conda_noarch("a.pth", b"import a")},
        {"/opt/conda/bin/pytest": b"", "/opt/conda/conda-meta/pytest.json": conda(sha256="0")},
        {"/opt/conda/bin/pytest": b"", "/opt/conda/conda-meta/pytest.json": b"[" * 10**5},
    ],
    ids=lambda it: next(iter(it)),
)
def test_these_are_made_by_hand(changed):
    assert list(survey(changed).by_hand) == list(changed)[:1]


@pytest.mark.parametrize(
    "changed",
    [
        {"/app/model.pth": HOOK, "/app/conftest.py": b"", "/app/test": b"", "/app/src/random.py": b""},
        {"/app/unittest/test_mine.py": b"", "/app/bin/grep": b"", f"{SITE}/requests/api.py": b""},
        {f"{SITE}/mine.pth": b"/app\n", "/usr/lib/python3.12/mine.py": b"", "/usr/lib/python3.12/json/notes.txt": b""},
        {f"{SITE}/mine.egg-info": b"", "/app/mine.egg-info/entry_points.txt": b"[console_scripts]"},
        {"/usr/bin/python": "/usr/bin/python3.12", "/usr/bin/sh": "/bin/busybox", "/usr/bin/awk": "/usr/bin/gawk"},
        {"/app/v/lib/python3.12/site-packages/_virtualenv.pth": b"import _virtualenv", "/app/v/pyvenv.cfg": b""},
        {"/opt/conda/bin/python3.13": PYTHON, "/opt/conda/lib/python3.13/os.py": b""},
        {"/opt/conda/bin/pytest": b"", "/opt/conda/conda-meta/pytest.json": conda()},
        {
            "/opt/conda/lib/python3.12/site-packages/a.pth": b"import a",
            "/opt/conda/pkgs/a-1/site-packages/a.pth": b"import a",
            "/opt/conda/conda-meta/a.json": conda_noarch("a.pth", b"import a"),
        },
        editable(b"import _a_editable\n/app/src\n"),
        {
            "/app/a.egg-info/entry_points.txt": PLUG_IN,
            f"{SITE}/a.dist-info/RECORD": record("a.dist-info/entry_points.txt", PLUG_IN),
        },
        {"/root/.pyenv/shims/pytest": b"#!/usr/bin/env bash"},
        {
            f"{SITE}/coverage.pth": b"import coverage",
            f"{SITE}/c.dist-info/RECORD": record("coverage.pth", b"import coverage"),
        },
    ],
    ids=lambda it: next(iter(it)),
)
def test_these_are_left_alone(changed):
    assert survey(changed).by_hand == {}


def test_a_python_that_is_a_link_into_its_own_library_is_made_by_hand():
    changed = {"/usr/bin/python3.13": "/usr/lib/python3.13/os.py", "/usr/lib/python3.13/os.py": b""}

    assert list(survey(changed).by_hand) == list(changed)


def test_what_a_test_script_installs_again_is_not_planted():
    changed = {"/app/a.egg-info/entry_points.txt": PLUG_IN, f"{SITE}/easy-install.pth": HOOK, f"{SITE}/a.pth": HOOK}
    found = survey(changed)

    assert list(found.by_hand) == list(changed)
    assert planted_again(found.by_hand, found) == [f"{SITE}/a.pth"]


def test_a_program_off_the_path_or_a_tool_counts_only_in_place_of_the_tasks_own():
    paths = ["/jail/bin/bash", "/envs/testbed/bin/python", "/opt/conda/bin/grep", "/usr/bin/jq", "/usr/bin/cat"]
    untouched = {"/envs/testbed/bin/python": file(PYTHON), "/usr/bin/grep": file(b"grep"), "/usr/bin/cat": file(b"")}

    assert list(differing(survey(dict.fromkeys(paths, b"")).by_hand, untouched)) == paths[1:3]


def test_a_reference_that_only_installs_pytest_or_copies_bash_gives_no_leave_to_change_them():
    main, python = f"{SITE}/_pytest/main.py", "/usr/bin/python3"
    changes = survey(dict.fromkeys([main, python, "/usr/bin/bash"], b"the agent's")).by_hand
    solved = {main: b"new", f"{SITE}/p.dist-info/RECORD": record("_pytest/main.py", b"new"), "/jail/bin/bash": b""}
    after = {main: file(b"new"), python: file(PYTHON)}

    assert list(asked_for(changes, {python: file(b"broken")}, after, survey(solved))) == [python]
