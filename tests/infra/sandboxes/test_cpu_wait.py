"""Time in which the machine's other work kept a sandbox from its CPUs is not held against it, and no other time is."""

import asyncio
import os
import signal
import subprocess
import sys

import pytest

from megaflow.infra.sandboxes.cpu_wait import CpuWait
from tests.infra.sandboxes.rig import eventually, processes_named, unique


@pytest.mark.parametrize(
    ("cpus", "runnable", "cpus_got", "waited"),
    [
        pytest.param(1, 1, [1], 0, id="a loop with its CPU"),
        pytest.param(1, 50, [1], 0, id="threads that crowd each other out"),
        pytest.param(0.5, 1, [0.7, 0.3], 0, id="a loop at its quota, in bursts"),
        pytest.param(1, 0, [0], 0, id="a hang"),
        pytest.param(4, 1, [1], 0, id="CPUs that it has no use for"),
        pytest.param(1, 1, [0.4], 6, id="a busy machine"),
        pytest.param(4, 2, [1], 5, id="two threads that get one CPU"),
    ],
)
def test_only_a_wait_for_promised_cpus_counts(cpus, runnable, cpus_got, waited):
    wait, ticks = CpuWait(cpus), 0
    for second in range(11):
        wait.add(second, ticks, runnable)
        ticks += round(100 * cpus_got[second % len(cpus_got)])
    assert wait.seconds == pytest.approx(waited)


WORK = "python3 -c 'import time\nwhile time.process_time() < 0.6: pass'"


@pytest.mark.asyncio(loop_scope="module")
async def test_work_that_fits_its_time_out_ends_on_a_crowded_cpu_and_a_loop_or_a_hang_does_not(open_sandbox):
    cpu = min(os.sched_getaffinity(0))
    sandboxes = [await open_sandbox() for _ in range(6)]
    pinned = f"taskset -c {cpu}"
    *works, loop, hang = await asyncio.gather(
        *(sandbox.run(f"{pinned} {WORK}", 2) for sandbox in sandboxes[:2]),
        *(sandbox.run_apart(f"{pinned} {WORK}", 2, {}) for sandbox in sandboxes[2:4]),
        sandboxes[4].run(f"{pinned} yes >/dev/null", 1.5),
        sandboxes[5].run("sleep 1000", 1),
    )
    assert [work.exit_code for work in works] == [0] * 4
    assert all(work.seconds < 2 for work in works)
    assert loop.timed_out and hang.timed_out


HOST = """
import asyncio, sys
from megaflow.schemas.tasks import Environment
from tests.infra.sandboxes.rig import new_runtime, pack

async def main(name):
    async with new_runtime("local") as runtime:
        outcome = await (await runtime.open(Environment(), pack)).run(f"(exec -a {name} sleep 1)", 2.5)
        print(outcome.exit_code, outcome.seconds < 2.5)

asyncio.run(main(sys.argv[1]))
"""


async def test_time_in_which_the_host_was_frozen_is_not_a_commands(request):
    name = unique()
    command = [sys.executable, "-c", HOST, name]
    host = await asyncio.create_subprocess_exec(*command, cwd=request.config.rootpath, stdout=subprocess.PIPE)
    await eventually(lambda: processes_named(name))
    host.send_signal(signal.SIGSTOP)
    await asyncio.sleep(3)
    host.send_signal(signal.SIGCONT)
    assert (await host.communicate())[0].endswith(b"0 True\n")
