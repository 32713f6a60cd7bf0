"""What a worker tells of itself over HTTP: its metrics, whether it can work, and whether it takes work."""

import asyncio
from collections.abc import Awaitable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import get_args

from aiohttp import web
from prometheus_client import CollectorRegistry, ProcessCollector, disable_created_metrics, generate_latest

from megaflow.bus.stream import Stream
from megaflow.projections import metrics_gauges as gauges
from megaflow.projections.deployment_state import DeadLetters
from megaflow.projections.metrics import MAX_MODELS, Counters, Names
from megaflow.projections.metrics_gauges import MAX_QUEUES, Reading
from megaflow.schemas import topics
from megaflow.schemas.settings import Settings
from megaflow.wiring.workers import State, Workers

BUS_PATIENCE = 3.0
"""A scrape matters most while the bus is away, so after this long it goes without the figures that need it."""
CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
CHECKS: dict[str, tuple[State, ...]] = {"/health": ("starting", "up", "draining"), "/ready": ("up",)}
"""The states in which each passes."""


class HealthServer:
    def __init__(self, settings: Settings) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        self._models = Names([*settings.models, *filter(None, [settings.model])], MAX_MODELS)
        self._queues = Names([topics.DEFAULT_QUEUE, *settings.queues], MAX_QUEUES)
        self._watched: tuple[Workers, Stream, DeadLetters] | None = None

    @property
    def state(self) -> State:
        return self._watched[0].state if self._watched else "starting"

    def watch(self, workers: Workers, stream: Stream) -> None:
        self._watched = workers, stream, DeadLetters(stream)
        counters = Counters(self._registry, self._models)
        if workers.agent:
            counters.expect_rollouts()
            workers.agent.on_event, workers.agent.caller.on_event = counters.hear, counters.hear_call
        if workers.gateway:
            workers.gateway.on_event = counters.hear_call

    def application(self) -> web.Application:
        app = web.Application()
        app.router.add_get("/metrics", self._scrape)
        for path, passing in CHECKS.items():
            app.router.add_get(path, partial(self._check, passing))
        return app

    async def _check(self, passing: tuple[State, ...], request: web.Request) -> web.Response:
        state = self.state
        return web.json_response({"state": state}, status=200 if state in passing else 503)

    async def _scrape(self, request: web.Request) -> web.Response:
        readings: list[Reading] = []
        if self._watched:
            readings += await _in_time(list(self._ask_bus(*self._watched)))
            readings += self._look_at(self._watched[0])
        now = self.state
        readings += [("worker_state", state, state == now) for state in get_args(State)]
        snapshot = SimpleNamespace(collect=partial(gauges.families, readings))
        body = generate_latest(self._registry) + generate_latest(snapshot)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE})

    def _look_at(self, workers: Workers) -> Iterator[Reading]:
        for topic, positions in _positions(workers).items():
            yield "partitions_owned", topic, len(positions)
        if workers.scheduler and workers.scheduler.claims:
            yield from gauges.of_scheduler(workers.scheduler, self._queues)
        if workers.gateway:
            yield from gauges.of_gateway(workers.gateway, self._models)
        if workers.fleet and workers.fleet.claims:
            yield from gauges.of_fleet(workers.fleet)

    def _ask_bus(self, workers: Workers, stream: Stream, letters: DeadLetters) -> Iterator[Awaitable[list[Reading]]]:
        for topic, positions in _positions(workers).items():
            yield gauges.lag(stream, topic, positions)
        if workers.scheduler and workers.scheduler.claims:
            yield gauges.of_queues(workers.scheduler, self._queues)
            yield gauges.of_dead_letters(letters)


def _positions(workers: Workers) -> dict[str, dict[int, int]]:
    """The next offset of each partition that the workers own, by topic."""
    members = {topics.SLOTS: workers.scheduler, topics.ROLLOUTS: workers.agent, topics.INSTANCES: workers.fleet}
    positions = {
        topic: {partition: claim.position for partition, claim in member.claims.items()}
        for topic, member in members.items()
        if member
    }
    return positions | ({topics.HOSTS: dict(workers.host.positions)} if workers.host else {})


async def _in_time(questions: list[Awaitable[list[Reading]]]) -> list[Reading]:
    async def ask(question: Awaitable[list[Reading]]) -> list[Reading]:
        try:
            return await asyncio.wait_for(question, BUS_PATIENCE)
        except TimeoutError:
            return []

    return [reading for answer in await asyncio.gather(*map(ask, questions)) for reading in answer]
