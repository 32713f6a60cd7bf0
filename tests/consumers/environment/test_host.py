import asyncio
import weakref
from contextlib import aclosing

import pytest

from megaflow.consumers.environment import warm_pool
from megaflow.consumers.environment.host import Host
from megaflow.consumers.environment.hosted_sandbox import HostContext
from megaflow.consumers.environment.machine import Machine
from megaflow.infra.sandboxes import SandboxLost
from megaflow.infra.sandboxes.local import LocalRuntime
from megaflow.infra.scaffolds.kits import Kits
from megaflow.schemas import events as e
from megaflow.schemas.fleet_settings import HostSettings
from megaflow.schemas.settings import Settings
from megaflow.schemas.topics import HOSTS, ROLLOUTS
from megaflow.wiring.deployment import connect
from tests.builders import task
from tests.infra.sandboxes.rig import eventually, say


class Watched(LocalRuntime):
    """Real sandboxes, handed to the test as they open. Their removal can be held up, and an opening made to fail."""

    def __init__(self):
        super().__init__("test", "host")
        self.opened, self.removed, self.failures = asyncio.Queue(), set(), asyncio.Queue()
        self.may_remove = asyncio.Event()
        self.may_remove.set()

    async def open(self, environment, pack, mounts=None):
        if not self.failures.empty():
            self.failures.task_done()
            raise self.failures.get_nowait()
        sandbox = await super().open(environment, pack, mounts)
        close = sandbox.close

        async def close_when_let():
            await self.may_remove.wait()
            await close()
            self.removed.add(sandbox)

        sandbox.close = close_when_let
        self.opened.put_nowait(sandbox)
        return sandbox


class Worker:
    """Plays an agent worker with one rollout."""

    def __init__(self, stream, answers, host, runtime):
        self.host, self.runtime = host, runtime
        self._stream, self._answers, self._heard = stream, answers, []

    async def send(self, *commands, host="host", rollout="rollout"):
        await self._stream.send([self._stream.outgoing(HOSTS, rollout, command, key=host) for command in commands])

    async def answer(self):
        self._heard = self._heard or await anext(self._answers)
        return self._heard.pop(0).data


@pytest.fixture
def memory():
    return {"available": 10_000}


@pytest.fixture
async def worker(tmp_path, memory):
    settings = HostSettings(memory_overcommit=2, reserved_memory_mb=1000)
    machine = Machine(3, settings.room(1, 4000, None), settings, lambda: memory["available"], warm_sandboxes=2)
    async with connect(Settings(home=tmp_path)) as deployment, Watched() as runtime:
        stream = deployment.stream
        host = Host(
            stream, HostContext(runtime, deployment.blobs, Kits(tmp_path)), "host", machine, is_gone=lambda _: False
        )
        running = asyncio.create_task(host.run(*await host.find_place()))
        async with aclosing(stream.follow(ROLLOUTS, await stream.bus.partition(ROLLOUTS, "rollout"), 0)) as answers:
            yield Worker(stream, answers, host, runtime)
        runtime.may_remove.set()
        running.cancel()
        await asyncio.wait([running])


def opening(sandbox=1, **environment):
    return e.Open(sandbox=sandbox, environment=environment)


def warming(seconds=600, **environment):
    return e.Warm(environment=environment, agent="bash", seconds=seconds)


def count(step, sandbox=1):
    return e.Execute(sandbox=sandbox, step=step, action=0, command="echo x >> marks; wc -l < marks", timeout=30)


async def test_a_repeated_command_gets_the_last_answer_and_a_stale_one_gets_none(worker):
    await worker.send(opening(), count(1), count(1), count(2), count(1), opening(), count(3))

    assert isinstance(await worker.answer(), e.EnvReady)
    assert [(await worker.answer()).outcome.output for _ in range(4)] == ["1\n", "1\n", "2\n", "3\n"]


