"""Training samples as the rows of a Parquet file."""

from base64 import b64decode
from pathlib import Path
from typing import Any, Self

import pyarrow as pa
import pyarrow.parquet as pq

# The writer keeps a footer's entry for each row group until it closes, so groups must not be small either.
GROUP_BYTES = 32 * 2**20
GROUP_ROWS = 1000

SCHEMA = pa.schema(
    {
        "rollout_id": pa.string(),
        "run": pa.string(),
        "task": pa.string(),
        "group": pa.string(),
        "sample": pa.int32(),
        "reward": pa.float64(),
        "stop_reason": pa.string(),
        "grading": pa.string(),
        "abandoned": pa.bool_(),
        "steps": pa.list_(pa.int32()),
        "input_ids": pa.list_(pa.int32()),
        "loss_mask": pa.list_(pa.int8()),
        "logprobs": pa.list_(pa.float32()),
        "logprobs_kind": pa.string(),
        "versions": pa.list_(pa.int64()),
        "generations": pa.list_(pa.int32()),
        "routed_experts": pa.list_(pa.list_(pa.uint16())),
    }
)


def is_token_table(path: Path) -> bool:
    try:
        return bool(pq.read_schema(path).names[:2] == SCHEMA.names[:2])
    except pa.ArrowException:
        return False


def _table(rows: bytes, width: int) -> Any:
    numbers = pa.Array.from_buffers(pa.uint16(), len(rows) // 2, [None, pa.py_buffer(rows)])
    return pa.FixedSizeListArray.from_arrays(numbers, width).cast(pa.list_(pa.uint16()))


class TokenTable:
    """Holds only one row group at a time."""

    def __init__(self, path: Path) -> None:
        self._writer = pq.ParquetWriter(path, SCHEMA, compression="zstd", write_statistics=False)
        self._batches: list[Any] = []
        self._bytes = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._flush()
        self._writer.close()

    def add(self, row: dict[str, Any]) -> None:
        columns = [pa.array([row[column.name]], column.type) for column in SCHEMA if column.name != "routed_experts"]
        experts = row["routed_experts"]
        if experts is None:
            columns.append(pa.nulls(1, SCHEMA.field("routed_experts").type))
        else:
            table = _table(b64decode(experts.data), experts.width)
            columns.append(pa.ListArray.from_arrays([0, len(table)], table))
        self._batches.append(pa.RecordBatch.from_arrays(columns, schema=SCHEMA))
        self._bytes += self._batches[-1].get_total_buffer_size()
        if self._bytes >= GROUP_BYTES or len(self._batches) >= GROUP_ROWS:
            self._flush()

    def _flush(self) -> None:
        if self._batches:
            self._writer.write_table(pa.Table.from_batches(self._batches))
        self._batches, self._bytes = [], 0
