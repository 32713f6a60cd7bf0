"""The flags of the commands that limit, stop or remove what was started."""

from typing import Annotated

from typer import Argument, Context, Option, Typer

from megaflow.cli import options as o
from megaflow.cli.commands import call

app = Typer()


@app.command()
def quota(
    context: Context,
    queue: o.Queue = None,
    at_once: Annotated[
        str | None, Option("--concurrency", metavar="N|none", help="The most rollouts at once in the queue.")
    ] = None,
    spend: Annotated[str | None, Option(metavar="DOLLARS|none", help="What the queue may spend in all.")] = None,
    reset_spent: Annotated[bool, Option("--reset-spent", help="Count the queue's spending from 0 again.")] = False,
    total: Annotated[
        str | None, Option("--total-concurrency", metavar="N|none", help="The most rollouts at once in all queues.")
    ] = None,
    model: o.Model = None,
    requests: Annotated[
        str | None, Option("--requests-per-minute", metavar="N|none", help="The model's calls, over all gateways.")
    ] = None,
    tokens: Annotated[
        str | None, Option("--tokens-per-minute", metavar="N|none", help="The model's tokens, over all gateways.")
    ] = None,
    run: Annotated[str | None, Option("--run", metavar="RUN", help="Use the log and the queue of this run.")] = None,
    as_json: o.Json = False,
    home: o.Home = None,
    bus: o.Bus = None,
    verbose: o.Verbose = False,
) -> None:
    """Show quotas and models' rates, or change them while running. 'none' goes back to the workers' settings."""
    call(context, "quota.quota")


@app.command()
def cancel(
    context: Context,
    target: Annotated[str, Argument(metavar="RUN|ROLLOUT", help="A run's name or a rollout's id.")],
    home: o.Home = None,
    bus: o.Bus = None,
    verbose: o.Verbose = False,
) -> None:
    """Cancel a run or one rollout, whether it is running or waiting."""
    call(context, "cancel.cancel")


@app.command()
def dead_letters(
    context: Context,
    ids: Annotated[list[str] | None, Argument(metavar="[ID]...", help="Only these.")] = None,
    resend: Annotated[bool, Option("--resend", help="Send them to their topics again.")] = False,
    as_json: o.Json = False,
    home: o.Home = None,
    bus: o.Bus = None,
    verbose: o.Verbose = False,
) -> None:
    """List the messages that workers could not read, or send them again."""
    call(context, "dead_letters.dead_letters")


@app.command()
def prune(
    context: Context,
    runs: Annotated[list[str] | None, Argument(metavar="[RUN]...", help="Finished runs.")] = None,
    older_than: Annotated[float | None, Option(metavar="DAYS", help="All runs that finished that long ago.")] = None,
    results: Annotated[bool, Option("--results", help="Delete their results and trajectories too.")] = False,
    home: o.Home = None,
    bus: o.Bus = None,
    verbose: o.Verbose = False,
) -> None:
    """Delete the events of finished runs. Exits 1 if one has to stay."""
    call(context, "prune.prune")
