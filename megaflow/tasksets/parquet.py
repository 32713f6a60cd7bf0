"""Streams the rows of a Parquet file, with the values that JSON would give them."""

import json
from collections.abc import Iterator
from typing import IO, Any

from megaflow.schemas.errors import BadInput
from megaflow.tasksets.json_values import DECODER

BATCH_ROWS = 16
BUFFER_BYTES = 2**20


def stream(file: IO[bytes], name: str) -> Iterator[tuple[int, object]]:
    import pyarrow
    from pyarrow.parquet import ParquetFile

    try:
        batches = ParquetFile(file, buffer_size=BUFFER_BYTES, pre_buffer=False).iter_batches(
            BATCH_ROWS, use_threads=False
        )
        rows = (row for batch in batches for row in _in_microseconds(batch).to_pylist(maps_as_pydicts="strict"))
        for number, row in enumerate(rows, start=1):
            yield number, DECODER.decode(json.dumps(row, default=_text))
    except (pyarrow.ArrowException, OSError, ValueError, KeyError, TypeError, OverflowError) as error:
        raise BadInput(f"{name}: cannot be read as Parquet: {error}") from error


def _in_microseconds(batch: Any) -> Any:
    """pandas keeps times in nanoseconds, which Python's own types cannot hold."""
    import pyarrow

    for index, field in enumerate(batch.schema):
        if getattr(field.type, "unit", None) == "ns":
            is_date = pyarrow.types.is_timestamp(field.type)
            coarse = pyarrow.timestamp("us", field.type.tz) if is_date else pyarrow.string()
            batch = batch.set_column(index, field.name, batch.column(index).cast(coarse, safe=False))
    return batch


def _text(cell: object) -> str:
    return cell.decode(errors="replace") if isinstance(cell, bytes) else str(cell)
