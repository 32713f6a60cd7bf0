"""Sandboxes that are opened ahead, from the scheduler's hint to the result."""

import asyncio
import json
import threading
from pathlib import Path

import pytest

from tests.builders import WRITE_ANSWER, write_task
from tests.services.cli import wait_until
from tests.services.model import commands

OWN_AGENT = f"""
[agents.mine]
command = "python3 /agent/loop.py"
folder = {json.dumps(str(Path(__file__).with_name("own_agent")))}
"""


@pytest.mark.parametrize("agent", ["bash", "mine"])
def test_the_next_rollout_starts_in_a_warm_container_and_none_is_left(megaflow, docker_engine, model, agent):
    def containers():
        return {
            it["Id"] for it in docker_engine.client.api.containers(all=True, filters={"label": "megaflow.deployment"})
        }

    async def held(body):
        await asyncio.to_thread(may_answer.wait, 280)
        return commands(WRITE_ANSWER)(body)

    may_answer, before, model.script = threading.Event(), containers(), held
    megaflow.use_docker(docker_engine)
    megaflow.use_model(model)
    megaflow.settings |= {"host__reserved_memory_mb": 1, "host__memory_mb": 20_000, "host__cpus": 4}
    (megaflow.folder / "megaflow.toml").write_text(OWN_AGENT)
    task = write_task(megaflow.folder / "task")

    running = megaflow.start("run", task, "--agent", agent, "-n", 2, "--concurrency", 1, "--json")
    wait_until(lambda: model.requests and len(containers() - before) == 2, timeout=280)
    may_answer.set()

    assert [line["reward"] for line in running.finished().lines] == [1, 1], running.err
    readies = [event["data"] for event in megaflow.events("env.ready")]
    assert ([it["sandbox"] for it in readies], readies[1]["is_warm"]) == ([1, 1], True)
    assert not containers() - before
