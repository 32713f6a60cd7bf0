"""Prometheus gauges, read from the workers at each scrape. Only a leader tells of the whole, so sums are true."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from prometheus_client.core import GaugeMetricFamily

from megaflow.bus.stream import Stream
from megaflow.consumers.environment.fleet.worker import Fleet
from megaflow.consumers.environment.scheduler import Scheduler
from megaflow.consumers.model.gateway import Gateway
from megaflow.consumers.roster import SILENT
from megaflow.projections.deployment_state import DeadLetters
from megaflow.projections.metrics import OTHER, Names, known
from megaflow.schemas import topics
from megaflow.schemas.machines import Size

MAX_QUEUES = 50
HOST_STATES = ("up", "draining", "sick", "crowded", OTHER)

GAUGES = {
    "worker_state": ("1 for the state that this worker is in.", "state"),
    "partitions_owned": ("Partitions that this worker reads as their owner.", "topic"),
    "consumer_lag": ("Records in those partitions that it has yet to read.", "topic"),
    "queue_depth": ("Requests that the head of the queue has not reached.", "queue"),
    "queue_limit": ("The most rollouts that the queue may run now, with its quota.", "queue"),
    "rollouts_in_flight": ("Rollouts that hold a slot.", "queue"),
    "total_limit": ("The most rollouts that all queues may run together.",),
    "runs_paused": ("Runs that are paused.",),
    "dead_letters": ("Dead letters that have not been sent again.",),
    "sandboxes_waiting": ("Sandboxes that wait for a host.",),
    "hosts": ("Hosts that are heard.", "state"),
    "host_room": ("What the hosts that take sandboxes can hold.", "resource"),
    "host_room_used": ("How much of that is given out.", "resource"),
    "model_calls_waiting": ("Calls that wait for room in a KV cache, or for a replica that may serve.", "model"),
    "weights_version": ("The version that is live.", "model"),
    "weights_generation": ("The generation that is live.", "model"),
    "instances": ("Instances that are rented.", "state"),
    "fleet_price_dollars": ("What an hour of those costs.",),
    "failed_launches": ("Launches in a row of which no instance became a host.",),
}
"""Each one's meaning, and its label if it has one."""

Reading = tuple[str, str, float]
"""A gauge, its label's value, and an amount. Those that agree in the first two add up."""


def families(readings: Iterable[Reading]) -> Iterator[GaugeMetricFamily]:
    sums: dict[str, dict[str, float]] = {}
    for gauge, label, amount in readings:
        series = sums.setdefault(gauge, {})
        series[label] = series.get(label, 0) + amount
    for gauge, series in sums.items():
        meaning, *labels = GAUGES[gauge]
        family = GaugeMetricFamily(f"megaflow_{gauge}", meaning, labels=labels)
        for label, amount in series.items():
            family.add_metric([label], amount)
        yield family


def of_scheduler(scheduler: Scheduler, queues: Names) -> Iterator[Reading]:
    ledger = scheduler.ledger
    for queue, held in ledger.usage.held.items():
        yield "rollouts_in_flight", queues(queue), held
    if (total := ledger.total_limit(scheduler.settings.total_concurrency)) is not None:
        yield "total_limit", "", total
    yield "runs_paused", "", len(ledger.paused)
    yield "sandboxes_waiting", "", len(ledger.usage.unplaced)

    yield from (("hosts", state, 0) for state in HOST_STATES)
    for gauge in ("host_room", "host_room_used"):
        yield from _room(gauge, 0, Size())
    for host, beat in scheduler.roster.present(SILENT).items():
        if beat.kind:
            yield "hosts", known(beat.state, HOST_STATES), 1
        if beat.kind and beat.state == "up":
            yield from _room("host_room", beat.capacity, beat.room)
            yield from _room("host_room_used", ledger.usage.load[host], beat.room and ledger.used_on(host))


def _room(gauge: str, sandboxes: int, size: Size | None) -> Iterator[Reading]:
    yield gauge, "sandboxes", sandboxes
    if size:
        yield gauge, "cpus", size.millicpus / 1000
        yield gauge, "memory_bytes", size.memory_mb * 2**20
        yield gauge, "disk_bytes", size.disk_mb * 2**20


def of_gateway(gateway: Gateway, models: Names) -> Iterator[Reading]:
    for model, pool in gateway.pools.items():
        yield "model_calls_waiting", models(model), pool.waiting
    for model, history in gateway.histories.items():
        if history.live and models(model) == model:  # Versions do not add up.
            yield "weights_version", model, history.live.version
            yield "weights_generation", model, history.live.generation


def of_fleet(fleet: Fleet) -> Iterator[Reading]:
    rentals = fleet.state.rentals.values()
    states = Counter("failed" if it.has_failed else "joined" if it.has_joined else "booting" for it in rentals)
    for state in ("booting", "joined", "failed"):
        yield "instances", state, states[state]
    yield "fleet_price_dollars", "", sum(fleet.settings.price_of(rental.offer) or 0 for rental in rentals)
    yield "failed_launches", "", fleet.state.duds


async def of_queues(scheduler: Scheduler, queues: Names) -> list[Reading]:
    stream, ledger = scheduler.stream, scheduler.ledger
    readings: list[Reading] = []
    for queue in await stream.queues():
        start, end = (await stream.spans(topics.requests(queue)))[0]
        readings += [
            ("queue_depth", queues(queue), max(0, end - max(start, ledger.position(queue)))),
            ("queue_limit", queues(queue), ledger.limit(queue, scheduler.settings.limit_of(queue))),
            ("rollouts_in_flight", queues(queue), 0),
        ]
    return readings


async def lag(stream: Stream, topic: str, positions: Mapping[int, int]) -> list[Reading]:
    """A group's commit will not do: it stays at the start of the oldest rollout that still runs."""
    spans = await stream.spans(topic) if positions else {}
    behind = sum(max(0, spans[partition].end - position) for partition, position in positions.items())
    return [("consumer_lag", topic, behind)]


async def of_dead_letters(letters: DeadLetters) -> list[Reading]:
    return [("dead_letters", "", len(await letters.unsent()))]
