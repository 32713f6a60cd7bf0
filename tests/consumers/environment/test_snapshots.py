import pytest

from megaflow.consumers.environment.snapshots import KEPT, Snapshots
from megaflow.domain.scheduling.ledger import Ledger
from megaflow.schemas import events as e
from megaflow.schemas.errors import BadInput
from megaflow.schemas.settings import Settings
from megaflow.schemas.topics import SLOTS
from megaflow.wiring.deployment import connect


@pytest.fixture
async def deployment(tmp_path):
    async with connect(Settings(home=tmp_path)) as connected:
        for _ in range(9):
            await connected.stream.post(SLOTS, "run", e.RunResumed(run="run"))
        yield connected


async def test_the_latest_snapshot_is_found_with_no_commit_and_only_a_few_are_kept(deployment, tmp_path):
    snapshots = Snapshots(deployment.stream, deployment.blobs)
    for offset in range(1, KEPT + 2):
        await snapshots.save(Ledger(offset=offset))

    assert ((await snapshots.load()).offset, len(list(tmp_path.glob("ledgers/*/*")))) == (KEPT + 1, KEPT)


async def test_a_snapshot_of_a_topic_that_was_made_again_is_never_loaded(deployment):
    snapshots = Snapshots(deployment.stream, deployment.blobs)
    await snapshots.save(Ledger(offset=10))

    await snapshots.drop_those_past_the_end()
    await deployment.stream.post(SLOTS, "run", e.RunResumed(run="run"))

    assert (await snapshots.load()).offset == 0


async def test_without_its_snapshot_a_ledger_is_read_from_the_start_unless_that_is_gone(deployment):
    snapshots = Snapshots(deployment.stream, deployment.blobs)
    commit = await snapshots.save(Ledger(offset=5))
    await deployment.blobs.delete(commit.note)
    assert (await snapshots.load()).offset == 0

    await deployment.stream.bus.truncate(SLOTS, 0, 5)

    with pytest.raises(BadInput, match="no saved ledger"):
        await snapshots.load()
