"""What an export may replace, and what a failed one leaves."""

import os
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from megaflow.exports.token_tables import TokenTable


def everything():
    paths = (path for path in Path().rglob("*") if path.parts[0] != "home")
    return {path: path.is_file() and path.read_bytes() for path in paths}


@pytest.mark.parametrize(("form", "output"), [("atif", "out"), ("swebench", "out.json"), ("chat", "out"), ("csv", "o")])
def test_an_earlier_export_outlasts_a_failure_and_is_replaced_whole(home, form, output):
    first = home.add("first", 0, patch=b"x")
    home.export(form, output)
    before = everything()
    home.add("second", patch=b"x")
    broken = home.trajectory(home.add("third", 2, patch=b"x"))

    broken.write_text("{")
    assert str(broken) in home.refusal(form, output, "--max-tokens", 100)
    broken.unlink()
    assert "is missing: `megaflow replay run" in home.refusal(form, output, "--max-tokens", 100)
    assert everything() == before

    home.export(form, output, "--min-reward", 1, "--max-reward", 1)
    assert "second" in str(everything()) and first not in str(everything())


def test_a_file_that_is_no_export_is_never_replaced(home):
    result = home.trajectory(home.add())
    Path("results.jsonl").write_text('{"rollout_id": "0da2f2055b5f58177551", "task": "a"}\n')
    pq.write_table(pa.table({"instance_id": ["a"]}), "tasks.parquet")
    Path("cut.parquet").write_bytes(b"PAR1")
    before = everything()

    for path in ("results.jsonl", "tasks.parquet", "cut.parquet", result):
        assert "other than an earlier export" in home.refusal("csv", path)
    assert everything() == before


def test_an_empty_file_and_another_formats_export_are_replaced_and_a_link_is_followed(home):
    home.add()
    Path("empty").touch()
    Path("link").symlink_to("samples")
    with TokenTable(Path("samples")):
        pass

    for path in ("empty", "link", "new/folder/file"):
        home.export("csv", path)

    assert Path("link").is_symlink()
    assert Path("empty").read_text() == Path("samples").read_text() == Path("new/folder/file").read_text() != ""


@pytest.mark.parametrize("addition", ["notes.txt", "{trial}/notes.txt", "{trial}/agent/notes.txt"])
def test_a_folder_that_a_person_has_added_to_is_never_replaced(home, addition):
    trial = f"task__{home.add()}"
    home.export("atif", "out")
    Path("out", addition.format(trial=trial)).write_text("Mine.")
    before = everything()

    assert "other than an earlier export" in home.refusal("atif", "out")
    assert everything() == before


def test_a_path_of_the_wrong_kind_is_refused(home):
    home.add()
    Path("folder").mkdir()
    Path("file").touch()
    Path("loop").symlink_to("loop")
    os.mkfifo("pipe")

    assert all("is not a regular file" in home.refusal("csv", path) for path in ("folder", "pipe", "loop"))
    assert "is not a folder" in home.refusal("atif", "file")
    assert "cannot write file/below" in home.refusal("csv", "file/below")
    assert "standard output" in home.refusal("csv", "-")
