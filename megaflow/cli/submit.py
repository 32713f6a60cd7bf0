"""`submit` queues tasks for the workers of a deployment, and does not wait for them."""

import asyncio
import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice

from megaflow.cli.terminal import say, tell
from megaflow.client.batches import new_name, orders_of, refuse_nameless_retry
from megaflow.producers.submissions import CHECKED_FIRST, Submission, submission
from megaflow.projections.status import workers
from megaflow.schemas.errors import BadInput
from megaflow.schemas.settings import Settings
from megaflow.wiring.deployment import connect


async def submit(
    settings: Settings, tasks: Sequence[str], push: bool, name: str | None, retry_failed: bool, as_json: bool
) -> int:
    run = new_name() if name is None else name
    orders = orders_of(tasks, run, settings, settings.sandbox, push)
    first = list(islice(orders, CHECKED_FIRST))
    refuse_nameless_retry(retry_failed, name is None)
    async with connect(settings, queues=[settings.queue]) as deployment:
        with submission(deployment, run, settings.queue) as sending:
            await sending.open(first)
            retries = await sending.retries() if retry_failed else []
            with _saying_how_to_go_on(sending):
                await sending.send(first, orders)
                await sending.queue(retries)
            if as_json:
                _say_ids(sending)
            else:
                say(run)
        are_up = await workers(deployment.stream)

    tell(f"{sending.count} rollouts queued" + ("" if are_up else "; they wait until workers are up (megaflow up)"))
    return 0


@contextmanager
def _saying_how_to_go_on(sending: Submission) -> Iterator[None]:
    again = f"run the same command with --name {sending.run}, which sends only the rest"
    try:
        yield
    except asyncio.CancelledError:
        tell(f"stopped, and nothing is cancelled: to go on, {again}")
        raise
    except BadInput as error:
        if not sending.count:
            raise
        raise BadInput(f"{error}. {sending.count} rollouts are queued and will run: mend that and {again}") from error


def _say_ids(sending: Submission) -> None:
    """One JSON object, a piece at a time."""
    print(json.dumps({"run": sending.run, "submitted": sending.count, "rollouts": []}).removesuffix("]}"), end="")
    sys.stdout.writelines(f'{", " if number else ""}"{rollout}"' for number, rollout in enumerate(sending.rollouts()))
    say("]}")