async def test_an_unknown_sandbox_is_reported_lost(worker):
    await worker.send(count(1, sandbox=5))

    answer = await worker.answer()
    assert (answer.type, answer.sandbox) == ("env.lost", 5)


async def test_an_open_that_comes_after_its_close_or_is_for_another_host_opens_nothing(worker):
    await worker.send(opening(3), host="other")
    await worker.send(e.Close(sandbox=1), opening(1), opening(2), count(1, sandbox=2))

    answers = [await worker.answer() for _ in range(3)]
    assert sorted((it.sandbox, it.type) for it in answers) == [
        (1, "env.lost"),
        (2, "action.executed"),
        (2, "env.ready"),
    ]


async def verdict_after(worker, command, test):
    verifier = task(verifier={"files": {"text": {"test.sh": test}}}).verifier
    action = e.Execute(sandbox=1, step=1, action=0, command=command, timeout=30)
    await worker.send(opening(), action, e.Grade(sandbox=1, verifier=verifier))

    _, executed, verdict = [await worker.answer() for _ in range(3)]
    assert executed.outcome.exit_code == 0
    return verdict


@pytest.mark.parametrize("launcher", ["", "setsid"])
async def test_a_loop_that_is_left_writing_the_reward_changes_nothing(worker, launcher):
    forger = f"{launcher} bash -c 'while sleep 0.1; do echo 1 > /logs/verifier/reward.json; done' &>/dev/null &"

    verdict = await verdict_after(worker, forger, "sleep 0.5; echo 0 > /logs/verifier/reward.txt")

    assert verdict.reward == 0


async def test_a_server_that_is_left_running_costs_no_reward(worker):
    assert (await verdict_after(worker, "sleep 600 &", "echo 1 > /logs/verifier/reward.txt")).reward == 1


async def test_a_planted_reward_is_not_read_even_when_it_is_hard_to_remove(worker):
    plant = "mkdir -p /logs/verifier; cd /logs/verifier; echo 1 > reward.txt; echo 1 > reward.json; chmod 555 ."

    assert (await verdict_after(worker, plant, "true")).reward is None


async def test_a_host_short_of_memory_gives_up_its_newest_sandbox_and_never_its_last(worker, memory):
    await worker.send(opening(1), opening(2))
    assert [(await worker.answer()).type for _ in range(2)] == ["env.ready"] * 2
    assert worker.host.describe([]).state == "up"

    memory["available"] = 999
    loss = await worker.answer()
    await worker.send(e.Execute(sandbox=1, step=1, action=0, command="sleep 0.5", timeout=30))

    assert (loss.type, loss.sandbox, loss.cause) == ("env.lost", 2, "host_crowded")
    assert (await worker.answer()).outcome.exit_code == 0
    assert worker.host.describe([]).state == "crowded"


async def test_a_drained_host_gives_up_what_is_left_and_opens_nothing_more(worker):
    await worker.send(opening(1))
    await worker.answer()

    await worker.send(e.Drain(seconds=0))
    first = await worker.answer()
    await worker.send(opening(2))
    second = await worker.answer()

    assert [(it.sandbox, it.cause) for it in (first, second)] == [(1, "host_stopped"), (2, "host_stopped")]
    assert worker.host.describe([]).state == "draining"


async def test_a_sandbox_that_is_being_removed_keeps_no_other_from_opening(worker):
    await worker.send(opening(1), opening(2), opening(3))
    assert [(await worker.answer()).type for _ in range(3)] == ["env.ready"] * 3

    worker.runtime.may_remove.clear()
    await worker.send(e.Close(sandbox=1), opening(4))

    answer = await worker.answer()
    assert (answer.type, answer.sandbox, worker.runtime.removed) == ("env.ready", 4, set())


async def warmed(worker, rollout="rollout", **fields):
    await worker.send(warming(**fields), rollout=rollout)
    return await worker.runtime.opened.get()


