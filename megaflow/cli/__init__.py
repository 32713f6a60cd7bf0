"""The command line: `commands` has the flags, and `launch` calls the module that does each command's work."""

from typing import Annotated

import typer
from typer import Option

from megaflow import __version__
from megaflow.cli.commands import admin, reading, serving, starting

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for commands in (starting, reading, admin, serving):
    app.add_typer(commands.app)


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"megaflow {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Run coding agents at scale. Each step is an event, so any worker can continue any rollout."""
