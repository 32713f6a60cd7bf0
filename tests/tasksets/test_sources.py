"""Which tasks the names on a command line stand for."""

from importlib.metadata import EntryPoint

import pytest

from megaflow import tasksets
from megaflow.schemas.errors import BadInput
from megaflow.tasksets import load


def names(*sources):
    return [loaded.task.name for loaded in load([str(source) for source in sources])]


def test_a_folder_gives_its_tasks_sorted_at_any_depth(write_task, tmp_path):
    for name in ("set/c", "set/a/deep/b", "set/.git/hidden", "set/c/environment/fixture"):
        write_task(name=name)
    (tmp_path / "set/docs").mkdir()
    (tmp_path / "set/docs/back").symlink_to(tmp_path / "set")

    assert names(tmp_path / "set") == ["b", "c"]


def test_sources_keep_their_order(write_task, write_rows, row):
    assert names(write_task(name="z"), write_rows(row), write_task(name="a")) == ["z", "Python/0", "a"]


def test_the_current_folder_is_named_by_its_real_name(write_task, monkeypatch):
    monkeypatch.chdir(write_task())

    assert names(".") == ["hello"]


def test_examples_are_the_packaged_ones_beside_a_folder_of_that_name(write_task, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert len(names("examples")) == 8

    write_task(name="examples/mine")
    assert len(names("examples")) == 8
    assert names("./examples") == ["mine"]


@pytest.mark.parametrize("lost", ["task.toml", "instruction.md", "tests/test.sh"])
def test_a_broken_task_among_good_ones_is_not_skipped(write_task, tmp_path, refusal, lost):
    write_task(name="set/good")
    broken = write_task({lost: None}, name="set/wrong")

    message = refusal(tmp_path / "set")

    assert message.startswith(f"{broken}: ") and lost in message


def test_two_tasks_with_one_name_are_both_pointed_out(write_task, refusal):
    first, second = write_task(name="a/same"), write_task(name="b/same")

    assert refusal(first, second) == f"two tasks are named 'same': {first} and {second}"


def test_a_missing_path_is_named(tmp_path, refusal):
    assert refusal(tmp_path / "nowhere") == f"{tmp_path}/nowhere: no such file or folder"


def test_an_empty_name_is_not_the_current_folder(write_task, monkeypatch, refusal):
    monkeypatch.chdir(write_task())

    assert "no such file or folder" in refusal("")


def test_a_folder_with_no_tasks_is_refused(tmp_path, refusal):
    assert refusal(tmp_path).startswith(f"{tmp_path}: no tasks here")


def test_a_file_of_another_kind_is_told_what_is_read(write_rows, refusal):
    assert ".jsonl or .json" in refusal(write_rows("a,b", name="rows.csv"))


def test_what_the_system_cannot_open_is_bad_input(refusal):
    assert "too long" in refusal("x" * 5000)


def test_a_line_break_in_a_name_stays_out_of_the_message(refusal):
    assert "no such file" in refusal("two\nlines")


def test_a_folder_of_a_data_sets_files_is_told_to_name_them(write_rows, row, tmp_path, refusal):
    write_rows(row)

    assert "name its .parquet, .jsonl or .json files" in refusal(tmp_path)


PLUGIN = """
from megaflow.tasksets.rows import DataSet
from megaflow.schemas.tasks import Task, Verifier

def build(row, bundler):
    verifier = Verifier(files=bundler.bundle_text({"test.sh": row["check"]}))
    return Task(name=row["title"], instruction="Guess.", verifier=verifier)

RIDDLES = DataSet("Riddles", ("title", "check"), build)
"""


def test_an_installed_package_adds_a_data_set(tmp_path, monkeypatch, write_rows, refusal):
    rows = write_rows({"Title": "sphinx", "check": "true"})
    assert "no known data set" in refusal(rows)

    metadata = tmp_path / "site/riddles-1.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text("Name: riddles\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[megaflow.data_sets]\nriddles = riddles:RIDDLES\n")
    (metadata.parent / "riddles.py").write_text(PLUGIN)
    monkeypatch.syspath_prepend(metadata.parent)

    assert names(rows) == ["sphinx"]
    assert "Riddles (title, check)" in refusal(write_rows({"colour": "red"}))


def test_a_plug_in_that_does_not_load_is_named(monkeypatch):
    broken = EntryPoint("mine", "no_such_module:DATA_SET", "megaflow.data_sets")
    monkeypatch.setattr(tasksets, "entry_points", lambda group: [broken])

    with pytest.raises(BadInput, match="plug-in no_such_module:DATA_SET does not load"):
        tasksets._data_sets()
