"""The settings of a container beside a sandbox, and the wait until it is healthy."""

import asyncio
from typing import Any

from docker.errors import APIError

from megaflow.infra.docker_api import ENGINE_ERRORS, cause
from megaflow.infra.sandboxes import ImageUnavailable, SandboxLost
from megaflow.infra.sandboxes.container import Container
from megaflow.infra.sandboxes.sidecar_health import failed_check, not_ready, poll_pause
from megaflow.infra.sandboxes.supervisor import assignments
from megaflow.schemas.containers import Healthcheck, Sidecar

_SHORTEST_INTERVAL = 0.05


def sidecar_config(sidecar: Sidecar, limits: dict[str, Any]) -> dict[str, Any]:
    """Its log is kept, so as to say why it did not get ready."""
    logging = {"Type": "json-file", "Config": {"max-size": "1m"}}
    return {
        "Entrypoint": sidecar.entrypoint,
        "Cmd": sidecar.command,
        "Env": assignments(sidecar.variables),
        "WorkingDir": sidecar.workdir,
        "User": sidecar.user,
        "Healthcheck": sidecar.healthcheck and _in_engines_terms(sidecar.healthcheck),
        "HostConfig": {**limits, "LogConfig": logging},
    }


def _in_engines_terms(check: Healthcheck) -> dict[str, Any]:
    """The engine reads 0 as its default, which is long."""
    seconds = {
        "Interval": check.interval,
        "Timeout": check.timeout,
        "StartPeriod": check.start_period,
        "StartInterval": check.start_interval,
    }
    nanoseconds = {name: int(max(value, _SHORTEST_INTERVAL) * 1e9) for name, value in seconds.items()}
    return {"Test": ["CMD-SHELL", check.command], "Retries": check.retries, **nanoseconds}


async def until_healthy(container: Container, name: str, timeout: float) -> None:
    try:
        await container.started()
        if problem := await _unreadiness(container, timeout):
            raise not_ready(name, problem, await container.last_output())
    except APIError as error:
        raise ImageUnavailable(f"the sidecar {name} did not start: {cause(error)}") from error
    except ENGINE_ERRORS as error:
        raise SandboxLost(f"the Docker engine does not answer: {cause(error)}") from error


async def _unreadiness(container: Container, timeout: float) -> str | None:
    clock = asyncio.get_running_loop().time
    began = clock()
    while clock() - began < timeout:
        state = await container.state()
        health = state.get("Health")
        if not state["Running"] and (health or state["ExitCode"]):
            return f"exited with {state['ExitCode']}"
        if not health or health["Status"] == "healthy":
            return None
        if health["Status"] == "unhealthy":
            return failed_check(health["Log"][-1]["Output"])
        await asyncio.sleep(poll_pause(clock() - began))
    return f"was not healthy in {timeout:g} s"
