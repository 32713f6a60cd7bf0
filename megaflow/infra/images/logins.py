"""The logins that the settings give for registries."""

import asyncio
import math
import os
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

import structlog

from megaflow.infra.clouds.alibaba import acr_login
from megaflow.infra.images.names import HUB, registry_named
from megaflow.schemas.errors import BadInput, MegaFlowError
from megaflow.schemas.image_settings import RegistrySettings

log = structlog.get_logger()

_ACR_REGION = re.compile(r"\.([a-z0-9-]+)\.cr\.aliyuncs\.com$")


@dataclass(frozen=True)
class Login:
    registry: str
    username: str
    password: str = field(repr=False)
    renewal: float = math.inf
    """The Unix time from which it is not used."""

    @property
    def for_engine(self) -> dict[str, str]:
        address = "https://index.docker.io/v1/" if self.registry == HUB else self.registry
        return {"serveraddress": address, "username": self.username, "password": self.password}


class Logins:
    def __init__(self, registries: Mapping[str, RegistrySettings]) -> None:
        self._known: dict[str, Login] = {}
        self._acr: dict[str, tuple[str, str, str | None]] = {}
        self._asking = asyncio.Lock()
        for host, settings in registries.items():
            registry = registry_named(host)
            if settings.acr_instance:
                self._acr[registry] = _region(host, settings), settings.acr_instance, settings.acr_endpoint
            else:
                self._known[registry] = Login(registry, settings.username or "", _password(host, settings))

    async def of(self, registry: str | None) -> list[Login]:
        """With no registry, all that can be had: only the engine knows which of them a build needs."""
        if registry:
            await self._renew(registry)
            return [self._known[registry]] if registry in self._known else []
        for each in self._acr:
            try:
                await self._renew(each)
            except MegaFlowError as error:
                log.warning("a build goes without a login", registry=each, cause=str(error))
        return list(self._known.values())

    def drop(self, refused: list[Login]) -> bool:
        """Forget the tokens among them, and say whether there were any."""
        tokens = [login for login in refused if login.registry in self._acr]
        for token in tokens:
            if self._known.get(token.registry) is token:
                del self._known[token.registry]
        return bool(tokens)

    async def _renew(self, registry: str) -> None:
        if registry not in self._acr:
            return
        async with self._asking:
            if registry not in self._known or self._known[registry].renewal <= time.time():
                username, password, expiry = await acr_login(*self._acr[registry])
                # The engine keeps one login for a whole pull, so each starts with half of a token's life ahead.
                self._known[registry] = Login(registry, username, password, (time.time() + expiry) / 2)


def _password(host: str, settings: RegistrySettings) -> str:
    if settings.password:
        return settings.password.get_secret_value()
    if password := os.environ.get(settings.password_variable or ""):
        return password
    raise BadInput(f'images.registries."{host}".password_variable names a variable that is not set')


def _region(host: str, settings: RegistrySettings) -> str:
    if settings.acr_region:
        return settings.acr_region
    if in_name := _ACR_REGION.search(host):
        return in_name[1]
    raise BadInput(f'images.registries."{host}" needs acr_region, since its name holds no region')
