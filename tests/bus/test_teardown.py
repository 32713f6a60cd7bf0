import asyncio
from contextlib import suppress

import pytest
import uvloop

from megaflow.bus.kafka.teardown import ClientTasks


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
def test_a_client_s_tasks_end_with_it_and_no_others_do(run):
    async def stubborn():
        child = asyncio.create_task(asyncio.Event().wait())
        with suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        await asyncio.gather(child, asyncio.Event().wait(), return_exceptions=True)

    async def close():
        await asyncio.wait([asyncio.create_task(stubborn())])

    async def main():
        ours, theirs = ClientTasks(), ClientTasks()
        with ours.tracking():
            started = asyncio.create_task(stubborn())
        with theirs.tracking():
            other = asyncio.create_task(asyncio.Event().wait())
        untracked = asyncio.create_task(asyncio.Event().wait())
        await asyncio.sleep(0)

        await ours.abandon(close)

        assert started.cancelled()
        assert asyncio.all_tasks() == {asyncio.current_task(), other, untracked}

    run(main())


async def test_a_program_s_own_task_factory_still_makes_its_tasks():
    asyncio.get_running_loop().set_task_factory(lambda loop, coro, **options: OwnTask(coro, loop=loop, **options))
    ClientTasks()

    task = asyncio.create_task(asyncio.sleep(0))
    await task

    assert isinstance(task, OwnTask)


class OwnTask(asyncio.Task):
    pass
