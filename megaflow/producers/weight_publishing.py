"""Publishing weights, and waiting until they serve."""

import asyncio
from contextlib import aclosing
from pathlib import Path

from megaflow.bus.stream import Stream
from megaflow.consumers.weight_events import WeightHistories, weights_event
from megaflow.domain.tokens.weight_history import WeightHistory
from megaflow.projections.status import workers
from megaflow.schemas import events as e
from megaflow.schemas.errors import BadInput, MegaFlowError, as_bad_input
from megaflow.schemas.folders import expand
from megaflow.schemas.topics import CONTROL

LOOK_INTERVAL = 5.0
MISSES = 4


class Refused(MegaFlowError):
    """The gateway or an engine would not take the weights."""


class OtherWeights(BadInput):
    """That version, or a later one, is live with other tensors."""


class NoGateway(MegaFlowError):
    """The update stands, and the next gateway to come up will see to it."""


def update_of(model: str, path: str, version: int, generation: int) -> e.WeightsUpdated:
    with as_bad_input():
        where = path if "://" in path else str(expand(Path(path)))
        return e.WeightsUpdated(model=model, path=where, version=version, generation=generation)


def restoration(history: WeightHistory, model: str, path: str, version: int) -> e.WeightsUpdated:
    """It starts a generation if any later version may have sampled rollouts that still count."""
    update, newest = update_of(model, path, version, history.generation), history.newest
    is_going_back = newest and max(newest.version, history.restored.get(newest.generation, 0)) > version
    return update_of(model, path, version, update.generation + 1) if is_going_back else update


def replacement(update: e.WeightsUpdated) -> e.WeightsUpdated:
    """For a version that is live with other weights, which it abandons."""
    return update.model_copy(update={"generation": update.generation + 1, "restored": max(update.version - 1, 0)})


async def publish(stream: Stream, histories: WeightHistories, update: e.WeightsUpdated, way_back: str) -> e.WeightsLive:
    """`way_back` names what the caller offers for going back. Of the live version, a gateway compares the tensors."""
    live, offset = histories[update.model].live, histories.position
    advice = f"give a higher one, or {way_back}"
    if live and update.rank < live.rank:
        raise BadInput(f"version {live.version} of {update.model!r} is live: {advice}")

    outgoing = weights_event(stream, update)
    await stream.send([outgoing])
    waiting, misses = asyncio.create_task(_verdict(stream, update, outgoing.event.id, offset, advice)), 0
    try:
        while not (await asyncio.wait([waiting], timeout=LOOK_INTERVAL))[0]:
            is_up = any("gateway" in beat.roles for beat in (await workers(stream)).values())
            misses = 0 if is_up else misses + 1
            if misses >= MISSES:
                raise NoGateway(f"version {update.version} is published, and waits for a gateway to come up")
        return waiting.result()
    finally:
        waiting.cancel()


async def _verdict(stream: Stream, update: e.WeightsUpdated, event_id: str, offset: int, advice: str) -> e.WeightsLive:
    """An answer to another update of the same version says nothing of these weights."""
    ours: set[int | None] = set()
    async with aclosing(stream.follow(CONTROL, 0, offset)) as batches:
        async for batch in batches:
            for record, event, _ in batch:
                match data := event and event.data:
                    case e.WeightsUpdated() if event and event.id == event_id:
                        ours.add(record.offset)
                    case e.WeightsLive(model=update.model) if ours & {data.update, data.confirms}:
                        return data
                    case e.WeightsLive(model=update.model) if ours and data.rank > update.rank:
                        return data
                    case e.WeightsFailed(cause="stale") if data.update in ours:
                        raise OtherWeights(
                            f"version {update.version} of {update.model!r} is taken by other weights: {advice}"
                        )
                    case e.WeightsFailed() if data.update in ours:
                        raise Refused(f"version {update.version} was refused ({data.cause}): {data.detail}")
    raise AssertionError("a topic is followed for ever")
