"""The images that a Docker engine has, if one answers."""

import math
import os
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import structlog
from pydantic import ValidationError

from megaflow.infra.images.names import pinned
from megaflow.infra.images.store.record import Record
from megaflow.schemas.errors import BadInput, explain

if TYPE_CHECKING:
    from megaflow.infra.docker_api import DockerApi

log = structlog.get_logger()

ABSENT_SECONDS = 60
"""For how long an engine that did not answer is not asked again."""


class Engine:
    """Docker's library is slow to import, so it is loaded only where there may be an engine."""

    def __init__(self) -> None:
        self._api: DockerApi | None = None
        self._last_silence = -math.inf

    def close(self) -> None:
        if self._api:
            self._api.close()

    async def find(self, *names: str) -> Record | None:
        """The image that has the first of these names, or else the next."""
        if time.monotonic() < self._last_silence + ABSENT_SECONDS or not _may_answer():
            return None
        from docker.errors import APIError

        from megaflow.infra.docker_api import ENGINE_ERRORS, DockerApi, cause

        def inspect(client: Any) -> Record | None:
            for name in dict.fromkeys(names):
                try:
                    return _record_of(client.inspect_image(name), names[0], name)
                except APIError as error:
                    if not error.is_client_error():
                        raise
            return None

        try:
            self._api = self._api or await DockerApi.from_environment()
            return await self._api.probe(inspect)
        except ValidationError as error:
            raise BadInput(f"its settings are wrong: {explain(error)}") from None
        except (BadInput, *ENGINE_ERRORS) as error:
            log.debug("no Docker engine is asked for images", cause=cause(error))
            self._last_silence = time.monotonic()
            return None

    async def save(self, record: Record, target: Path, timeout: float) -> None:
        """Raises `ConnectionError`."""
        from megaflow.infra.docker_api import ENGINE_ERRORS, cause, in_own_thread

        def save() -> None:
            assert self._api
            with self._api.client(timeout) as client:
                file.writelines(client.get_image(record.id))

        with target.open("wb") as file:  # Closing it ends the thread of a call that was cancelled.
            try:
                await in_own_thread(save)
            except ENGINE_ERRORS as error:
                raise ConnectionError(f"the Docker engine cannot save it: {cause(error)}") from error


def _may_answer() -> bool:
    address = os.environ.get("DOCKER_HOST") or "unix:///var/run/docker.sock"
    return not address.startswith("unix://") or os.access(address.removeprefix("unix://"), os.R_OK | os.W_OK)


def _record_of(found: dict[str, Any], name: str, held_as: str) -> Record:
    with_digest = pinned(name, found.get("RepoDigests") or [], held_as)
    config, layers = found.get("Config") or {}, found["RootFS"].get("Layers") or []
    return Record(id=found["Id"], name=with_digest or found["Id"], source="engine", config=config, layers=layers)
