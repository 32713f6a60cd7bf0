"""What has to succeed in a sandbox before an agent starts: a set-up script, and a health check."""

import asyncio

from megaflow.infra.sandboxes import Sandbox
from megaflow.infra.stopwatch import Stopwatch
from megaflow.schemas.actions import Outcome
from megaflow.schemas.containers import Healthcheck


async def unreadiness(
    sandbox: Sandbox, setup: str | None, check: Healthcheck | None, timeout: float, user: str | None
) -> str | None:
    """Why the sandbox did not get ready, if it did not."""
    if setup and (outcome := await sandbox.run_apart(setup, timeout, {}, user)).exit_code != 0:
        return f"its set-up {_how(outcome)}"

    failures = 0
    with Stopwatch() as stopwatch:
        while check and (outcome := await sandbox.run_apart(check.command, check.timeout, {}, user)).exit_code != 0:
            is_starting = stopwatch.seconds < check.start_period
            failures += not is_starting
            if failures >= check.retries or stopwatch.seconds > timeout:
                return f"its health check {_how(outcome)}"
            await asyncio.sleep(min(check.start_interval if is_starting else check.interval, timeout))
    return None


def _how(outcome: Outcome) -> str:
    ending = "timed out" if outcome.timed_out else f"exited with {outcome.exit_code}"
    return f"{ending}: {outcome.output.strip()[-500:]}".removesuffix(": ")
