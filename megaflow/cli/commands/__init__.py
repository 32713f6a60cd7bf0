"""These modules only parse: each command's code is imported when it is called, so --help is instant."""

import typer


def call(context: typer.Context, command: str) -> None:
    from megaflow.cli.launch import launch

    raise typer.Exit(launch(command, dict(context.params)))
