"""The command line: the list of commands. Each is a function of this package, whose parameters are its flags."""

from typing import Annotated, Any

import typer
from typer import Option
from typer.core import TyperCommand, TyperGroup

from megaflow import __version__

COMMANDS = {
    "run.run": "Run tasks and wait for their grades.\n\n"
    "Exits 0 when every rollout was graded, 1 when some were not, and 2 on bad input. "
    "Ctrl-C cancels nothing: the same --name resumes the run.",
    "submit.submit": "Queue tasks for a deployment, and print the run's name.",
    "fork.fork": "Go on from a step of a rollout, as a new run.\n\n"
    "The model, its sampling and the limits are the rollout's own, unless a flag changes them.",
    "regrade.regrade": "Grade a run, or a predictions file, again as a new run. No model is asked.\n\n"
    "A run keeps its own tasks and grading, unless a flag changes them.",
    "train.train": "Train a model with GSPO. The same command resumes from the last checkpoint.",
    "simulate.simulate": "Estimate a run's cost and time on a virtual clock. Nothing is rented.",
    "dashboard.dashboard": "Serve live pages of runs, rollouts, queues and hosts.\n\n"
    "Any address but loopback needs MEGAFLOW_DASHBOARD_TOKEN.",
    "status.status": "Show how each run stands, and which workers are up.",
    "scores.report": "Give a run's mean reward and pass@k with confidence intervals, or compare two runs.",
    "cost.cost": "Show what runs cost in tokens, instance time and idle time.",
    "show.show": "Print a rollout for a person to read, even while it runs.",
    "diff.diff": "List the files that each step of a rollout changed, or show how one step changed their lines.",
    "shell.shell": "Open a terminal in a copy of a rollout's sandbox, as it was after a step.\n\n"
    "If standard input is no terminal, it is run there as one command.",
    "events.events": "Print the events on the bus, with their times in UTC.",
    "replay.replay": "Rebuild results and trajectories from events alone. Exits 1 if anything differs.",
    "export.export": "Write a run's rollouts out, for training or for other tools.",
    "quota.quota": "Show quotas and models' rates, or change them while running. "
    "'none' goes back to the workers' settings.",
    "cancel.cancel": "Cancel a run or one rollout, whether it is running or waiting.",
    "dead_letters.dead_letters": "List the messages that workers could not read, or send them again.",
    "prune.prune": "Delete the events and checkpoints of finished runs. Exits 1 if one has to stay.",
    "serve.up": "Run every worker, in one process. With a fleet in the settings, that takes the host's place.",
    "serve.worker": "Run one worker. SIGTERM drains it.",
    "engine.engine": "Serve a model with token ids and weight updates turned on.",
    "weights.weights": "Publish new weights, and wait until they serve. Exits 1 if they are refused.",
    "install.install": "Install scaffolds on this machine now. Otherwise a host does it for their first rollout.",
    "firewall.firewall": "Print the script, for root to run, that keeps a host's sandboxes "
    "from the bus and the private network.",
    "doctor.doctor": "Check the bus, the blob store, the sandboxes, the cloud and the model.",
}
"""Each command's help, by its module and function."""
TASK_COMMANDS = {
    "check.check": "Say whether each task is sound, unsolvable, trivially passing, flaky or unbuildable.\n\n"
    "Exits 0 when every task is sound, 1 when some are not, and 2 on bad input. "
    "The same --name resumes the check.",
}
IMAGE_COMMANDS = {
    "images.list_": "Show the images that the blob store and this host hold, and what sharing their files saves.\n\n"
    "`megaflow images` alone does this.",
    "images.prepare": "Convert the images of tasks, and build their Dockerfiles, ahead of a run. "
    "Exits 1 if one cannot be had.",
    "images.import_": "Add an image from an archive to the blob store.",
}


class ImagesGroup(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        is_bare = not args or (args[0].startswith("-") and args[0] not in ctx.help_option_names)
        return super().parse_args(ctx, ["list", *args] if is_bare else args)


class LazyCommand(TyperCommand):
    """Its module is imported only once it is chosen, so that `megaflow --help` is instant."""

    def load(self) -> Any:
        """The command itself, with its flags."""
        from megaflow.cli.launch import command_of

        assert self.callback
        return command_of(self.callback(), self.help)

    def make_context(self, *args: Any, **kwargs: Any) -> Any:
        return self.load().make_context(*args, **kwargs)


def _group(commands: dict[str, str], **options: Any) -> typer.Typer:
    def add(target: str) -> None:
        name = target.partition(".")[2].rstrip("_").replace("_", "-")
        group.command(name, cls=LazyCommand, help=commands[target])(lambda: target)

    group = typer.Typer(no_args_is_help=True, rich_markup_mode=None, **options)
    for target in commands:
        add(target)
    return group


app = _group(
    COMMANDS,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.add_typer(_group(TASK_COMMANDS, help="Check tasks, and write out the sound ones."), name="tasks")
app.add_typer(_group(IMAGE_COMMANDS, cls=ImagesGroup, help="List and prepare local sandboxes' images."), name="images")


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"megaflow {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Run coding agents at scale. Each step is an event, so any worker can continue any rollout."""
