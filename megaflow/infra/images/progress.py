"""Follows one pull, build or push as the engine reports it."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import docker
from docker.errors import DockerException
from docker.types.daemon import CancellableStream

from megaflow.infra.docker_api import cause
from megaflow.infra.images.retries import LOG_CHARACTERS
from megaflow.schemas.text import ESCAPES

EngineRequest = Callable[[docker.APIClient], Iterable[dict[str, Any]]]


class TransferProgress:
    """Reads in one thread, and can be ended from another."""

    def __init__(self) -> None:
        self.log = ""
        self.digest = ""
        self._responses: list[Any] = []
        self._is_wanted = True

    def follow(self, request: EngineRequest, client: docker.APIClient) -> str | None:
        """Return the engine's error, if there is one."""
        failure = None
        with client:
            client.hooks["response"].append(self._note_response)
            try:
                for entry in request(client):
                    failure = failure or entry.get("error") or (entry.get("errorDetail") or {}).get("message")
                    self.log = (self.log + ESCAPES.sub("", entry.get("stream", "")))[-LOG_CHARACTERS:]
                    if digest := re.search(r"digest: (\w+:\w+)", entry.get("status", "")):
                        self.digest = digest[1]
            except DockerException as error:
                failure = cause(error)
        return failure

    def _note_response(self, response: Any, **_: Any) -> None:
        self._responses.append(response)
        if not self._is_wanted:
            self.hang_up()

    def hang_up(self) -> None:
        """The engine gives up a pull, build or push when its client goes away."""
        self._is_wanted = False
        for response in self._responses:
            with suppress(OSError, AttributeError):  # It had ended already.
                CancellableStream(iter(()), response).close()
