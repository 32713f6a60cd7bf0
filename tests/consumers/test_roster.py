import asyncio
import random

from megaflow.bus.stream import STANDING_TOPICS, Stream
from megaflow.consumers.roster import SILENT, Roster
from megaflow.schemas.rollouts import Cause
from tests.simulation.clock import VirtualLoop
from tests.simulation.network import Link, Log


def test_a_host_hears_no_other_until_it_asks_and_then_takes_only_the_dead_for_dead():
    async def story():
        link = Link(Log(random.Random(0)))
        await link.create(STANDING_TOPICS)
        host, living, dying = (Roster(Stream(link, link, name), name) for name in ("host", "living", "dying"))
        host.reads_heartbeats = False
        tasks = [asyncio.create_task(it.run()) for it in (host, living, dying)]

        await asyncio.sleep(3 * SILENT)
        tasks[2].cancel()
        assert (host.heard.is_set(), set(host.present())) == (True, {"host"})
        assert "host" in living.present()
        assert [host.absence(it) for it in ("living", "dying")] == [None, None]

        await asyncio.sleep(3 * SILENT)
        assert [host.absence(it) for it in ("living", "dying")] == [None, Cause.HOST_SILENT]

    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        runner.run(story())
