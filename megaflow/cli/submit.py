"""`submit` queues tasks for the workers of a deployment, and does not wait for them."""

import asyncio
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice

from megaflow.cli import options as o
from megaflow.cli.terminal import say, tell
from megaflow.client.batches import new_name, orders_of, refuse_nameless_retry
from megaflow.producers.submissions import CHECKED_FIRST, Submission, open_submission
from megaflow.projections.status import workers
from megaflow.schemas.errors import BadInput
from megaflow.schemas.settings import Settings
from megaflow.wiring.deployment import connect


@o.setting_flags(*o.SELECTION, *o.AGENT, "model", "samples", "sandbox", *o.STEPS, "network", "mode", "queue")
async def submit(
    settings: Settings,
    tasks: o.Tasks,
    push: o.Push = False,
    name: o.Name = None,
    retry_failed: o.RetryFailed = False,
    as_json: o.Json = False,
) -> int:
    run = new_name() if name is None else name
    orders = orders_of(tasks, run, settings, settings.sandbox, push)
    first = list(islice(orders, CHECKED_FIRST))
    refuse_nameless_retry(retry_failed, name is None)
    async with connect(settings, queues=[settings.queue]) as deployment:
        async with open_submission(deployment, run, settings.queue) as submission:
            await submission.read_earlier_starts([first[0].request])
            await submission.refuse_changes(first)
            if any(submission.rollouts()):
                await submission.resume()
            retries = await submission.retries(await submission.failures()) if retry_failed else {}
            with _saying_how_to_go_on(submission):
                await submission.send_tasks(first, orders)
                await submission.send(retries.values())
            if as_json:
                _say_ids(submission)
            else:
                say(run)
        are_up = await workers(deployment.stream)

    tell(f"{submission.count} rollouts queued" + ("" if are_up else "; they wait until workers are up (megaflow up)"))
    return 0


@contextmanager
def _saying_how_to_go_on(submission: Submission) -> Iterator[None]:
    again = f"run the same command with --name {submission.run}, which sends only the rest"
    try:
        yield
    except asyncio.CancelledError:
        tell(f"stopped, and nothing is cancelled: to go on, {again}")
        raise
    except BadInput as error:
        if not submission.count:
            raise
        raise BadInput(
            f"{error}. {submission.count} rollouts are queued and will run: mend that and {again}"
        ) from error


def _say_ids(submission: Submission) -> None:
    """One JSON object, a piece at a time."""
    print(json.dumps({"run": submission.run, "submitted": submission.count, "rollouts": []}).removesuffix("]}"), end="")
    sys.stdout.writelines(f'{", " if number else ""}"{it}"' for number, it in enumerate(submission.rollouts()))
    say("]}")
