import asyncio

from megaflow.schemas import events as e
from megaflow.schemas import topics
from megaflow.schemas.settings import Settings
from megaflow.wiring.deployment import connect
from megaflow.wiring.workers import start_workers
from tests.builders import request


async def test_a_worker_that_lacks_the_scaffold_fails_the_rollout_with_an_event(tmp_path):
    settings, wanted = Settings(home=tmp_path), request(agent="hal")
    async with connect(settings) as deployment, start_workers(deployment, settings, ["agent"]) as workers:
        stream = deployment.stream
        await stream.post(topics.ROLLOUTS, wanted.rollout_id, e.RolloutAdmitted(slot=0, request=wanted))
        running = asyncio.create_task(workers.run())
        try:
            async with asyncio.timeout(60):
                while not (results := [it.data async for it in stream.history(topics.RESULTS)]):
                    await asyncio.sleep(0.05)
        finally:
            running.cancel()
            await asyncio.gather(running, return_exceptions=True)

    assert results[0].error.startswith("bad_request: unknown agent 'hal': choose from bash, claude-code")
