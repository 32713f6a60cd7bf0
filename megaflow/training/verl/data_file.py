"""Tasks as the Parquet file that verl reads its prompts from."""

from collections.abc import Iterable
from pathlib import Path

from megaflow.schemas.errors import BadInput
from megaflow.tasksets import Loaded

LOOP = "megaflow"
"""The name that verl knows our agent loop by."""


def write_verl_tasks(tasks: Iterable[Loaded], path: str | Path) -> None:
    """A row names its task. Its prompt is for verl's logs alone, since the agent writes the real one."""
    import pyarrow as pa  # Here, since no public name may load a heavy library.
    import pyarrow.parquet as pq

    rows = [
        {
            "prompt": [{"role": "user", "content": loaded.task.instruction}],
            "agent_name": LOOP,
            "data_source": "megaflow",
            "reward_model": {"ground_truth": ""},
            "extra_info": {"index": index, "task": loaded.name},
        }
        for index, loaded in enumerate(tasks)
    ]
    if not rows:
        raise BadInput(f"{path}: there are no tasks to write")
    try:
        pq.write_table(pa.Table.from_pylist(rows), path)
    except OSError as error:
        raise BadInput(f"{path}: {error}") from None
