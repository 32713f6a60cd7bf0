"""The workers that a client counts on: those that are up, or else its own."""

import asyncio
from collections.abc import Callable, Mapping
from functools import partial

import structlog

from megaflow.client.agent_programs import installed
from megaflow.client.background_tasks import BackgroundTasks
from megaflow.client.embedded_workers import employ
from megaflow.client.limits import refuse_model
from megaflow.consumers.roster import INTERVAL, LATE, SILENT
from megaflow.producers.worker_discovery import at_work, client_roster, outlast, roles_of, roll_call
from megaflow.projections.status import workers
from megaflow.schemas.errors import BadInput
from megaflow.schemas.events import Heartbeat
from megaflow.schemas.rollouts import Recipe
from megaflow.schemas.settings import Settings
from megaflow.schemas.topics import HEARTBEATS
from megaflow.wiring.deployment import Deployment
from megaflow.wiring.workers import ROLES

log = structlog.get_logger()


class AvailableWorkers:
    def __init__(self, deployment: Deployment, settings: Settings, lifeline: BackgroundTasks) -> None:
        self._is_own = False
        self._models: set[str] = set()
        self._stream = deployment.stream
        self._settings = settings
        self._lifeline = lifeline
        self.roster = client_roster(deployment)

    async def open(self) -> None:
        may_be_up = await self._may_be_up()
        self._lifeline.spawn(self.roster.run())
        others = await self._lifeline.guard(roll_call(self.roster, ROLES)) if may_be_up else {}
        self._lifeline.spawn(self._stand_in(is_needed=not others))
        if not others:
            await self._lifeline.guard(self._arrival())
        elif missing := set(ROLES) - roles_of(others):
            log.warning("waiting for workers that are not up yet", roles=sorted(missing))
        elif self._settings.base_url:
            log.warning("the gateways that are up look models up in their own settings, so base_url is not used")

    async def check(self, refuse: Callable[[Mapping[str, Heartbeat]], None]) -> None:
        """A refusal stands only once every worker has had the time to be heard."""
        self._lifeline.check()
        try:
            refuse(at_work(self.roster, SILENT))
        except BadInput:
            if self._is_own:
                raise
            await self._lifeline.guard(roll_call(self.roster, ["everyone"]))  # No such role ends it early.
            refuse(at_work(self.roster, SILENT))

    async def check_model(self, recipe: Recipe, needs_tokens: bool) -> None:
        await self.check(partial(refuse_model, recipe, needs_tokens))
        if self._is_own and recipe.model and not self._settings.gateway_url:
            self._settings.refuse_model(recipe.model, needs_cost=recipe.max_cost is not None)

    async def prepare_for(self, recipe: Recipe) -> None:
        self._models.update(filter(None, [recipe.model]))
        if self._is_own:
            await installed(self._settings, recipe.agent, recipe.program)

    async def _may_be_up(self) -> bool:
        """On the embedded log all workers share our clock, so old heartbeats need no listening to rule out."""
        if not self._settings.bus:
            return bool(await workers(self._stream))
        start, end = (await self._stream.spans(HEARTBEATS))[0]
        return start < end

    async def _stand_in(self, is_needed: bool) -> None:
        if not is_needed:
            await outlast(self.roster, SILENT if self._settings.bus else LATE)
            if not (self._settings.gateway_url or all(map(self._settings.endpoint_of, self._models))):
                log.warning("no worker is up any more, and rollouts wait for one: this client has no base_url")
                return
            log.warning("no worker is up any more, so this client starts its own")
        self._is_own = True
        await employ(self._settings)

    async def _arrival(self) -> None:
        while not at_work(self.roster):
            await asyncio.sleep(INTERVAL / 20)
