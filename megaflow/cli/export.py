"""`export` writes a run's rollouts out in one format, and says what it left out."""

import json
from collections.abc import Sequence
from contextlib import ExitStack
from pkgutil import resolve_name
from typing import Any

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

FORMATS = {"atif": "Atif", "chat": "Chat", "tokens": "Tokens", "swebench": "SweBench", "csv": "Csv"}
"""Each one's class, in the module of its name."""

ADVICE = {
    Reason.NOT_EXACT: (
        "Text is never tokenised again to stand in for ids: use a model with --engine vllm, sglang or transformers"
    ),
    Reason.NO_PATCH: "Only a task with a repository gives a patch",
}


async def export(
    settings: Settings, run: str, form: str, output: str, stop_reasons: Sequence[str] | None, as_json: bool, **more: Any
) -> int:
    filters = Filters(stop_reasons=stop_reasons or (), **more)
    kind: type[Format[Any]] = resolve_name(f"megaflow.exports.{form}:{FORMATS[form]}")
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
