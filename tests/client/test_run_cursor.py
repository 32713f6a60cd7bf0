"""A run's cursor."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megaflow import BadInput
from megaflow.client.run_cursor import RunCursor, RunProgress
from megaflow.infra.blobs.folder import FolderBlobs


@pytest.fixture
async def blobs(tmp_path):
    async with FolderBlobs(tmp_path) as opened:
        yield opened


async def added(progress, key, tasks):
    submitted = await progress.prepare(key, 4, tasks)
    progress.mark_sent(submitted)
    return submitted


async def test_a_cursor_stays_small_and_gives_back_just_what_is_pending(blobs):
    progress, tasks = RunProgress(blobs, "run"), [f"task-{number}" for number in range(50_000)]
    pending = [7, 8, *range(30_000, 50_000)]
    for key, left in [("epoch-0", set()), ("epoch-1", set(pending))]:
        name = (await added(progress, key, tasks)).id
        for place in set(range(len(tasks))) - left:
            progress.mark_yielded(name, place)

    restored = RunProgress(blobs, "run")
    ((submitted, places),) = await restored.restore(RunCursor.parse(progress.cursor))

    assert len(progress.cursor) < 200
    assert (submitted.key, places, restored.cursor) == ("epoch-1", pending, progress.cursor)
    assert await restored.prepare("epoch-0", 4, tasks[::-3]) is None
    assert (await restored.prepare("epoch-0", 4, ["new", "task-1"])).tasks == ["new"]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda name, bits: {name: bits[:-4]}, "damaged"),
        (lambda name, bits: {name: "é"}, "damaged"),
        (lambda name, bits: {name: "eJz7DwABAAEA"}, "does not fit"),
        (lambda name, bits: {"0" * 20: bits}, "from another deployment"),
        (lambda name, bits: {"../owner": bits}, "not one that"),
    ],
)
async def test_a_damaged_cursor_is_refused(blobs, damage, cause):
    progress = RunProgress(blobs, "run")
    await added(progress, "", ["a", "b"])
    (entry,) = json.loads(progress.cursor)["lots"].items()

    with pytest.raises(BadInput, match=cause):
        await RunProgress(blobs, "run").restore(RunCursor.parse(json.dumps({"run": "run", "lots": damage(*entry)})))


@given(st.text() | st.binary() | st.integers() | st.dictionaries(st.text(), st.none()))
def test_what_is_no_cursor_is_refused(text):
    with pytest.raises(BadInput, match="cursor"):
        RunCursor.parse(text)
