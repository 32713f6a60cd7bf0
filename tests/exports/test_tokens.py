"""The Parquet file, before `datasets`. tests/end_to_end/test_tokens.py checks its ids against an engine's."""

import pyarrow.parquet as pq

from megaflow.exports import token_tables
from megaflow.schemas.rollouts import PastStep
from tests.builders import reply
from tests.services.readers import load_dataset


def test_datasets_loads_every_row_group(home, with_extras, monkeypatch):
    monkeypatch.setattr(token_tables, "GROUP_ROWS", 2)
    for sample in range(6):
        experts = {"start": 0, "width": 1, "data": "AQACAA=="} if sample == 4 else None
        tokens = {"prompt_ids": [7, 8], "output_ids": [sample], "logprobs": [-0.5], "logprobs_kind": "raw"}
        steps = [PastStep(time="", reply=reply(tokens=tokens | {"experts": experts}))]
        home.add(reward=int(sample < 5), sample=sample, steps=steps)
    home.add("hosted")
    home.add("failed", error="broken")

    summary = home.export("tokens", "out.parquet", "--min-reward", 1)
    rows = with_extras(load_dataset, "parquet", home.folder / "out.parquet")

    assert (summary["samples"], summary["left_out"]) == (5, {"not_graded": 1, "reward": 1, "not_exact": 1})
    assert pq.read_metadata("out.parquet").num_row_groups == 3
    assert [(row["input_ids"], row["loss_mask"]) for row in rows] == [([7, 8, it], [0, 0, 1]) for it in range(5)]
    assert [row["routed_experts"] for row in rows] == [None] * 4 + [[[1], [2]]]
