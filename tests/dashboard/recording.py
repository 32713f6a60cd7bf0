"""Rollouts that are played through the real fold and written to a deployment, for what a test cannot bring about."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import UTC, datetime, timedelta

from megaflow.bus.stream import OutgoingEvent
from megaflow.domain.rollout.fold import apply, start
from megaflow.domain.rollout.trajectory import result_of
from megaflow.schemas import events as e
from megaflow.schemas import topics
from megaflow.schemas.files import Stored
from megaflow.schemas.rollouts import Work
from megaflow.schemas.settings import Settings
from megaflow.wiring.deployment import connect
from tests import builders
from tests.domain.rollout.story import Story


def on_deployment(home, act, queues=()):
    """In a thread, since Playwright holds this one's event loop."""

    async def connected():
        async with connect(Settings(home=home), queues=queues) as deployment:
            return await act(deployment)

    with ThreadPoolExecutor() as pool:
        return pool.submit(asyncio.run, connected()).result()


def post(home, topic, *pairs):
    """Each pair is a subject and its data."""
    return on_deployment(home, lambda it: it.stream.send([it.stream.outgoing(topic, *pair) for pair in pairs]))


class Recording(Story):
    """Its clock goes on by the seconds that each event reports."""

    def __init__(self, waited=2, age=3600, **fields):
        request = builders.request(**fields)
        self.id, self.blobs, self._unsent = request.rollout_id, {}, []
        self._now = datetime.now(UTC) - timedelta(seconds=age)
        self._note(topics.requests("default"), request)
        self._now += timedelta(seconds=waited)
        self._note(topics.SLOTS, e.SlotTaken(queue="default", offset=0, position=0, number=0, limit=8, run=request.run))
        admitted = self._note(topics.ROLLOUTS, e.RolloutAdmitted(slot=0, request=request))
        self.rollout = start(admitted)
        apply(self.rollout, admitted)

    def hear(self, data):
        self._now += timedelta(seconds=getattr(getattr(data, "outcome", data), "seconds", 0.01))
        return apply(self.rollout, self._note(topics.ROLLOUTS, data))

    def keep(self, name, data):
        """With no data, the blob is named and missing."""
        stored = Stored(key=f"{topics.work_folder(self.rollout.request.run, self.id)}/{name}")
        self.blobs |= {} if data is None else {stored.key: data}
        return stored

    def collected(self, patch):
        assert self.hear(e.WorkCollected(sandbox=self.sandbox, work=Work(patch=self.keep("work.patch", patch))))
        return self.opened()

    def judged(self, reward, output="", **verdict):
        outcome = builders.outcome(output, seconds=20)
        assert self.hear(e.VerifierFinished(sandbox=self.sandbox, reward=reward, outcome=outcome, **verdict))
        return self.echo()

    def write(self, home):
        """What has happened since the last call, with the result once it has ended."""
        if self.rollout.ending:
            self._note(topics.RESULTS, result_of(self.rollout, f"runs/trajectories/{self.id}.json", b""))

        async def send(deployment):
            for key, data in self.blobs.items():
                await deployment.blobs.put(key, data)
            await deployment.stream.send(self._unsent)

        on_deployment(home, send)
        self._unsent = []
        return self

    def _note(self, topic, data):
        event = replace(builders.event(data, self.id), time=self._now.isoformat())
        self._unsent.append(OutgoingEvent(topic, self.id, event))
        return event
