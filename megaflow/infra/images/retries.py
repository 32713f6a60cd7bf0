"""Tries a pull, build or push with the right login, and again for as long as that can help."""

import asyncio
import itertools
import math
import random
import re
import time
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass
from typing import TypeVar

import structlog

from megaflow.infra.images.logins import Login, Logins
from megaflow.infra.sandboxes import ImageUnavailable
from megaflow.schemas.errors import BadInput, Outage

log = structlog.get_logger()

T = TypeVar("T")
Turn = Callable[[], AbstractAsyncContextManager[object]]

LOG_CHARACTERS = 16_000
_LOG_LINES = 12
FIRST_PAUSE = 1.0
LONGEST_PAUSE = 60.0
UNREACHABLE_TRIES = 6
"""A machine with no route to a registry should say so long before a task's time-out."""

# The engine, skopeo and buildah give nothing but words.
_OWN_COMMAND = re.compile(r"returned a non-zero code|parse error|building at STEP")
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
    registry: str | None
    """None for a build."""
    timeout: float
    """For all tries and the pauses between them, but not for the wait for a turn."""
    tries: float = math.inf


class TransferFailed(Exception):
    """One try has failed. The message is in the words of the program that made it."""


async def with_retries(
    transfer: Transfer, known: Logins, attempt: Callable[[list[Login]], Awaitable[T]], turn: Turn = nullcontext
) -> T:
    """Each try is made within `turn`, so one that pauses holds up no other. Raises `ImageUnavailable`."""
    left, has_renewed = transfer.timeout, False
    for tries in itertools.count(1):
        logins: list[Login] = []
        async with turn():
            log.info("working on an image", purpose=transfer.purpose)
            started = time.monotonic()
            try:
                async with asyncio.timeout(left):
                    logins = await known.of(transfer.registry)
                    return await attempt(logins)
            except TimeoutError:
                error, allowed = f"not done in {transfer.timeout:g} s", 1.0
            except (Outage, BadInput) as no_token:
                error, allowed = str(no_token), math.inf if isinstance(no_token, Outage) else 1
            except TransferFailed as failure:
                error, allowed = _without_passwords(str(failure), logins), _tries_for(str(failure))
            left -= time.monotonic() - started

        if _REFUSED.search(error) and not (has_renewed or _OWN_COMMAND.search(error)) and known.drop(logins):
            has_renewed = True
            continue
        pause = min(FIRST_PAUSE * 2 ** min(tries - 1, 16), LONGEST_PAUSE) * random.uniform(0.5, 1)
        if tries >= min(allowed, transfer.tries) or pause >= left:
            break
        log.warning("trying again", purpose=transfer.purpose, cause=error, seconds=round(pause, 3))
        await asyncio.sleep(pause)
        left -= pause
    raise ImageUnavailable(f"cannot {transfer.purpose}: {error}")


def with_log(error: Exception, build_log: str) -> ImageUnavailable:
    lines = [line.strip()[:200] for line in build_log.splitlines() if line.strip()][-_LOG_LINES:]
    return ImageUnavailable(f"{error}; its log ends: {' | '.join(lines)}" if lines else str(error), build_log)


def _without_passwords(error: str, logins: list[Login]) -> str:
    """Whatever a registry says is passed on."""
    for login in logins:
        error = error.replace(login.password, "***")
    return " ".join(error.split())[:500]


def _tries_for(error: str) -> float:
    if _OWN_COMMAND.search(error):
        return 1
    if _BUSY.search(error):
        return math.inf
    if _UNREACHABLE.search(error) or ("error from registry:" in error and not _FINAL.search(error)):
        return UNREACHABLE_TRIES
    return 2 if _PRUNED.search(error) else 1
