"""`prune` chooses the finished runs to delete, and says which had to stay."""

import asyncio
import shutil
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from megaflow.cli.lookup import pruned, unknown
from megaflow.cli.terminal import say, tell
from megaflow.consumers.model.checkpoint_copies import folder_of
from megaflow.consumers.weight_events import WeightHistories
from megaflow.producers import pruning
from megaflow.projections.index_file import delete_index
from megaflow.schemas.errors import BadInput, MegaFlowError
from megaflow.schemas.settings import Settings
from megaflow.wiring.deployment import Deployment, connect, delete_log, every_log, open_blobs, shared_log
from megaflow.wiring.monitor import index_folder

MAX_DAYS = 36_500


async def prune(
    settings: Settings,
    runs: Annotated[list[str] | None, Argument(metavar="[RUN]...", help="Finished runs.")] = None,
    older_than: Annotated[float | None, Option(metavar="DAYS", help="All runs that finished that long ago.")] = None,
    results: Annotated[bool, Option("--results", help="Delete their results and trajectories too.")] = False,
) -> int:
    if bool(runs) == (older_than is not None):
        raise BadInput("name the runs to prune, or give --older-than DAYS")
    if older_than is not None and not 0 <= older_than <= MAX_DAYS:
        raise BadInput(f"--older-than must be from 0 to {MAX_DAYS} days")
    horizon = (datetime.now(UTC) - timedelta(days=older_than or 0)).isoformat()

    surveys = {}
    for log in every_log(settings):
        async with connect(settings, log) as deployment:
            surveys[log] = await pruning.survey(deployment)
    known = [run for survey in surveys.values() for run in survey.rollouts]
    ended = {run: time for survey in surveys.values() for run, time in survey.ended.items()}
    already = await pruned(settings, set(runs or ()) - set(known))
    for run in set(runs or ()) - already:
        if run not in known:
            raise unknown(settings, "run", run, known)
        if run not in ended:
            raise BadInput(f"the run {run!r} is not finished: let it finish, or cancel it")

    async with open_blobs(settings) as blobs:
        for run in already:
            await pruning.retire(blobs, run, results)
    _report(already, results)
    wanted = set(runs) - already if runs else {run for run, time in ended.items() if time < horizon}
    for log, survey in surveys.items():
        is_shared = log in (None, shared_log(settings))
        # A pruning that was killed may have left records of runs that the log no longer knows.
        if (chosen := wanted & survey.ended.keys()) or (is_shared and (already or not runs)):
            wanted -= await _prune_log(settings, None if is_shared else log, chosen, results)
    return 1 if wanted else 0


def _report(runs: set[str], results: bool) -> None:
    for run in sorted(runs):
        say(f"pruned {run}" + (", with its results" if results else ""))


async def _prune_log(settings: Settings, own_log: Path | None, chosen: set[str], results: bool) -> set[str]:
    try:
        async with connect(settings, own_log, alone=bool(own_log)) as deployment:
            survey = await pruning.survey(deployment)  # Again, now that no `run` can add to its own log.
            gone = chosen & survey.ended.keys()
            if not own_log:
                gone = await pruning.prune_shared_log(deployment, survey, gone, results)
            elif gone:
                identity = deployment.stream.bus.identity
                for run in gone:
                    await pruning.retire(deployment.blobs, run, results)
                await pruning.delete_blobs_of_log(deployment, survey)
                await _delete_weights(settings, deployment)
                delete_index(index_folder(settings), identity)
                delete_log(own_log)  # Last, since a repeat finds all the rest through it.
    except MegaFlowError as error:
        tell(f"kept {', '.join(sorted(chosen)) or 'the shared log as it was'}: {error}")
        return set()

    _report(gone, results)
    for run in sorted(chosen - gone):
        tell(f"kept {run}: a run that stays is ahead of it in a queue, or it still holds a slot")
    return gone


async def _delete_weights(settings: Settings, deployment: Deployment) -> None:
    """The gateway's copy of what was last published to this log."""
    histories, root = WeightHistories(deployment.stream), settings.weights_dir or settings.home / "weights"
    await histories.catch_up()
    for model in histories:
        await asyncio.to_thread(shutil.rmtree, folder_of(root, deployment.stream.bus.identity, model), True)
