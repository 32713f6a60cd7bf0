"""Real gateways on one embedded log, in the test's own process."""

import asyncio
import json
import threading
from contextlib import AsyncExitStack, aclosing, asynccontextmanager

from megaflow.consumers.weight_events import announce
from megaflow.schemas import events as e
from megaflow.schemas.models import Call, Prompt
from megaflow.schemas.settings import Settings
from megaflow.schemas.topics import CONTROL
from megaflow.wiring.deployment import connect
from megaflow.wiring.workers import start_workers
from tests.services.scripted_engine import write_checkpoint


def call(text="Hi", rollout="rollout", **fields):
    prompt = Prompt(messages=[{"role": "user", "content": text}])
    return Call(**{"model": "policy", "prompt": prompt, "rollout": rollout, **fields})


def tool_call(command):
    return f"<tool_call>\n{json.dumps({'name': 'bash', 'arguments': {'command': command}})}\n</tool_call>"


async def until(condition, timeout=60):
    """For what a server's thread does, which gives no event to wait on."""
    async with asyncio.timeout(timeout):
        while not condition():
            await asyncio.sleep(0.01)


class Gate:
    """A script that holds each call whose prompt has the word "hold" until it is opened."""

    def __init__(self):
        self.held = []
        self._open = threading.Event()

    def open(self):
        self._open.set()

    async def __call__(self, prompt):
        if "hold" in str(prompt):
            self.held.append(prompt)
            await until(self._open.is_set)
        return "Done."


class Service:
    def __init__(self, folder, engines, **endpoint):
        urls = [engine.url for engine in engines]
        policy = {"engine": "transformers", "base_url": urls, "served_as": "scripted", **endpoint}
        self.settings = Settings(home=folder / "home", models={"policy": policy})
        self._folder = folder
        self._stack = AsyncExitStack()

    async def __aenter__(self):
        self.stream = (await self._stack.enter_async_context(connect(self.settings))).stream
        return self

    async def __aexit__(self, *_):
        await self._stack.aclose()

    @asynccontextmanager
    async def crew(self):
        async with connect(self.settings) as deployment, start_workers(deployment, self.settings, ["gateway"]) as crew:
            running = asyncio.create_task(crew.run())
            try:
                yield crew
            finally:
                running.cancel()
                (ending,) = await asyncio.gather(running, return_exceptions=True)
                assert isinstance(ending, asyncio.CancelledError), ending

    async def gateway(self):
        return (await self._stack.enter_async_context(self.crew())).gateway

    async def send(self, version, value=None, **fields):
        folder = self._folder / f"checkpoint-{fields.get('generation', 0)}-{version}"
        if value is not None:
            write_checkpoint(folder, value)
        fields = {"model": "policy", "path": str(folder), "version": version} | fields
        return await announce(self.stream, e.WeightsUpdated(**fields))

    async def verdict(self, offset):
        async with asyncio.timeout(60), aclosing(self.stream.follow(CONTROL, 0, offset)) as batches:
            async for batch in batches:
                for delivery in batch:
                    data = delivery.data
                    is_answer = isinstance(data, e.WeightsLive | e.WeightsFailed)
                    if is_answer and (getattr(data, "confirms", None) or data.update) >= offset:
                        return data
        raise AssertionError("a topic is followed for ever")

    async def publish(self, version, value=None, **fields):
        return await self.verdict(await self.send(version, value, **fields))

    async def events(self, kind, topic=CONTROL):
        return [event.data async for event in self.stream.history(topic) if isinstance(event.data, kind)]
