import asyncio
import time

import pytest

from megaflow.infra.stopwatch import Stopwatch, timeout


async def test_a_stopwatch_counts_waiting_and_leaves_out_a_freeze():
    began = time.monotonic()
    with Stopwatch() as stopwatch:
        await asyncio.sleep(0.1)
        time.sleep(1.5)

    assert 0.09 < stopwatch.seconds < time.monotonic() - began - 1


async def test_a_freeze_does_not_use_up_a_time_out_but_waiting_does():
    has_survived = False
    with pytest.raises(TimeoutError):
        async with timeout(1) as stopwatch:
            time.sleep(1.5)
            await asyncio.sleep(0.01)
            has_survived = True
            await asyncio.Event().wait()

    assert has_survived
    assert stopwatch.seconds > 0.99
