"""Filters and slices."""

import pytest

from megaflow.schemas.errors import BadInput
from megaflow.tasksets import load


def names(*sources, filters=(), slice=None):
    return " ".join(loaded.task.name for loaded in load(list(map(str, sources)), filters, slice))


@pytest.fixture
def rows(write_rows, row):
    cells = {"a1": "easy", "a2": "hard", "b1": "easy", "b2": None, "c=1": 3}
    return write_rows(*(row | {"task_id": name, "Level": level} for name, level in cells.items()))


@pytest.mark.parametrize(
    ("filters", "slice", "expected"),
    [
        (["2"], None, "a2 b2"),
        (["^a", "b1$"], None, "a1 a2 b1"),
        (["LEVEL = easy"], None, "a1 b1"),
        (["level=easy", "^b"], None, "b1"),
        (["level=."], None, "a1 a2 b1 c=1"),
        (["level=^3$"], None, "c=1"),
        (["^c=1"], None, "c=1"),
        ([], "1:3", "a2 b1"),
        ([], "3:", "b2 c=1"),
        ([], ":99:2", "a1 b1 c=1"),
        (["1"], "1:2", "b1"),
    ],
)
def test_filters_choose_and_the_slice_counts_what_they_chose(rows, filters, slice, expected):
    assert names(rows, filters=filters, slice=slice) == expected


def test_a_folder_that_would_be_refused_can_be_filtered_out(write_task, tmp_path):
    write_task({"task.toml": "[environment]\ngpus = 8"}, name="needs-gpus"), write_task(name="plain")

    assert names(tmp_path, filters=["plain"]) == "plain"


def test_they_apply_to_folders_and_across_sources(write_task, rows):
    assert names(write_task(name="x1"), write_task(name="x2"), rows, filters=["2"], slice=":2") == "x2 a2"


def test_rows_that_are_not_chosen_are_not_built_and_the_rest_is_not_read(write_rows, row):
    path = write_rows({"task_id": "Python/broken"}, {"task_id": "other"}, row, "{ not JSON")

    assert names(path, "no such file", filters=["Python"], slice="1:2") == "Python/0"


@pytest.mark.parametrize(
    ("filters", "slice", "cause"),
    [
        (["z"], None, "filters: z: none of 5 tasks matches"),
        (["levle=easy"], None, "no row has the column 'levle'"),
        (["*a"], None, "'*a' is not a regular expression"),
        (["a"], "2:", "slice: 2: starts past the last of 2 tasks"),
        ([], "3:3", "chooses nothing"),
        ([], "::0", "chooses nothing"),
        ([], "-2:", "none negative"),
        ([], "3", "must be START:STOP"),
    ],
)
def test_a_choice_that_is_wrong_or_empty_is_refused(rows, filters, slice, cause):
    with pytest.raises(BadInput) as caught:
        names(rows, filters=filters, slice=slice)

    assert cause in str(caught.value)


def test_the_flags_choose_what_runs(megaflow):
    run = megaflow("run", "examples", "--agent", "nop", "--filter", "^fix-", "--slice", "1:", "--json")

    assert [line["task"] for line in run.lines] == ["fix-pagination"]
