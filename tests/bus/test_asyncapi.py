"""The AsyncAPI document and the JSON Schema in docs/, judged by the tools that people read them with."""

import json
import shutil
import subprocess
import sys

import pytest
from jsonschema import Draft7Validator

from docs.hooks import asyncapi
from megaflow.schemas.envelope import Envelope
from megaflow.schemas.errors import BadInput
from megaflow.schemas.events import PAYLOADS
from tests.formats.test_samples import SAMPLES
from tests.services.asyncapi import parse_asyncapi  # noqa: F401
from tests.services.cli import json_lines
from tests.services.event_schema import DOCS, SCHEMA, faults, types_by_topic

TASK = {"name": "hello", "instruction": "Say hello.", "verifier": {"files": {"text": {"test.sh": "true"}}}}


def request(**fields):
    return {"type": "rollout.requested", "data": {"run": "by-hand", "agent": "nop", "task": TASK, **fields}}


def test_the_committed_files_are_what_the_models_give(tmp_path):
    subprocess.run([sys.executable, "-m", "docs.hooks.asyncapi", tmp_path], cwd=DOCS.parent, check=True)

    for name in (asyncapi.DOCUMENT, asyncapi.SCHEMA):
        is_current = (DOCS / name).read_text() == (tmp_path / name).read_text()
        assert is_current, f"docs/{name} is stale: run `make schemas`"


def test_every_type_has_a_topic_and_says_what_it_means():
    channels = asyncapi.document()["channels"].values()
    summaries = {name: message["summary"] for channel in channels for name, message in channel["messages"].items()}

    assert summaries.keys() == PAYLOADS.keys(), "give it a topic in schemas/catalog.py"
    assert [name for name, summary in summaries.items() if not summary] == []


def test_a_field_is_described_by_its_docstring_even_if_inherited():
    fields = SCHEMA["definitions"]["RolloutRequested"]["properties"]

    assert fields["max_cost"]["description"] == "Dollars, after which the model is not asked again."


def test_the_official_parser_takes_the_document_and_finds_every_field(parse_asyncapi):  # noqa: F811
    parsed = parse_asyncapi(DOCS / asyncapi.DOCUMENT)

    assert parsed["complaints"] == []
    assert parsed["fields"] == {name: list(payload.model_fields) for name, payload in PAYLOADS.items()}


@pytest.mark.parametrize(
    ("file", "good", "bad", "complaint"),
    [
        (asyncapi.DOCUMENT, "partitions: 1", "partitions: 0", "partitions"),
        (asyncapi.SCHEMA, '"Outcome": {', '"Renamed": {', "Outcome"),
    ],
    ids=["a binding", "a reference"],
)
def test_the_official_parser_refuses_a_broken_document(parse_asyncapi, tmp_path, file, good, bad, complaint):  # noqa: F811
    for name in (asyncapi.DOCUMENT, asyncapi.SCHEMA):
        shutil.copy(DOCS / name, tmp_path)
    (tmp_path / file).write_text((DOCS / file).read_text().replace(good, bad))

    assert complaint in " ".join(parse_asyncapi(tmp_path / asyncapi.DOCUMENT)["complaints"])


def test_the_schema_is_one_of_draft_7():
    Draft7Validator.check_schema(SCHEMA)


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.name)
def test_the_events_of_earlier_releases_are_valid(sample):
    events = json_lines((sample / "events.jsonl").read_text())

    assert [fault for event in events for fault in faults(event)] == []
    assert all(event["type"] in types_by_topic()[event["topic"]] for event in events if "topic" in event)


GOOD = {
    "the smallest request": request(),
    "the smallest cancellation": {"type": "cancel.requested", "data": {"run": "by-hand"}},
    "an unknown field": request(colour="red") | {"traceparent": "00"},
    "an unknown type": {"type": "coffee.brewed", "data": 7},
    "a pair": request(task=TASK | {"verifier": TASK["verifier"] | {"suite": {"parser": "p", "markers": ["a", "b"]}}}),
}
BAD = {
    "no type": ({"data": {}}, "'type' is a required"),
    "no data": ({"type": "rollout.requested"}, "not valid under any"),
    "a null dataref": ({"type": "rollout.requested", "dataref": None}, "not valid under any"),
    "a dataref to other blobs": ({"type": "model.responded", "dataref": "runs/x"}, "$.dataref"),
    "a later format": (request() | {"format": 2}, "$.format"),
    "a path for a run": (request(run="../x"), "$.data.run"),
    "no steps": (request(max_steps=0), "$.data.max_steps"),
    "no verifier": (request(task={"name": "x", "instruction": "x"}), "'verifier' is a required"),
    "a bad variable": (request(task=TASK | {"environment": {"variables": {"A B": ""}}}), "environment.variables"),
    "a pair of numbers": (
        request(task=TASK | {"verifier": TASK["verifier"] | {"suite": {"parser": "p", "markers": [1, 2]}}}),
        "verifier.suite",
    ),
    "another type's data": ({"type": "rollout.graded", "data": {"cause": "no_host"}}, "'reward' is a required"),
}


@pytest.mark.parametrize("event", GOOD.values(), ids=GOOD)
def test_the_schema_takes_what_workers_take(event):
    Envelope.parse(json.dumps(event).encode()).open()

    assert faults(event) == []


@pytest.mark.parametrize(("event", "fault"), BAD.values(), ids=BAD)
def test_the_schema_refuses_what_workers_refuse(event, fault):
    with pytest.raises(BadInput):
        Envelope.parse(json.dumps(event).encode()).open()

    assert fault in " ".join(faults(event))
