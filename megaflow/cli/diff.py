"""`diff` lists the files that each step of a rollout changed, and shows how one step changed their text."""

import asyncio
import json
import re
import shlex
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from difflib import unified_diff
from textwrap import indent
from typing import Annotated

from typer import Option

from megaflow.cli import options as o
from megaflow.cli.sandbox_copies import find_checkpointed, own_host
from megaflow.cli.terminal import one_line, say, say_json, tell
from megaflow.domain.rollout.file_changes import StepCheckpoints, checkpoints_by_step
from megaflow.infra.blobs import Blobs
from megaflow.infra.checkpoints import NoCheckpoint
from megaflow.infra.checkpoints.recorder import Held, read_files
from megaflow.infra.sandboxes import Sandbox
from megaflow.projections.changed_files import ChangedFile, all_files
from megaflow.schemas.checkpoints import Checkpoint
from megaflow.schemas.errors import BadInput, MegaFlowError
from megaflow.schemas.settings import Settings
from megaflow.schemas.tasks import Environment
from megaflow.wiring.deployment import open_blobs

MOST_TEXTS = 100
MOST_TEXT_BYTES = 2**19
ORIGINALS_SECONDS = 30
NO_FILE = 3


@o.setting_flags("sandbox", "default_image")
async def diff(
    settings: Settings,
    rollout: o.Rollout,
    step: Annotated[int | None, Option(metavar="K", help="Only this step, with the lines that it changed.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON line for each step.")] = False,
) -> int:
    state = await find_checkpointed(settings, rollout, step, first=1)
    steps = checkpoints_by_step(state)
    if steps and not state.checkpoints.history:
        raise BadInput(f"the rollout {state.id} has no checkpoints, so what its steps changed is not known")
    if step:
        steps = {step: steps.get(step) or StepCheckpoints(None, step)}

    async with open_blobs(settings) as blobs:
        for number, found in steps.items():
            try:
                files = await all_files(blobs, found.taken)
                texts = await _text_diffs(settings, blobs, state.request.task.environment, found, files) if step else {}
            except NoCheckpoint as error:
                raise BadInput(f"the checkpoint of step {number} cannot be read: {error}") from error
            if as_json:
                _print_json(number, found, files, texts)
            elif step or files or found.problem:
                _print(number, found, files, texts)
    if not (step or any(it.problem or any(taken.changes for taken in it.taken) for it in steps.values())):
        tell("no step changed a file")
    return 0


def _print(step: int, found: StepCheckpoints, files: Sequence[ChangedFile], texts: Mapping[str, str]) -> None:
    say(f"== step {step}" if found.since == step or not files else f"== steps {found.since} to {step}")
    for path, change in files:
        say(f"{change}  {path if path.isprintable() else json.dumps(path)}")
        if texts.get(path):
            say(indent(texts[path].removesuffix("\n"), "    ", lambda _: True))
    if found.problem or not files:
        say(one_line(f"not known: {found.problem}") if found.problem else "no file changed")


def _print_json(step: int, found: StepCheckpoints, files: Sequence[ChangedFile], texts: Mapping[str, str]) -> None:
    listed = [file._asdict() | {"diff": texts.get(file.path)} for file in files]
    say_json(json.dumps({"step": step, "since": found.since, "files": listed, "problem": found.problem}))


async def _text_diffs(
    settings: Settings, blobs: Blobs, environment: Environment, step: StepCheckpoints, files: Sequence[ChangedFile]
) -> dict[str, str]:
    if not files:
        return {}
    if files[MOST_TEXTS:]:
        tell(f"changed lines are shown for the first {MOST_TEXTS} files only")
    after = await read_files(blobs, step.taken[-1], [file.path for file in files[:MOST_TEXTS]], MOST_TEXT_BYTES)
    after = {file.path: Held.NO_FILE for file in files[:MOST_TEXTS] if file.change == "removed"} | after
    paths = [path for path, content in after.items() if _lines(content) is not None]
    before = await read_files(blobs, step.before, paths, MOST_TEXT_BYTES) if step.before else {}
    if untouched := [path for path in paths if path not in before]:
        try:
            before |= await _originals(settings, environment, step, untouched)
        except (MegaFlowError, NoCheckpoint) as error:
            tell(f"what {len(untouched)} of the files held before this step is not known: {one_line(str(error))}")

    sides = {path: (_lines(before[path]), _lines(after[path])) for path in paths if path in before}
    return {path: _unified(old, new) for path, (old, new) in sides.items() if old is not None and new is not None}


async def _originals(
    settings: Settings, environment: Environment, step: StepCheckpoints, paths: Sequence[str]
) -> dict[str, bytes | Held]:
    """What no checkpoint holds is read in a new sandbox, in which none of the task's code runs."""
    if environment.setup and not step.before:
        raise NoCheckpoint("the task's set-up may have written them")
    like: Checkpoint = step.taken[-1]
    bare = {"sidecars": [], "network": False} | ({"files": None} if step.before else {})
    try:
        async with AsyncExitStack() as stack, asyncio.timeout(ORIGINALS_SECONDS):
            host = await own_host(stack, settings, environment, like)
            sandbox = await host.runtime.open(environment.model_copy(update=bare), host.pack)
            stack.push_async_callback(sandbox.close)
            if sandbox.checkpoint_base != like.base:
                raise NoCheckpoint(f"the rollout ran on {like.base}, and here it would on {sandbox.checkpoint_base}")
            return {path: await _read(sandbox, path) for path in paths}
    except TimeoutError:
        raise NoCheckpoint(f"the task's image did not open within {ORIGINALS_SECONDS} s") from None


async def _read(sandbox: Sandbox, path: str) -> bytes | Held:
    script = f'[[ -e $1 || -L $1 ]] || exit {NO_FILE}; [[ -f $1 && ! -L $1 ]] && head -c {MOST_TEXT_BYTES + 1} -- "$1"'
    read = await sandbox.capture(f"set -- {shlex.quote(path)}; {script}", ORIGINALS_SECONDS, MOST_TEXT_BYTES, "root")
    if read.exit_code == 0 and read.is_whole:
        return read.data
    return Held.NO_FILE if read.exit_code == NO_FILE else Held.OTHER


def _lines(content: bytes | Held) -> list[str] | None:
    """None for what is no text."""
    if isinstance(content, Held):
        return [] if content is Held.NO_FILE else None
    return None if b"\0" in content else re.findall(r"[^\n]*\n|[^\n]+", content.decode(errors="replace"))


def _unified(old: list[str], new: list[str]) -> str:
    hunks = list(unified_diff(old, new))[2:]
    return "".join(line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in hunks)
