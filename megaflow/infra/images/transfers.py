"""Has the engine pull, build or push with the right login, and tries again for as long as that can help."""

import asyncio
import itertools
import math
import random
import re
import time
from collections.abc import Callable, Iterable
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import docker
import structlog
from docker.auth import encode_header, load_config

from megaflow.infra.docker_api import DockerApi, in_own_thread
from megaflow.infra.images.logins import Login, Logins
from megaflow.infra.images.progress import TransferProgress
from megaflow.infra.sandboxes import ImageUnavailable
from megaflow.schemas.errors import BadInput, Outage

log = structlog.get_logger()

FIRST_PAUSE = 1.0
LONGEST_PAUSE = 60.0
UNREACHABLE_TRIES = 6
"""A machine with no route to a registry should say so long before a task's time-out."""

# The engine gives nothing but words.
_OWN_COMMAND = re.compile(r"returned a non-zero code|parse error")
# With the containerd image store, the engine drops a registry's error code and passes on only its message.
_REFUSED = re.compile(
    r"\b(unauthorized|denied)\b|authentication required|(status:?|HTTP) 40[13]\b|\b40[13] (Unauthorized|Forbidden)"
    r"|error from registry:",
    re.IGNORECASE,
)
_FINAL = re.compile(
    r"unauthori[sz]ed|denied|auth|forbidden|unknown|not (found|known)|invalid|unsupported", re.IGNORECASE
)
_BUSY = re.compile(
    r"toomanyrequests|too many requests|(status( code)?:?|HTTP) (429|5\d\d)\b|\b50[0234] (Internal|Bad|Service|Gateway)"
    r"|\bunavailable: |\bEOF\b|connection reset|broken pipe|stream error|\brate limit|service unavailable",
    re.IGNORECASE,
)
_UNREACHABLE = re.compile(
    r"connection refused|i/o timeout|handshake timeout|Client\.Timeout|timed out|deadline exceeded|no route to host"
    r"|network is unreachable|server misbehaving|Temporary failure"
)
_PRUNED = re.compile(r"No such image|unknown parent image")


@dataclass(frozen=True)
class Transfer:
    purpose: str
    """It follows "cannot" in an error."""
    request: Callable[[docker.APIClient, dict[str, str] | None], Iterable[dict[str, Any]]]
    """It is given the registry's login, if the settings have one."""
    registry: str | None
    """None for a build."""
    timeout: float
    """For all tries and the pauses between them, but not for the wait for a turn."""
    tries: float = math.inf


class Transfers:
    def __init__(self, api: DockerApi, logins: Logins) -> None:
        self._api, self._logins = api, logins

    async def run(
        self, transfer: Transfer, turn: Callable[[], AbstractAsyncContextManager[object]] = nullcontext
    ) -> TransferProgress:
        """Each try is made within `turn`, so one that pauses holds up no other."""
        left, has_renewed = transfer.timeout, False
        for tries in itertools.count(1):
            progress = TransferProgress()
            logins: list[Login] = []
            async with turn():
                started = time.monotonic()
                error, allowed = await self._try(transfer, progress, logins, left)
                left -= time.monotonic() - started
            if not error:
                return progress

            if _REFUSED.search(error) and not (has_renewed or _OWN_COMMAND.search(error)) and self._logins.drop(logins):
                has_renewed = True
                continue
            pause = min(FIRST_PAUSE * 2 ** min(tries - 1, 16), LONGEST_PAUSE) * random.uniform(0.5, 1)
            if tries >= min(allowed, transfer.tries) or pause >= left:
                break
            log.warning("trying again", purpose=transfer.purpose, cause=error, seconds=round(pause, 3))
            await asyncio.sleep(pause)
            left -= pause

        if "unknown instruction" in error:
            error += " (here-documents need BuildKit, which is not supported)"
        raise ImageUnavailable(f"cannot {transfer.purpose}: {error}{progress.last_lines()}", progress.log)

    async def _try(
        self, transfer: Transfer, progress: TransferProgress, logins: list[Login], left: float
    ) -> tuple[str, float]:
        """Return the error, if any, and how many tries it deserves. `logins` gets those that were used."""

        def request(client: docker.APIClient) -> Iterable[dict[str, Any]]:
            if logins and not transfer.registry:
                client.auth = partial(_with_logins, logins)
            return transfer.request(client, logins[0].for_engine if logins else None)

        log.info("working on an image", purpose=transfer.purpose)
        try:
            async with asyncio.timeout(left):
                logins += await self._logins.of(transfer.registry)
                error = await in_own_thread(lambda: progress.follow(request, self._api.client(left + 5))) or ""
        except TimeoutError:
            return f"not done in {transfer.timeout:g} s", 1
        except (Outage, BadInput) as no_token:
            return str(no_token), math.inf if isinstance(no_token, Outage) else 1
        finally:
            progress.hang_up()

        allowed = _tries_for(error)
        for login in logins:  # The engine passes on whatever a registry says.
            error = error.replace(login.password, "***")
        return " ".join(error.split())[:500], allowed


def _tries_for(error: str) -> float:
    if _OWN_COMMAND.search(error):
        return 1
    if _BUSY.search(error):
        return math.inf
    if _UNREACHABLE.search(error) or ("error from registry:" in error and not _FINAL.search(error)):
        return UNREACHABLE_TRIES
    return 2 if _PRUNED.search(error) else 1


def _with_logins(logins: list[Login], build: Any) -> Any:
    """The SDK's `build` takes no login, so its header is written anew."""
    ours = {login.for_engine["serveraddress"]: login.for_engine for login in logins}
    dockers: Any = load_config()
    build.headers["X-Registry-Config"] = encode_header(dockers.get_all_credentials() | ours)
    return build
