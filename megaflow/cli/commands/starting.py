"""The flags of the commands that start a run, or price one before it starts."""

from typing import Annotated

from typer import Argument, Context, Option, Typer

from megaflow.cli import options as o
from megaflow.cli.commands import call

app = Typer()
task_sets = Typer(no_args_is_help=True, rich_markup_mode=None, help="Check tasks, and write out the sound ones.")
app.add_typer(task_sets, name="tasks")


@app.command()
def run(
    context: Context,
    tasks: o.Tasks,
    filters: o.Filters = None,
    slice: o.Slice = None,
    agent: o.Agent = None,
    agent_config: o.AgentConfig = None,
    grading: o.Grading = None,
    model: o.Model = None,
    base_url: o.BaseUrl = None,
    engine: o.Engine = None,
    samples: o.Samples = None,
    concurrency: o.Concurrency = None,
    sandbox: o.Sandbox = None,
    default_image: o.DefaultImage = None,
    max_steps: o.MaxSteps = None,
    action_timeout: o.ActionTimeout = None,
    temperature: o.Temperature = None,
    top_p: o.TopP = None,
    max_tokens: o.MaxTokens = None,
    reasoning_effort: o.ReasoningEffort = None,
    extra_body: o.ExtraBody = None,
    token_in: o.TokenIn = None,
    max_cost: o.MaxCost = None,
    network: o.Network = None,
    push: o.Push = False,
    mode: o.Mode = None,
    name: o.Name = None,
    retry_failed: o.RetryFailed = False,
    queue: o.Queue = None,
    as_json: o.ResultLines = False,
    home: o.Home = None,
    bus: o.Bus = None,
    verbose: o.Verbose = False,
) -> None:
    """Run tasks and wait for their grades.

    Exits 0 when every rollout was graded, 1 when some were not, and 2 on bad input. Ctrl-C cancels nothing: the same
    --name resumes the run.
    """
    call(context, "run.run")


@app.command()
def submit(
    context: Context,
    tasks: o.Tasks,
    filters: o.Filters = None,
    slice: o.Slice = None,
    agent: o.Agent = None,
    agent_config: o.AgentConfig = None,
    grading: o.Grading = None,
    model: o.Model = None,
    samples: o.Samples = None,
    sandbox: o.Sandbox = None,
    max_steps: o.MaxSteps = None,
    action_timeout: o.ActionTimeout = None,
    temperature: o.Temperature = None,
    top_p: o.TopP = None,
    max_tokens: o.MaxTokens = None,
    reasoning_effort: o.ReasoningEffort = None,
    extra_body: o.ExtraBody = None,
    token_in: o.TokenIn = None,
    max_cost: o.MaxCost = None,
    network: o.Network = None,
    push: o.Push = False,
    mode: o.Mode = None,
    name: o.Name = None,
    retry_failed: o.RetryFailed = False,
    queue: o.Queue = None,
    as_json: o.Json = False,
    home: o.Home = None,
    bus: o.Bus = None,
    verbose: o.Verbose = False,
) -> None:
    """Queue tasks for a deployment, and print the run's name."""
    call(context, "submit.submit")


@app.command()
def fork(
    context: Context,
    rollout: o.Rollout,
    step: Annotated[int, Option(metavar="K", help="How many steps to keep, with their actions.")],
    samples: Annotated[int | None, Option("--samples", "-n", metavar="N", help="Ways to go on. Default: 1.")] = None,
    model: o.Model = None,
    base_url: o.BaseUrl = None,
    engine: o.Engine = None,
    concurrency: o.Concurrency = None,
    sandbox: o.Sandbox = None,
    default_image: o.DefaultImage = None,
    max_steps: o.MaxSteps = None,
    action_timeout: o.ActionTimeout = None,
    temperature: o.Temperature = None,
    top_p: o.TopP = None,
    max_tokens: o.MaxTokens = None,
    reasoning_effort: o.ReasoningEffort = None,
    extra_body: o.ExtraBody = None,
    token_in: o.TokenIn = None,
    max_cost: o.MaxCost = None,
    name: o.Name = None,
    retry_failed: o.RetryFailed = False,
    queue: o.Queue = None,
    as_json: o.ResultLines = False,
    home: o.Home = None,
    bus: o.Bus = None,
    verbose: o.Verbose = False,
) -> None:
    """Go on from a step of a rollout, as a new run.

    The model, its sampling and the limits are the rollout's own, unless a flag changes them.
    """
    call(context, "fork.fork")