async def opens_cold(worker):
    await worker.send(opening(), count(1))
    ready, executed = await worker.answer(), await worker.answer()
    return (ready.type, ready.is_warm, executed.outcome.output) == ("env.ready", False, "1\n")


@pytest.fixture
def patient(monkeypatch):
    """A loaded machine must not make a sound sandbox look dead."""
    monkeypatch.setattr(warm_pool, "PROBE_SECONDS", 60)


async def test_a_warm_sandbox_is_adopted_and_only_then_set_up(worker, patient):
    setup = "echo x >> marks"
    sandbox = await warmed(worker, setup=setup)
    assert await say(sandbox, "ls") == ""

    await worker.send(opening(setup=setup), warming(setup=setup), count(1))

    assert (await worker.answer()).is_warm
    assert (await worker.answer()).outcome.output == "2\n"
    assert worker.runtime.opened.empty()
    await worker.send(e.Close(sandbox=1))
    await eventually(lambda: sandbox in worker.runtime.removed)


async def test_a_warm_sandbox_serves_no_other_rollout_and_no_other_environment(worker):
    await warmed(worker, rollout="other", memory_mb=2048)
    unlike = await warmed(worker, memory_mb=100)

    assert await opens_cold(worker)
    await eventually(lambda: unlike in worker.runtime.removed)


async def test_a_warm_sandbox_that_died_costs_no_try(worker):
    sandbox = await warmed(worker)
    sandbox._supervisor._enclosure._kill()
    await sandbox._supervisor._listener

    assert await opens_cold(worker)


async def test_a_warming_that_failed_costs_no_try(worker):
    worker.runtime.failures.put_nowait(SandboxLost("the engine was restarting"))
    await worker.send(warming())
    await worker.runtime.failures.join()

    assert await opens_cold(worker)


@pytest.mark.parametrize(
    "command",
    [warming(seconds=0), warming(seconds=0.01), e.Close(sandbox=1), e.Drain(seconds=600)],
    ids=["withdrawn", "expired", "cancelled", "drained"],
)
async def test_a_warm_sandbox_that_is_not_wanted_is_closed(worker, command):
    sandbox = await warmed(worker)

    await worker.send(command)

    await eventually(lambda: sandbox in worker.runtime.removed)


@pytest.mark.parametrize("needs", [{"memory_mb": 2900, "cpus": 2}, {"image": "to-be-pulled"}], ids=["room", "disk"])
async def test_a_warm_sandbox_gives_way_to_real_work(worker, needs):
    sandbox = await warmed(worker, rollout="other")

    await worker.send(opening(**needs))

    await eventually(lambda: sandbox in worker.runtime.removed)


async def test_a_warm_sandbox_is_the_first_to_go_when_memory_runs_short(worker, memory):
    sandbox = await warmed(worker)

    memory["available"] = 1999

    await eventually(lambda: sandbox in worker.runtime.removed)


async def test_a_host_warms_nothing_that_is_too_large_or_needs_a_pull(worker):
    await worker.send(warming(memory_mb=3001, variables={"NAME": "large"}), rollout="large")
    sandbox = await warmed(worker, variables={"NAME": "fits"})
    assert await say(sandbox, "echo $NAME") == "fits\n"

    worker.runtime.failures.put_nowait(SandboxLost("it was asked to pull"))
    await worker.send(warming(image="to-be-pulled"), rollout="pulled")
    await worker.send(count(1))
    await worker.answer()
    assert not worker.runtime.failures.empty()


@pytest.mark.parametrize("commands", [[warming(0)], [opening(), e.Close(sandbox=1)]], ids=["dropped", "used"])
async def test_a_warm_sandbox_is_freed_with_no_collection(worker, no_collections, commands):
    await worker.send(warming())
    await worker.runtime.opened.get()
    left = weakref.ref(worker.host._warm_pool._sandboxes["rollout"])

    for command in commands:
        await worker.send(command)
        if isinstance(command, e.Open):
            assert (await worker.answer()).is_warm

    await eventually(lambda: left() is None)
