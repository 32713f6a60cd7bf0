"""A client's own workers. They have a process to themselves, so a trainer that hogs its own cannot stall them."""

import asyncio
import logging
import os
import pickle
import signal
import sys
from contextlib import suppress
from typing import NoReturn

from megaflow.client.background_tasks import as_ours
from megaflow.schemas.errors import BadInput, MegaFlowError
from megaflow.schemas.settings import Settings

PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import main; main()"
ORPHAN_POLL = 0.1
STOP_TIMEOUT = 30.0
BAD_INPUT = 2


async def run_embedded_workers(settings: Settings) -> NoReturn:
    """Keep them until cancelled, and raise if they stop. Their own session spares them a notebook's interrupts."""
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-P", "-c", PROGRAM, *sys.path, stdin=pipe, stdout=pipe, start_new_session=True
    )
    try:
        # Settings hold keys, which arguments and variables would show to other processes.
        said, _ = await process.communicate(pickle.dumps((os.getpid(), settings.model_fields_set, dict(settings))))
    finally:
        await _stop(process)
    if process.returncode == BAD_INPUT:
        raise BadInput(said.decode().strip())
    cause = said.decode().strip() or f"exit status {process.returncode}"
    raise MegaFlowError(f"this client's own workers have stopped ({cause}): connect again to resume")


async def _stop(process: asyncio.subprocess.Process) -> None:
    with suppress(ProcessLookupError):
        process.terminate()
        try:
            await asyncio.wait_for(process.wait(), STOP_TIMEOUT)
        except TimeoutError:
            process.kill()
            await process.wait()


def main() -> None:
    from megaflow.wiring.settings import configure_logs

    client, given, values = pickle.load(sys.stdin.buffer)
    settings = Settings.model_construct(given, **values)
    configure_logs(settings, logging.WARNING)
    try:
        asyncio.run(_work(settings, client))
    except Exception as raised:
        error = as_ours(raised)
        print(error, flush=True)
        if not isinstance(error, BadInput):
            raise
        sys.exit(BAD_INPUT)


async def _work(settings: Settings, client: int) -> None:
    """When the client is killed they leave in good order, so that its next start has no silence to wait out."""
    from megaflow.wiring.deployment import connect
    from megaflow.wiring.workers import start_workers

    terminated = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, terminated.set)
    async with (
        connect(settings, queues=settings.queues) as deployment,
        start_workers(deployment, settings) as workers,
        asyncio.TaskGroup() as tasks,
    ):
        running = tasks.create_task(workers.run())
        while os.getppid() == client and not terminated.is_set():
            await asyncio.sleep(ORPHAN_POLL)
        await workers.settle()
        running.cancel()
