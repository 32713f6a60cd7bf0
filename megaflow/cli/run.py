"""`run` and the other commands that wait for a run to end, with workers of their own if none is up."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager

from megaflow.cli import options as o
from megaflow.cli.report import Report
from megaflow.cli.terminal import one_line, tell
from megaflow.client.agent_programs import installed
from megaflow.client.batches import RequestBatch, from_tasks, refuse_nameless_retry
from megaflow.client.limits import refuse_hosts
from megaflow.client.submitted_run import SubmittedRun
from megaflow.client.worker_discovery import WorkerDiscovery, roles_of
from megaflow.producers.forks import regraded
from megaflow.producers.submissions import open_submission
from megaflow.schemas.base import SandboxKind
from megaflow.schemas.errors import BadInput
from megaflow.schemas.events import Heartbeat, RunPaused
from megaflow.schemas.rollouts import MISCONFIGURED, Cause
from megaflow.schemas.settings import Settings
from megaflow.wiring.deployment import connect, run_log
from megaflow.wiring.workers import FLEET_ROLES, ROLES, Workers, start_workers


@o.setting_flags(*o.SELECTION, *o.AGENT, *o.ENDPOINT, "samples", *o.WORKERS, *o.STEPS, "network", "mode", "queue")
async def run(
    settings: Settings,
    tasks: o.Tasks,
    push: o.Push = False,
    name: o.Name = None,
    retry_failed: o.RetryFailed = False,
    as_json: o.ResultLines = False,
) -> int:
    batch = from_tasks(tasks, name, settings, host_kind(settings), push)
    return await run_batch(batch, settings, retry_failed, as_json)


def host_kind(settings: Settings) -> SandboxKind | None:
    """A run's own log has one host, which may be of another kind when it is resumed."""
    return settings.sandbox if settings.bus else None


async def run_batch(
    batch: RequestBatch, settings: Settings, retry_failed: bool, as_json: bool, reporter: Callable[..., Report] = Report
) -> int:
    """Start or resume the batch's run, wait for it, and return the exit code. `reporter` makes its `Report`."""
    async with _open(batch, settings, retry_failed) as opened:
        report = reporter(opened, as_json)
        try:
            await _complete(opened, settings, report)
        except asyncio.CancelledError:
            tell(f"stopped, and nothing is cancelled: to go on, run the same command with --name {opened.name}")
            raise

        return _explain(opened.pause, opened, report) if opened.pause else await report.conclude()


def _explain(pause: RunPaused, opened: SubmittedRun, report: Report) -> int:
    is_bad_input = pause.cause in MISCONFIGURED
    if not is_bad_input:
        report.summarise()
    reason = one_line(f"{pause.cause}: {pause.detail}")
    other = ", or start a new run for another model" if pause.cause == Cause.MODEL_NOT_FOUND else ""
    retry = " --retry-failed" if any(result.status == "failed" for result in opened.results.values()) else ""
    tell(f"error: {reason}. The run is paused: mend that and go on with --name {opened.name}{retry}{other}")
    return 2 if is_bad_input else 1


@asynccontextmanager
async def _open(batch: RequestBatch, settings: Settings, retry_failed: bool) -> AsyncIterator[SubmittedRun]:
    refuse_nameless_retry(retry_failed, batch.is_new)
    own_log = not settings.bus
    log = run_log(settings, batch.run) if own_log else None
    async with (
        connect(settings, log, queues=[settings.queue], alone=own_log) as deployment,
        open_submission(deployment, batch.run, settings.queue) as submission,
    ):
        opened = SubmittedRun(submission, batch)
        await opened.open(retry_failed)
        yield opened


async def _complete(opened: SubmittedRun, settings: Settings, report: Report) -> None:
    """With our own workers, or with those that are up for as long as any of them is."""
    async with AsyncExitStack() as stack:
        is_done = len(opened.results) == len(opened.requests)
        others = {} if is_done else await _find_workers(opened, settings)
        if not is_done:
            _refuse_ephemeral(opened, others, settings)
        own = None if is_done or others else await _start_own_workers(stack, opened, settings)
        at_once = _use_deployment(others, opened.batch, settings) if others else None
        await opened.store_archives()

        async def work() -> None:
            if not own:
                discovery = WorkerDiscovery(opened.deployment, settings)
                async with discovery.listening():
                    await discovery.until_none_is_up()
                _refuse_ephemeral(opened, {}, settings)
                tell("no worker is up any more, so this command starts its own")
            await (own or await _start_own_workers(stack, opened, settings)).run()

        with report.showing():
            if is_done:
                return
            async with asyncio.TaskGroup() as group:
                working = group.create_task(work())
                await opened.complete(report.add, at_once, report.findings)
                if own and not opened.pause:
                    await own.settle()
                working.cancel()


def _is_ephemeral(batch: RequestBatch) -> bool:
    return any(request.mode == "ephemeral" for request in batch.requests)


def _refuse_ephemeral(opened: SubmittedRun, others: dict[str, Heartbeat], settings: Settings) -> None:
    if _is_ephemeral(opened.batch) and "fleet" not in roles_of(others):
        way = "start `megaflow worker fleet`" if settings.bus else "use --bus, or `submit` beside `megaflow up`"
        raise BadInput(f"--mode ephemeral needs a fleet to launch its instances, and this run has none: {way}")


async def _start_own_workers(stack: AsyncExitStack, opened: SubmittedRun, settings: Settings) -> Workers:
    first = opened.batch.requests[0]
    if first.model and not regraded(first) and not settings.gateway_url:
        settings.refuse_model(first.model, first.token_in, first.max_cost is not None)
    if first.task.pushes_image and not regraded(first) and not settings.image_repository:
        raise BadInput("say where sandboxes are pushed, with the setting image_repository")
    own = await stack.enter_async_context(start_workers(opened.deployment, settings))
    if own.host:
        opened.batch.refuse_needs(own.host.kind)
    if not regraded(first):
        await installed(settings, first.agent, first.program)
    return own


def _use_deployment(others: dict[str, Heartbeat], batch: RequestBatch, settings: Settings) -> int | None:
    """Check what the deployment can do, and return how many rollouts to keep out at once."""
    refuse_hosts(settings.sandbox, (request.task for request in batch.requests), others)
    if missing := set(ROLES) - roles_of(others):
        tell(f"waiting for workers that are not up yet: {', '.join(sorted(missing))}")
    if batch.requests[0].model and not regraded(batch.requests[0]) and settings.base_url:
        tell("the gateways that are up look the model up in their own settings, so this base URL is not used")
    return settings.concurrency if "concurrency" in settings.model_fields_set else None


async def _find_workers(opened: SubmittedRun, settings: Settings) -> dict[str, Heartbeat]:
    discovery = WorkerDiscovery(opened.deployment, settings)
    if not await discovery.may_be_up():
        return {}
    async with discovery.listening():
        return await discovery.find(FLEET_ROLES if _is_ephemeral(opened.batch) else ROLES)
