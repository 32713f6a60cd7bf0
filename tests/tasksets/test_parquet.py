"""Reading Parquet files."""

import datetime
import io
import json
import os

import pyarrow
import pyarrow.parquet
import pytest

from megaflow.tasksets import parquet
from tests.tasksets.instances import INSTANCE


def write(path, rows, **options):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path, **options)
    return path


def test_a_row_gives_the_task_that_it_gives_as_json_and_can_be_written_as_json(tmp_path, write_rows, one):
    typed = INSTANCE | {"created_at": datetime.datetime(2024, 2, 19), "patch": INSTANCE["patch"].encode()}

    loaded = one(write(tmp_path / "rows.PARQUET", [typed]))

    assert loaded.task == one(write_rows(INSTANCE)).task
    assert json.loads(json.dumps(loaded.row)) == INSTANCE | {"created_at": "2024-02-19 00:00:00"}


def test_a_bad_row_is_named_by_its_number(tmp_path, row, refusal):
    rows = [row | {"task_id": f"Python/{number}"} for number in range(40)] + [row | {"test": None}]
    path = write(tmp_path / "rows.parquet", rows, row_group_size=7)

    assert refusal(path).startswith(f"{path}: row 41: test: ")


def test_a_file_that_is_cut_short_is_refused(tmp_path, row, refusal):
    path = write(tmp_path / "rows.parquet", [row])
    path.write_bytes(path.read_bytes()[:-20])

    assert refusal(path).startswith(f"{path}: cannot be read as Parquet")


def test_the_first_row_comes_before_most_of_the_file_is_read():
    class Counted(io.BytesIO):
        count = 0

        def read(self, size=-1):
            self.count += size
            return super().read(size)

    rows = [{"noise": os.urandom(2**14).hex()} for _ in range(1000)]
    content = write(io.BytesIO(), rows, write_batch_size=16).getvalue()
    file = Counted(content)

    assert next(parquet.stream(file, "rows.parquet")) == (1, rows[0])
    assert 0 < file.count < len(content) / 4


@pytest.mark.parametrize("kind", [pyarrow.timestamp("ns"), pyarrow.timestamp("ns", "UTC"), pyarrow.duration("ns")])
def test_a_time_in_nanoseconds_does_not_stop_a_row(tmp_path, row, one, kind):
    table = pyarrow.Table.from_pylist([row]).append_column("when", pyarrow.array([1001], kind))
    pyarrow.parquet.write_table(table, tmp_path / "rows.parquet")

    assert one(tmp_path / "rows.parquet").task.name == row["task_id"]


def test_a_cell_that_python_cannot_hold_is_bad_input(tmp_path, refusal):
    table = pyarrow.table({"when": pyarrow.array([2**60], pyarrow.timestamp("us"))})
    pyarrow.parquet.write_table(table, tmp_path / "rows.parquet")

    assert "cannot be read as Parquet" in refusal(tmp_path / "rows.parquet")
