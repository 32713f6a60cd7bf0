"""What the runs and feeds of one client share: its deployment, its workers, and the readers of their events."""

import re
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

from megaflow.bus import Topic
from megaflow.bus.backoff import persist
from megaflow.client.background_tasks import BackgroundTasks
from megaflow.client.batches import new_name
from megaflow.client.feed_names import FeedNames, LeasedNames, LockedNames
from megaflow.client.feed_weights import OpenFeed, Publication, of_feed
from megaflow.client.requester import Requester
from megaflow.client.tracking import Tracker
from megaflow.client.waiting import Waiting
from megaflow.client.workers import AvailableWorkers
from megaflow.consumers.weight_events import WeightHistories
from megaflow.domain.tokens.weight_history import WeightHistory
from megaflow.producers import weight_publishing
from megaflow.producers.submitter import Submitter
from megaflow.schemas import events as e
from megaflow.schemas import topics
from megaflow.schemas.base import NAME_PATTERN
from megaflow.schemas.errors import BadInput
from megaflow.schemas.models import Sampling
from megaflow.schemas.rollouts import Recipe
from megaflow.schemas.settings import Settings
from megaflow.wiring.deployment import Deployment, connect
from megaflow.wiring.settings import load_settings

OF_A_RUN = {*Recipe.model_fields, *Sampling.model_fields, "samples", "queue", "network", "filters", "slice"}
OF_A_RUN = OF_A_RUN - {"program"} | {"agents", "agent_config"}


@asynccontextmanager
async def open_connection(keywords: Mapping[str, Any]) -> AsyncIterator["Connection"]:
    flags = _flags(keywords)
    settings = load_settings(flags)
    async with connect(settings) as deployment:
        background = BackgroundTasks()
        try:
            connection = Connection(deployment, settings, flags, background)
            await connection.open()
            yield connection
        finally:
            await background.close()


class Connection:
    def __init__(
        self, deployment: Deployment, settings: Settings, flags: dict[str, Any], background: BackgroundTasks
    ) -> None:
        self.deployment = deployment
        self._flags = flags
        self._background = background
        self._workers = AvailableWorkers(deployment, settings, background)
        self._histories = WeightHistories(deployment.stream)
        self.waiting = Waiting(deployment.stream, background)
        self.feeds: list[OpenFeed] = []
        roster = self._workers.discovery.roster
        self.feed_names: FeedNames = (
            LeasedNames(deployment.blobs, roster) if settings.bus else LockedNames(settings.home / "feeds")
        )
        self.published: dict[str, Publication] = {}
        """By model."""

    async def open(self) -> None:
        await self._workers.open()
        await self.waiting.open()
        self.waiting.start()
        self._background.spawn(self._histories.follow())

    async def weight_history(self, model: str) -> WeightHistory:
        """It is up to date when this returns, and keeps itself so."""
        self._background.check()
        end = (await self.deployment.stream.spans(topics.CONTROL))[0].end
        await self._background.guard(self._histories.reach(end - 1))
        return self._histories[model]

    def draft_run(self, name: str | None, settings: Mapping[str, Any], is_feed: bool = False) -> Requester:
        """It can load and refuse tasks, and the run leaves no trace until `open_run`."""
        self._background.check()
        name = new_name() if name is None else name
        if not (isinstance(name, str) and re.fullmatch(NAME_PATTERN, name)):
            raise BadInput(f"a run's name is up to 100 letters, digits, dots, dashes and underscores, not {name!r}")
        if strange := sorted(settings.keys() - OF_A_RUN):
            hint = ": give it to `connect`" if strange[0] in Settings.model_fields else ""
            raise BadInput(f"{strange[0]} is not a setting of a run{hint}")

        chosen = load_settings(_flags(settings, self._flags))
        submitter = Submitter(self.deployment, name, chosen.queue)
        return Requester(submitter, self._workers, Tracker(submitter, self._background, self.waiting), chosen, is_feed)

    async def open_run(self, requester: Requester) -> None:
        """Claim its name, or resume it if its recipe is the same."""
        is_new = await requester.submitter.claim("name")
        await requester.check_recipe(is_new)
        await persist(self.deployment.stream.bus.create, [Topic(topics.requests(requester.settings.queue))])
        self.waiting.queues[requester.run] = requester.settings.queue
        await self._workers.prepare_for(requester.recipe)
        if not is_new:
            self.waiting.forget_pauses(requester.run, (await self.deployment.stream.spans(topics.SLOTS))[0].end)
            await requester.submitter.resume()

    async def publish(self, update: e.WeightsUpdated, feed: OpenFeed | None = None) -> e.WeightsLive:
        """Weights that are published while a feed is open are that feed's."""
        feed = feed or next((it for it in self.feeds if it.model == update.model), None)
        update = of_feed(update, feed, self._histories[update.model]) if feed else update
        work = weight_publishing.publish(self.deployment.stream, self._histories, update, "call restore_weights")
        live = await self._background.guard(work)
        self.published[update.model] = Publication(update.rank, feed)
        return live


def _flags(keywords: Mapping[str, Any], beneath: Mapping[str, Any] = {}) -> dict[str, Any]:
    """None leaves a setting alone, and sampling's fields may be given by themselves."""
    flags = {name: value for name, value in keywords.items() if value is not None}
    if not isinstance(table := flags.pop("sampling", {}), Mapping):
        raise BadInput("sampling must be a dictionary, such as {'temperature': 1.0}")
    loose = {name: flags.pop(name) for name in Sampling.model_fields if name in flags}
    return {**beneath, **flags, "sampling": {**beneath.get("sampling", {}), **table, **loose}}
