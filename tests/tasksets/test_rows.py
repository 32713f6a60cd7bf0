"""Reading data set files."""

import json

import pytest

from megaflow.tasksets import json_values, load


def tasks(path):
    return [loaded.task for loaded in load([str(path)])]


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


SPELLINGS = {
    "array": json.dumps,
    "indented array": lambda rows: json.dumps(rows, indent=2),
    "indented objects": lambda rows: "\n".join(json.dumps(row, indent=2) for row in rows),
    "windows": lambda rows: "\ufeff" + lines(rows).replace("\n", "\r\n"),
    "blank lines": lambda rows: "\n" + lines(rows).replace("\n", "\n \n\n"),
    "joined files": lambda rows: "".join("\ufeff" + lines([row]) for row in rows),
    "upper case": lambda rows: lines({key.upper(): cell for key, cell in row.items()} for row in rows),
    "CRLF in cells": lambda rows: lines(rows).replace("\\n", "\\r\\n"),
    "more columns": lambda rows: lines(row | {"language": "Python", "score": -1.5e3, "ok": True} for row in rows),
}


@pytest.mark.parametrize("chunk", [1, 2**16])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_other_spellings_read_like_clean_lines(write_rows, row, monkeypatch, spelling, chunk):
    rows = [row, row | {"task_id": "Python/1"}]
    expected = tasks(write_rows(*rows))
    monkeypatch.setattr(json_values, "CHUNK", chunk)

    assert tasks(write_rows(SPELLINGS[spelling](rows), name="rows.JSON")) == expected
    assert len(expected) == 2


def test_rows_come_before_the_rest_is_read(write_rows, row):
    path = write_rows("", row, " " * 2**18)
    path.write_bytes(path.read_bytes() + b"\xff")

    assert next(load([str(path)])).source == f"{path}:2"


@pytest.mark.parametrize("text", ["", " \n", "[]"])
def test_a_file_with_no_rows_is_refused(write_rows, refusal, text):
    path = write_rows(text)

    assert refusal(path) == f"{path}: the file has no rows"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"task_id": "cut sho', "broken JSON: Invalid control character at column 21"),
        ('{"task_id": 1', "broken JSON: Expecting ',' delimiter at line 4"),
        ('{"a": ' + "[" * 100_000, "broken JSON"),
        ("[1, 2]", "a row must be a JSON object"),
        ('{"test": 1, "Test": 2}', "the column 'test' is given twice"),
        (
            '{"question": 1, "answer": 2}',
            "no known data set has the columns ['question', 'answer']; known: HumanEvalFix",
        ),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_line_is_named_by_its_number(write_rows, row, refusal, line, cause):
    path = write_rows(row, "", line, row | {"task_id": "last"})

    assert refusal(path).startswith(f"{path}:3: {cause}")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"test": None}, "test: Input should be a valid string"),
        ({"test": " \n"}, "test: must not be empty"),
        ({"prompt": "\ud800"}, "prompt: "),
        ({"entry_point": "DOUBLE"}, "entry_point: the program has no function 'DOUBLE'"),
        ({"canonical_solution": "\xa0return x"}, "prompt + canonical_solution: not Python"),
        ({"test": "def check("}, "test: not Python"),
        ({"task_id": "Rust/3", "prompt": "fn double() {"}, "HumanEvalFix rows in 'Rust' are not supported"),
        ({"language": "ruby"}, "HumanEvalFix rows in 'ruby' are not supported"),
        ({"buggy_solution": "#\n" * 2**17}, "the instruction is over the limit of 256 KiB"),
    ],
)
def test_a_bad_cell_is_named(write_rows, row, refusal, changes, cause):
    path = write_rows(row | changes)

    assert refusal(path).startswith(f"{path}:1: {cause}")


def test_a_missing_column_is_named(write_rows, row, refusal):
    del row["buggy_solution"]

    assert refusal(write_rows(row)).endswith(":1: a HumanEvalFix row needs buggy_solution")


def test_a_repeated_id_names_both_lines(write_rows, row, refusal):
    path = write_rows(row, row)

    assert refusal(path).endswith(f"{path}:1 and {path}:2")


@pytest.mark.parametrize(("ending", "cause"), [("", "expected ',' or ']'"), ("] []", "text follows")])
def test_an_array_must_end_with_its_file(write_rows, row, refusal, ending, cause):
    assert cause in refusal(write_rows("[", row, ending))


def test_an_endless_row_is_refused(write_rows, row, refusal):
    assert refusal(write_rows(row, row | {"notes": "x" * 2**24})).endswith(
        ":2: the row is broken, or over the limit of 16 MiB"
    )


def test_another_encoding_is_refused(tmp_path, row, refusal):
    (tmp_path / "rows.jsonl").write_text(json.dumps(row), encoding="utf-16")

    assert "not UTF-8" in refusal(tmp_path / "rows.jsonl")


def test_a_table_saved_by_column_is_told_how_to_be_saved(write_rows, row, refusal):
    assert 'orient="records"' in refusal(write_rows({column: {"0": cell} for column, cell in row.items()}))
