import json

import pytest

from megaflow.schemas.errors import BadInput
from megaflow.tasksets import predictions

ROWS = [
    {"instance_id": "a", "model_name_or_path": "m", "model_patch": "+é\r\n"},
    {"instance_id": "b", "model_patch": None},
    {"instance_id": "c", "model_patch": " \n"},
]


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "preds.json").write_bytes(text.encode())
        return predictions.read(tmp_path / "preds.json")

    return read


@pytest.mark.parametrize(
    "text",
    [
        "\n\n".join(map(json.dumps, ROWS)),
        "\n".join(json.dumps({"report": {"resolved": True}} | row) for row in ROWS),
        json.dumps(ROWS, indent=1),
        json.dumps({row["instance_id"]: row for row in ROWS}, indent=1),
        json.dumps({row["instance_id"]: {"Model_Patch": row["model_patch"]} for row in ROWS}),
    ],
)
def test_every_form_reads_alike_however_it_was_saved(read, text):
    patches = {"a": "+é\r\n".encode(), "b": b"", "c": b""}

    assert read(text) == read("\ufeff" + text.replace("\n", "\r\n")) == patches


def test_a_keyed_file_may_be_larger_than_a_row(read):
    patch = "+" * 2**20

    assert len(read(json.dumps({f"task-{number}": {"model_patch": patch} for number in range(20)}))) == 20


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("[]", "has no predictions"),
        ('{"instance_id": "a", "model_patch": ""}\n{"instance_id": "b"}', ":2: model_patch: Field required"),
        ('[\n\n"a"]', ":3: a prediction must be a JSON object"),
        ('{\n"a": {"model_patch": ""},\n"b": {"model_patch": 1}}', ":3: model_patch: Input should be a valid string"),
        ('{\n"a": {"model_patch": ""},\n"a": {"model_patch": ""}}', ":3: 'a' has a prediction on line 2 too"),
        ('{\n"a": {"model_patch": ""},\n"b": {"model_patch": "', "broken JSON.* line 3"),
    ],
)
def test_a_bad_row_is_named_by_its_line(read, text, complaint):
    with pytest.raises(BadInput, match=f"preds.json.*{complaint}"):
        read(text)
