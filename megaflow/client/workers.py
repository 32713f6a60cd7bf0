"""The workers that a client uses: those that are up, or else its own."""

from collections.abc import Callable, Mapping
from functools import partial

import structlog

from megaflow.client.agent_programs import installed
from megaflow.client.background_tasks import BackgroundTasks
from megaflow.client.embedded_workers import run_embedded_workers
from megaflow.client.limits import refuse_model
from megaflow.client.worker_discovery import WorkerDiscovery, roles_of
from megaflow.consumers.roster import SILENT
from megaflow.schemas.errors import BadInput
from megaflow.schemas.events import Heartbeat
from megaflow.schemas.rollouts import Recipe
from megaflow.schemas.settings import Settings
from megaflow.wiring.deployment import Deployment
from megaflow.wiring.workers import ROLES

log = structlog.get_logger()


class AvailableWorkers:
    def __init__(self, deployment: Deployment, settings: Settings, background: BackgroundTasks) -> None:
        self._is_own = False
        self._models: set[str] = set()
        self._settings = settings
        self._background = background
        self.discovery = WorkerDiscovery(deployment, settings)

    async def open(self) -> None:
        may_be_up = await self.discovery.may_be_up()
        self._background.spawn(self.discovery.roster.run())
        others = await self._background.guard(self.discovery.find(ROLES)) if may_be_up else {}
        self._background.spawn(self._start_own_when_needed(is_needed=not others))
        if not others:
            await self._background.guard(self.discovery.until_one_is_up())
        elif missing := set(ROLES) - roles_of(others):
            log.warning("waiting for workers that are not up yet", roles=sorted(missing))
        elif self._settings.base_url:
            log.warning("the gateways that are up look models up in their own settings, so base_url is not used")

    async def check(self, refuse: Callable[[Mapping[str, Heartbeat]], None]) -> None:
        """A refusal stands only once every worker has had the time to be heard."""
        self._background.check()
        try:
            refuse(self.discovery.heard(SILENT))
        except BadInput:
            if self._is_own:
                raise
            await self._background.guard(self.discovery.find())
            refuse(self.discovery.heard(SILENT))

    async def check_model(self, recipe: Recipe, needs_tokens: bool) -> None:
        await self.check(partial(refuse_model, recipe, needs_tokens))
        if self._is_own and recipe.model and not self._settings.gateway_url:
            self._settings.refuse_model(recipe.model, needs_cost=recipe.max_cost is not None)

    async def prepare_for(self, recipe: Recipe) -> None:
        self._models.update(filter(None, [recipe.model]))
        if self._is_own:
            await installed(self._settings, recipe.agent, recipe.program)

    async def _start_own_when_needed(self, is_needed: bool) -> None:
        if not is_needed:
            await self.discovery.until_none_is_up()
            if not (self._settings.gateway_url or all(map(self._settings.endpoint_of, self._models))):
                log.warning("no worker is up any more, and rollouts wait for one: this client has no base_url")
                return
            log.warning("no worker is up any more, so this client starts its own")
        self._is_own = True
        await run_embedded_workers(self._settings)