@app.command()
def regrade(
    context: Context,
    source: Annotated[str, Argument(metavar="RUN|PREDICTIONS", help="A run's name, or a SWE-bench predictions file.")],
    more_tasks: Annotated[list[str] | None, Argument(metavar="TASKS", hidden=True)] = None,
    tasks: Annotated[
        list[str] | None, Option(metavar="TASKS...", help="The predictions' tasks, or mended ones for a run.")
    ] = None,
    filters: o.Filters = None,
    slice: o.Slice = None,
    grading: o.Grading = None,
    concurrency: o.Concurrency = None,
    sandbox: o.Sandbox = None,
    default_image: o.DefaultImage = None,
    name: o.Name = None,
    retry_failed: o.RetryFailed = False,
    queue: o.Queue = None,
    as_json: o.ResultLines = False,
    home: o.Home = None,
    bus: o.Bus = None,
    verbose: o.Verbose = False,
) -> None:
    """Grade a run, or a predictions file, again as a new run. No model is asked.

    A run keeps its own tasks and grading, unless a flag changes them.
    """
    del context.params["more_tasks"]  # An option takes one word, so the others arrive as arguments.
    if more_tasks and not tasks:
        context.fail("give one run or predictions file, and its tasks after --tasks")
    context.params["tasks"] = [*(tasks or ()), *(more_tasks or ())]
    call(context, "regrade.regrade")


@task_sets.command()
def check(
    context: Context,
    tasks: o.Tasks,
    filters: o.Filters = None,
    slice: o.Slice = None,
    samples: Annotated[
        int | None, Option("--samples", "-n", metavar="N", help="Rollouts of oracle, and of nop. Default: 3.")
    ] = None,
    output: Annotated[
        str | None,
        Option("--output", "-o", metavar="PATH", help="For the sound tasks: a .jsonl file, or for Harbor's a folder."),
    ] = None,
    grading: o.Grading = None,
    concurrency: o.Concurrency = None,
    sandbox: o.Sandbox = None,
    default_image: o.DefaultImage = None,
    action_timeout: o.ActionTimeout = None,
    name: o.Name = None,
    retry_failed: o.RetryFailed = False,
    queue: o.Queue = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON line for each task.")] = False,
    home: o.Home = None,
    bus: o.Bus = None,
    verbose: o.Verbose = False,
) -> None:
    """Say whether each task is sound, unsolvable, trivially passing, flaky or unbuildable.

    Exits 0 when every task is sound, 1 when some are not, and 2 on bad input. The same --name resumes the check.
    """
    call(context, "check.check")


@app.command()
def train(
    context: Context,
    path: Annotated[str, Argument(metavar="CONFIG.toml", help="The model, the tasks and the recipe.")],
    ranks: Annotated[
        int | None, Option(metavar="N", min=1, max=64, help="Start torchrun with this many processes.")
    ] = None,
    home: o.Home = None,
    bus: o.Bus = None,
    verbose: o.Verbose = False,
) -> None:
    """Train a model with GSPO. The same command resumes from the last checkpoint."""
    call(context, "train.train")


@app.command()
def simulate(
    context: Context,
    tasks: Annotated[int, Option(metavar="N", help="How many rollouts, counting every sample.")] = 2000,
    concurrency: Annotated[int | None, Option(metavar="N", help="The most at once. Default: all.")] = None,
    inputs: Annotated[str | None, Option(metavar="FILE", help="Your workload, in TOML. Default: the paper's.")] = None,
    spot: Annotated[bool, Option("--spot", help="Add a line for spot instances.")] = False,
    plot: Annotated[str | None, Option(metavar="FILE.svg", help="Draw the comparison, from 1 task to 10,000.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON line for each policy.")] = False,
    verbose: o.Verbose = False,
) -> None:
    """Estimate a run's cost and time on a virtual clock. Nothing is rented."""
    call(context, "simulate.simulate")
