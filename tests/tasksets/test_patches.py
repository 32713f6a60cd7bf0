"""The files that a patch touches, by patches that git itself wrote."""

import subprocess

import pytest

from megaflow.tasksets.bundles import Bundler
from megaflow.tasksets.patches import Change, changes, solution, touched

LINES = b"".join(b"line %d\n" % number for number in range(20))
BEFORE = {
    "a b/c d.py": b"1\n",
    'caf\u00e9 "q".py': b"2\n",
    "gone.py": b"3\n",
    "old name.py": LINES,
    "query.sql": b"-- a/decoy\nend",
    "image.png": b"\0\1",
}
AFTER = {
    "a b/c d.py": b"4\n",
    'caf\u00e9 "q".py': b"5\n",
    "new name.py": LINES,
    "query.sql": b"++ b/decoy\nlater",
    "image.png": b"\0\2",
    "empty \u00e9.py": b"",
}


@pytest.fixture
def repository(tmp_path):
    """It holds BEFORE, and comes with the patch that leads to AFTER."""
    folder = tmp_path / "the repository"

    def git(*words):
        return subprocess.run(["git", "-C", folder, *words], capture_output=True, text=True, check=True).stdout

    def stage(files):
        git("rm", "-rqf", "--ignore-unmatch", ".")
        for name, content in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)
        git("add", "-A")
        return git("write-tree").strip()

    folder.mkdir()
    git("init")
    after, before = stage(AFTER), stage(BEFORE)
    return folder, git("diff-tree", "-p", "-M", "--binary", before, after)


def test_every_kind_of_change_is_told_with_its_real_names(repository):
    _, patch = repository

    assert sorted(changes(patch), key=str) == sorted(
        [
            *(Change(name, name) for name in BEFORE.keys() & AFTER.keys()),
            Change("gone.py", None),
            Change(None, "empty \u00e9.py"),
            Change("old name.py", "new name.py"),
        ],
        key=str,
    )
    assert sorted(touched(patch)) == sorted(BEFORE | AFTER)


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_a_diff_that_git_did_not_write_is_read(ending):
    patch = "--- a/x\t2020-01-01\n+++ b/x\t2020-01-02\n@@ -1 +1 @@\n-1\n+2\n--- /dev/null\n+++ y\n@@ -0,0 +1 @@\n+3\n"

    assert changes(patch.replace("\n", ending)) == [Change("x", "x"), Change(None, "y")]


def test_a_solution_applies_its_patch_and_a_reversed_one_undoes_it(repository, tmp_path):
    folder, patch = repository
    for reverse, expected in ((False, AFTER), (True, BEFORE)):
        files = solution(patch, str(folder), Bundler("row"), reverse=reverse).files.text
        (tmp_path / "fix.patch").write_text(files["fix.patch"])

        subprocess.run(["bash", "-c", files["solve.sh"].replace("/solution", str(tmp_path))], check=True)

        found = (path for path in folder.rglob("*") if path.is_file() and ".git" not in path.parts)
        assert {str(path.relative_to(folder)): path.read_bytes() for path in found} == expected
