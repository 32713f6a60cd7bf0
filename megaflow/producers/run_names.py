"""Which log a run's name belongs to, and where in that log the run began, so that nothing before it is read."""

import json

from megaflow.bus.backoff import persist
from megaflow.bus.stream import Stream
from megaflow.infra.blobs import Blobs
from megaflow.projections.stored_rollouts import Offsets
from megaflow.schemas import topics
from megaflow.schemas.errors import BadInput
from megaflow.wiring.deployment import Deployment

AFTER_A_REQUEST = (topics.SLOTS, topics.ROLLOUTS, topics.HOSTS, topics.RESULTS, topics.DEAD_LETTERS)


async def claim_name(deployment: Deployment, run: str, option: str = "--name") -> bool:
    """Say whether it is new. Results are stored by name, so a second log that used it would get the first one's."""
    blobs, key, ours = deployment.blobs, topics.owner_key(run), deployment.stream.bus.identity
    ends = await _ends(deployment.stream)  # First: whoever else claims the name has sent nothing if we find no owner.
    stored = await persist(blobs.get, key)
    if stored is None:
        is_new = not await persist(_has_results, blobs, run)  # Another Kafka client's run has no owner.
        await persist(blobs.put, key, _encode(ours, ends if is_new and not deployment.alone else {}))
        return is_new

    owner, began = _decode(stored)
    if owner != ours:
        place = blobs.locate(key).rpartition("/")[0]
        whose = "that was pruned" if stored == topics.PRUNED else "from another bus or command"
        raise BadInput(f"{place} holds a run of that name {whose}: give another {option}")
    if any(offset > ends.get(place, 0) for place, offset in began.items()):  # The log was put back, or made again.
        await persist(blobs.put, key, _encode(ours, {}))
    return False


async def beginning(stream: Stream, blobs: Blobs, run: str) -> Offsets:
    """Empty, which is the start of every topic, if it is not known."""
    stored = await persist(blobs.get, topics.owner_key(run))
    owner, began = _decode(stored or b"")
    return began if owner == stream.bus.identity else {}


async def _ends(stream: Stream) -> Offsets:
    """The queues come last, so all that follows from a request past its queue's end is past the other ends too."""
    names = [*AFTER_A_REQUEST, *map(topics.requests, await stream.queues())]
    return {(name, partition): span.end for name in names for partition, span in (await stream.spans(name)).items()}


async def _has_results(blobs: Blobs, run: str) -> bool:
    async for _ in blobs.keys(topics.result_key(run, "any").rpartition("/")[0]):
        return True
    return False


def _encode(owner: str, began: Offsets) -> bytes:
    places = [[*place, offset] for place, offset in began.items() if offset]
    return (f"{owner}\n{json.dumps(places)}" if places else owner).encode()


def _decode(stored: bytes) -> tuple[str, Offsets]:
    owner, _, places = stored.decode(errors="replace").partition("\n")
    try:
        return owner, {(topic, partition): int(offset) for topic, partition, offset in json.loads(places)}
    except (ValueError, TypeError):
        return owner, {}
