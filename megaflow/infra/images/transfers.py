"""Has a Docker engine pull, build or push."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import partial
from typing import Any

import docker
from docker.auth import encode_header, load_config

from megaflow.infra.docker_api import DockerApi, in_own_thread
from megaflow.infra.images.logins import Login, Logins
from megaflow.infra.images.progress import TransferProgress
from megaflow.infra.images.retries import Transfer, TransferFailed, Turn, with_log, with_retries
from megaflow.infra.sandboxes import ImageUnavailable

Request = Callable[[docker.APIClient, dict[str, str] | None], Iterable[dict[str, Any]]]
"""It is given the registry's login, if the settings have one."""


class Transfers:
    def __init__(self, api: DockerApi, logins: Logins) -> None:
        self._api, self._logins = api, logins

    async def run(self, transfer: Transfer, request: Request, turn: Turn = nullcontext) -> TransferProgress:
        progress = TransferProgress()

        async def attempt(logins: list[Login]) -> TransferProgress:
            def with_logins(client: docker.APIClient) -> Iterable[dict[str, Any]]:
                if logins and not transfer.registry:
                    client.auth = partial(_with_logins, logins)
                return request(client, logins[0].for_engine if logins else None)

            nonlocal progress
            progress = this = TransferProgress()
            try:
                error = await in_own_thread(lambda: this.follow(with_logins, self._api.client(transfer.timeout + 5)))
            finally:
                this.hang_up()
            if error:
                advice = " (here-documents need BuildKit, which is not supported)" * ("unknown instruction" in error)
                raise TransferFailed(error + advice)
            return this

        try:
            return await with_retries(transfer, self._logins, attempt, turn)
        except ImageUnavailable as error:
            raise with_log(error, progress.log) from None


def _with_logins(logins: list[Login], build: Any) -> Any:
    """The SDK's `build` takes no login, so its header is written anew."""
    ours = {login.for_engine["serveraddress"]: login.for_engine for login in logins}
    dockers: Any = load_config()
    build.headers["X-Registry-Config"] = encode_header(dockers.get_all_credentials() | ours)
    return build
