"""Dropping finished runs from a log. A log loses only its oldest records, and none that a worker may still need."""

from collections.abc import Collection, Sequence
from contextlib import aclosing
from dataclasses import dataclass

from megaflow.bus import Span
from megaflow.bus.backoff import persist
from megaflow.consumers.environment.lost_events import account_for
from megaflow.consumers.environment.snapshots import Snapshots
from megaflow.domain.fleet import state as fleet
from megaflow.infra.blobs import Blobs
from megaflow.projections.costs import CostRecords, read_cost_records
from megaflow.projections.deployment_state import DeploymentState
from megaflow.schemas import events as e
from megaflow.schemas import topics
from megaflow.schemas.envelope import Envelope
from megaflow.wiring.deployment import Deployment

BLOBS_AT_ONCE = 1000
"""An outage repeats one such batch, and Ctrl-C waits for one."""


@dataclass
class Survey:
    rollouts: dict[str, set[str]]
    ended: dict[str, str]
    """When each finished run got its last result."""


async def survey(deployment: Deployment) -> Survey:
    """From the topics and not from the index, since deleting cannot be undone."""
    runs: dict[str, set[str]] = {}
    for queue in await deployment.stream.queues():
        for _, run, rollout in await _requests_in(deployment, queue):
            runs.setdefault(run, set()).add(rollout)
    times: dict[str, str] = {}
    async for event in deployment.stream.history(topics.RESULTS):
        times.setdefault(event.subject, event.time)
    return Survey(runs, {run: max(times[it] for it in ids) for run, ids in runs.items() if ids <= times.keys()})


async def prune_shared_log(
    deployment: Deployment, found: Survey, runs: Collection[str], with_results: bool
) -> set[str]:
    """Return the runs that went. A run goes whole or not at all, so it waits for all that are ahead of it."""
    stream = deployment.stream
    places = await _places_read(deployment)  # First, so that what is submitted from now on lies beyond them.
    ledger = await DeploymentState(stream, deployment.blobs).ledger()

    queues = {queue: await _requests_in(deployment, queue) for queue in await stream.queues()}
    requests = [request for queued in queues.values() for request in queued]
    going = set(runs) - {slot.run for slot in ledger.slots.values()}
    going -= {run for _, run, rollout in requests if run in going and rollout not in found.rollouts[run]}
    while True:
        cuts = {
            queue: min([ledger.position(queue), *(offset for offset, run, _ in queued if run not in going)])
            for queue, queued in queues.items()
        }
        behind = {run for queue, queued in queues.items() for offset, run, _ in queued if offset >= cuts[queue]}
        if not going & behind:
            break
        going -= behind

    for run in going:  # While the log still knows it, so that a pruning that is killed can be repeated.
        await retire(deployment.blobs, run, with_results)

    # Requests go first: a run is known by them, and one with requests but no results would seem unfinished for ever.
    kept = {rollout for _, run, rollout in requests if run not in going}
    kept |= {run for _, run, _ in requests if run not in going}
    billing = _needed_for_costs(await read_cost_records(stream), kept)
    places = {(topics.requests(queue), 0): cut for queue, cut in cuts.items()} | places
    for (topic, partition), limit in places.items():
        is_billing = topic in (topics.RESULTS, topics.INSTANCES)
        await _cut(deployment, topic, partition, limit, kept | billing if is_billing else kept)
    return going


def _needed_for_costs(records: CostRecords, kept: set[str]) -> set[str]:
    """The instances that a kept rollout used or may yet use, and all rollouts that share their bills."""
    users = {instance: set(tenants) for instance, tenants in records.tenants.items()}
    for rollout, result in records.results.items():
        for instance in result.spent.instances if result.spent else ():
            users.setdefault(instance, set()).add(rollout)
    needed = [it for it, rollouts in users.items() if it not in records.bills or not rollouts.isdisjoint(kept)]
    return set(needed).union(*(users[instance] for instance in needed))


async def delete_blobs_of_log(deployment: Deployment, found: Survey) -> None:
    identity = deployment.stream.bus.identity
    events = [f"events/{rollout}" for rollouts in found.rollouts.values() for rollout in rollouts]
    for folder in (*events, f"ledgers/{identity}", f"dead-letters/{identity}", topics.log_folder(identity)):
        await _delete_folder(deployment.blobs, folder)


async def retire(blobs: Blobs, run: str, with_results: bool) -> None:
    """The name stays taken: it would give the same rollout ids, which old records and readers may still hold."""
    await persist(blobs.put, topics.owner_key(run), topics.PRUNED)
    await _delete_folder(blobs, topics.checkpoint_folder(run, "any").rpartition("/")[0])  # Only events name them.
    places = (topics.result_key, topics.trajectory_key, topics.work_folder, topics.client_key)
    keys = [place(run, "any") for place in places]
    for key in keys if with_results else ():
        await _delete_folder(blobs, key.rpartition("/")[0])


async def _delete_folder(blobs: Blobs, folder: str) -> None:
    await _discard(blobs, [key async for key in blobs.keys(folder)])


async def _discard(blobs: Blobs, keys: Sequence[str]) -> None:
    for start in range(0, len(keys), BLOBS_AT_ONCE):
        await persist(blobs.discard, keys[start : start + BLOBS_AT_ONCE])


async def _places_read(deployment: Deployment) -> dict[tuple[str, int], int]:
    """For each partition, the offset below which no worker will read again."""
    stream = deployment.stream
    places: dict[tuple[str, int], int] = {}
    for topic in (topics.ROLLOUTS, topics.HOSTS, topics.RESULTS):
        places |= {(topic, partition): span.end for partition, span in (await stream.spans(topic)).items()}
    # Kafka forgets the commits of a group that has long had no member. Then no worker is behind.
    commits = await persist(stream.bus.committed, topics.AGENTS, topics.ROLLOUTS)
    places |= {(topics.ROLLOUTS, partition): commit.offset for partition, commit in commits.items()}

    places[topics.SLOTS, 0] = (await Snapshots(stream, deployment.blobs).load()).offset
    saved = await persist(deployment.blobs.get, topics.fleet_state_key(stream.bus.identity))
    places[topics.INSTANCES, 0] = fleet.FleetState.model_validate_json(saved).offset if saved else 0
    return places


async def _requests_in(deployment: Deployment, queue: str) -> list[tuple[int, str, str]]:
    topic = topics.requests(queue)
    deliveries = deployment.stream.read(topic, 0, (await deployment.stream.spans(topic))[0])
    return [
        (it.record.offset, it.data.run, it.data.rollout_id)
        async for it in deliveries
        if isinstance(it.data, e.RolloutRequested)
    ]


async def _cut(deployment: Deployment, topic: str, partition: int, limit: int, kept: set[str]) -> None:
    """Drop the records before the first one whose subject is kept, with the blobs that they alone name."""
    stream = deployment.stream
    span = (await stream.spans(topic))[partition]
    cut, blobs = min(limit, span.end), []
    async with aclosing(stream.read(topic, partition, Span(span.start, cut))) as deliveries:
        async for record, event, _ in deliveries:
            if event and event.subject in kept:
                cut = record.offset
                break
            if event and b'"dataref"' in record.value:
                blobs.append(Envelope.parse(record.value).dataref)
    if cut > span.start:
        await _discard(deployment.blobs, list(filter(None, blobs)))
        await account_for(stream, deployment.blobs, topic, partition, cut)
        await persist(stream.bus.truncate, topic, partition, cut)
