"""The flags of the commands that read runs, and change nothing."""

from enum import StrEnum
from typing import Annotated

from typer import Argument, Context, Option, Typer

from megaflow.cli import options as o
from megaflow.cli.commands import call

app = Typer()

FORMATS = (
    "atif: a folder of Harbor trials. chat: conversations, as JSON Lines. tokens: training samples, as Parquet. "
    "swebench: predictions. csv: a row for each rollout."
)


class FormatName(StrEnum):
    atif = "atif"
    chat = "chat"
    tokens = "tokens"
    swebench = "swebench"
    csv = "csv"


@app.command()
def dashboard(
    context: Context,
    address: o.Address = "127.0.0.1",
    port: Annotated[int, Option(metavar="N", min=0, max=65535, help="With 0, the system picks one.")] = 8780,
    home: o.Home = None,
    bus: o.Bus = None,
    verbose: o.Verbose = False,
) -> None:
    """Serve live pages of runs, rollouts, queues and hosts.

    Any address but loopback needs MEGAFLOW_DASHBOARD_TOKEN.
    """
    call(context, "dashboard.dashboard")


@app.command()
def status(
    context: Context,
    run: Annotated[str | None, Argument(metavar="[RUN]", help="Only this run.")] = None,
    timed: Annotated[bool, Option("--time", help="Say where the time goes. The first call reads every step.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print one JSON line for each run.")] = False,
    home: o.Home = None,
    bus: o.Bus = None,
    verbose: o.Verbose = False,
) -> None:
    """Show how each run stands, and which workers are up."""
    call(context, "status.status")


@app.command()
def report(
    context: Context,
    run: Annotated[str, Argument(metavar="RUN", help="The run's name.")],
    other: Annotated[
        str | None, Argument(metavar="OTHER", help="A run to compare with it, on the tasks that they share.")
    ] = None,
    ks: Annotated[
        list[int] | None,
        Option(
            "-k",
            metavar="K",
            min=1,
            max=10**9,
            help="Give pass@K, where a pass is a reward of at least 1. May be repeated. "
            "Default: 1, 2, 4 and so on, and all samples.",
        ),
    ] = None,
    as_json: o.Json = False,
    home: o.Home = None,
    bus: o.Bus = None,
    verbose: o.Verbose = False,
) -> None:
    """Give a run's mean reward and pass@k with confidence intervals, or compare two runs."""
    call(context, "scores.report")


@app.command()
def cost(
    context: Context,
    run: Annotated[str | None, Argument(metavar="[RUN]", help="This run, with each of its rollouts.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print each line as JSON.")] = False,
    home: o.Home = None,
    bus: o.Bus = None,
    verbose: o.Verbose = False,
) -> None:
    """Show what runs cost in tokens, instance time and idle time."""
    call(context, "cost.cost")


@app.command()
def show(
    context: Context,
    rollout: o.Rollout,
    as_json: Annotated[bool, Option("--json", help="Print its ATIF trajectory so far.")] = False,
    home: o.Home = None,
    bus: o.Bus = None,
    verbose: o.Verbose = False,
) -> None:
    """Print a rollout for a person to read, even while it runs."""
    call(context, "show.show")


@app.command()
def events(
    context: Context,
    run: Annotated[str | None, Option("--run", metavar="RUN", help="Only this run's, and its rollouts'.")] = None,
    rollout: Annotated[str | None, Option(metavar="ID", help="Only this rollout's.")] = None,
    types: Annotated[
        list[str] | None,
        Option("--type", metavar="TYPE", help="Only this type, or a family such as 'model.*'. May be repeated."),
    ] = None,
    since: Annotated[
        str | None,
        Option(metavar="TIME", help="From an age such as 10m, or a time in RFC 3339. With no offset, that is UTC."),
    ] = None,
    until: Annotated[str | None, Option(metavar="TIME", help="Before this age or time, when --follow ends.")] = None,
    follow: Annotated[bool, Option("--follow", "-f", help="Go on printing new ones.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print each as one JSON line.")] = False,
    home: o.Home = None,
    bus: o.Bus = None,
    verbose: o.Verbose = False,
) -> None:
    """Print the events on the bus, with their times in UTC."""
    call(context, "events.events")


@app.command()
def replay(
    context: Context,
    target: Annotated[str, Argument(metavar="RUN|ROLLOUT|FILE", help="What to replay. A file is one of events.")],
    rollout: Annotated[str | None, Option(metavar="ID", help="Only this rollout of the run or the file.")] = None,
    output: Annotated[str | None, Option("--output", "-o", metavar="DIR", help="Write what is rebuilt here.")] = None,
    save: Annotated[str | None, Option(metavar="FILE", help="Save the events, to replay them anywhere.")] = None,
    step: Annotated[int | None, Option(metavar="K", help="Stop after this step and print the state.")] = None,
    execute: Annotated[bool, Option("--execute", help="Run the actions again here, and show what differs.")] = False,
    sandbox: o.Sandbox = None,
    default_image: o.DefaultImage = None,
    as_json: o.Json = False,
    home: o.Home = None,
    bus: o.Bus = None,
    verbose: o.Verbose = False,
) -> None:
    """Rebuild results and trajectories from events alone. Exits 1 if anything differs."""
    call(context, "replay.replay")


@app.command()
def export(
    context: Context,
    run: Annotated[str, Argument(metavar="RUN", help="The run's name.")],
    form: Annotated[FormatName, Option("--format", metavar="FORMAT", help=FORMATS)],
    output: Annotated[str, Option("--output", "-o", metavar="PATH", help="It may replace only an earlier export.")],
    min_reward: Annotated[float | None, Option(metavar="X", help="Keep rewards of at least this.")] = None,
    max_reward: Annotated[float | None, Option(metavar="X", help="Keep rewards of at most this.")] = None,
    stop_reasons: Annotated[
        list[str] | None, Option("--stop-reason", metavar="REASON", help="Keep those that stopped so. Repeatable.")
    ] = None,
    most_steps: Annotated[
        int | None, Option("--max-steps", metavar="N", min=0, help="Keep those of at most this many steps.")
    ] = None,
    most_tokens: Annotated[
        int | None,
        Option("--max-tokens", metavar="N", min=1, help="Keep those whose longest prompt with its reply fits in this."),
    ] = None,
    samples_per_task: Annotated[
        int | None, Option(metavar="N", min=1, help="Keep each task's first N that pass, by group and sample number.")
    ] = None,
    as_json: o.Json = False,
    home: o.Home = None,
    bus: o.Bus = None,
    verbose: o.Verbose = False,
) -> None:
    """Write a run's rollouts out, for training or for other tools."""
    call(context, "export.export")
