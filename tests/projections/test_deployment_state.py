from megaflow.bus import Record
from megaflow.projections.deployment_state import DeploymentState
from megaflow.schemas import events as e
from megaflow.schemas import topics
from megaflow.schemas.settings import Settings
from megaflow.wiring.deployment import connect


async def test_a_dead_letter_that_is_pruned_is_forgotten_by_one_who_had_read_it(tmp_path):
    async with connect(Settings(home=tmp_path)) as deployment:
        stream, letters = deployment.stream, DeploymentState(deployment.stream, deployment.blobs).dead_letters
        for offset in (7, 8):
            await stream.reject(Record(topics.SLOTS, 0, offset, "", b"junk"), "it is junk")
        assert [it.offset for it in (await letters.unsent()).values()] == [7, 8]

        await stream.bus.truncate(topics.DEAD_LETTERS, 0, 1)

        assert [it.offset for it in (await letters.unsent()).values()] == [8]


async def test_quotas_and_rates_follow_what_is_posted_between_two_questions(tmp_path):
    async with connect(Settings(home=tmp_path)) as deployment:
        stream, folds = deployment.stream, DeploymentState(deployment.stream, deployment.blobs)
        for limit in (3, 5, None):
            await stream.post(topics.SLOTS, "quotas", e.QuotaSet(concurrency=limit))
            await stream.post(topics.CONTROL, "model", rate := e.RateSet(requests_per_minute=limit))

            assert (await folds.ledger()).total == limit
            assert await folds.rates() == ({"model": rate} if limit else {})
