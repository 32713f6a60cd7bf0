"""`export` writes a run's rollouts out in one format, and says what it left out."""

import json
from contextlib import ExitStack
from pkgutil import resolve_name
from typing import Annotated, Any, Literal

from typer import Argument, Option

from megaflow.cli import options as o
from megaflow.cli.lookup import find
from megaflow.cli.terminal import say, say_json
from megaflow.exports import Counts, Format
from megaflow.exports.candidates import Reason
from megaflow.exports.destination import replacing
from megaflow.exports.filters import Filters
from megaflow.exports.selection import ExportSelection
from megaflow.schemas.errors import BadInput
from megaflow.schemas.settings import Settings
from megaflow.wiring.monitor import caught_up

FormatName = Literal["atif", "chat", "tokens", "swebench", "csv"]
"""Each is a module of `exports`, with a class such as `AtifFormat`."""
FORMATS_HELP = (
    "atif: a folder of Harbor trials. chat: conversations, as JSON Lines. tokens: training samples, as Parquet. "
    "swebench: predictions. csv: a row for each rollout."
)

ADVICE = {
    Reason.NOT_EXACT: (
        "Text is never tokenised again to stand in for ids: use a model with --engine vllm, sglang or transformers"
    ),
    Reason.NO_PATCH: "Only a task with a repository gives a patch",
}


async def export(
    settings: Settings,
    run: Annotated[str, Argument(metavar="RUN", help="The run's name.")],
    form: Annotated[FormatName, Option("--format", metavar="FORMAT", help=FORMATS_HELP)],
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
) -> int:
    filters = Filters(min_reward, max_reward, stop_reasons or (), most_steps, most_tokens, samples_per_task)
    kind: type[Format[Any]] = resolve_name(f"megaflow.exports.{form}:{form.capitalize()}Format")
    if kind.first_sample_only and filters.samples_per_task not in (None, 1):
        raise BadInput(f"--samples-per-task must be 1 for --format {form}, whose harness takes one prediction a task")

    async with caught_up(settings, (await find(settings, run, runs=True)).log) as monitor:
        writer = kind(monitor, run)
        selection = ExportSelection(writer, filters)
        with replacing(output, kind.is_folder) as draft, ExitStack() as stack:
            await writer.open(draft, stack)
            await selection.write()
            written, left_out = selection.written, {it: n for it in Reason if (n := selection.left_out[it])}
            if not written:
                why = f"the run {run!r} has nothing to export: {'; '.join(_phrases(left_out))}"
                raise BadInput(". ".join([why, *(ADVICE[it] for it in left_out if it in ADVICE)]))

    if as_json:
        reasons = {reason.name.lower(): count for reason, count in left_out.items()}
        summary = {"path": output, "rollouts": written, "left_out": reasons}
        say_json(json.dumps(summary | writer.totals(written, left_out)))
    else:
        say("; ".join([f"{output}: {writer.describe(written)}", *_phrases(left_out)]))
    return 0


def _phrases(left_out: Counts) -> list[str]:
    return [f"{count} left out {reason.value}" for reason, count in left_out.items()]
