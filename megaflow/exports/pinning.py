"""Writes checked tasks out in the form that they came in, each pinned to the image that it was checked on."""

import json
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from megaflow import tasksets
from megaflow.domain.grading.task_checks import Verdict
from megaflow.exports.drafts import draft_folder, put_in_place
from megaflow.schemas.errors import BadInput
from megaflow.schemas.rollouts import digest
from megaflow.tasksets import Loaded
from megaflow.tasksets.folders import child

ROW_SUFFIXES = (".jsonl", ".ndjson")
IMAGE_COLUMNS = ("image", "docker_image", "image_name")
MARK = "# Written by `megaflow tasks check`.\n"

ENVIRONMENT = re.compile(r"^[ \t]*\[[ \t]*environment[ \t]*\].*\n((?:(?![ \t]*\[[ \t\[]*[A-Za-z]).*\n)*)", re.I | re.M)
IMAGE_LINE = re.compile(r"^[ \t]*docker_image[ \t]*=.*\n", re.I | re.M)

Checked = tuple[Loaded, Verdict]


def refuse_output(path: Path, tasks: Sequence[Loaded]) -> None:
    """Before the check, which may take hours."""
    are_rows = {loaded.row is not None for loaded in tasks}
    if len(are_rows) > 1:
        raise BadInput("-o takes either rows or Harbor tasks: check the two apart")
    if are_rows == {True} and (path.suffix.lower() not in ROW_SUFFIXES or path.is_dir()):
        raise BadInput(f"-o {path}: rows are written as JSON Lines, so name a .jsonl file")
    if are_rows == {False} and (path.suffix.lower() in (*ROW_SUFFIXES, ".json") or path.is_file()):
        raise BadInput(f"-o {path}: Harbor tasks are written as folders, so name a folder")

    for source in {Path(re.sub(r":( row )?\d+$", "", loaded.source)) for loaded in tasks}:
        if source.resolve().is_relative_to(path.resolve()) or path.resolve().is_relative_to(source.resolve()):
            raise BadInput(f"-o {path} would change {source}, which is being checked")
    with _draft_of(path):
        if path.is_dir() and not all(map(_is_ours, path.iterdir())):
            raise BadInput(f"-o {path} holds more than an earlier check's tasks: name a new folder")


def write(path: Path, sound: Sequence[Checked]) -> dict[str, str | None]:
    """Replace an earlier check's output. Returns the image that each task is pinned to."""
    with _draft_of(path) as draft:
        if path.suffix.lower() in ROW_SUFFIXES:
            pins = _write_rows(draft, sound)
        else:
            draft.mkdir()
            pins = {loaded.name: _write_folder(draft, loaded, verdict) for loaded, verdict in sound}
        put_in_place(draft, path.resolve())
    return pins


@contextmanager
def _draft_of(path: Path) -> Iterator[Path]:
    try:
        with draft_folder(path.resolve()) as folder:
            yield folder / f"draft{path.suffix}"
    except OSError as error:
        raise BadInput(f"cannot write {path}: {error.strerror or error}") from error


def _is_ours(folder: Path) -> bool:
    config = child(folder, "task.toml")
    return bool(config and config.read_bytes().startswith(MARK.encode()))


def _pin(loaded: Loaded, image: str | None, place: Path, write: Callable[[str | None], object]) -> str | None:
    """A pin stays only if the task reads back with that image, and with the rest of its environment as it was.

    A task that names no image runs on any host, and a pin would take that away.
    """
    environment = loaded.task.environment
    if image and (environment.image or environment.build):
        write(image)
        with suppress(BadInput):
            (pinned,) = tasksets.load([str(place)])
            if pinned.task.environment == environment.model_copy(update={"image": image, "build": None}):
                return image
    write(None)
    return None


def _write_rows(path: Path, sound: Sequence[Checked]) -> dict[str, str | None]:
    pins, one_row = {}, path.with_stem("row")
    with path.open("w") as file:
        for loaded, verdict in sound:
            pins[verdict.task] = _pin(loaded, verdict.image, one_row, partial(_write_row, one_row, loaded, verdict))
            file.write(one_row.read_text())
    return pins


def _write_row(path: Path, loaded: Loaded, verdict: Verdict, image: str | None) -> None:
    row = dict(loaded.row or {})
    spellings = {name.strip().lower(): name for name in row}
    if image:
        row |= dict.fromkeys([spellings[it] for it in IMAGE_COLUMNS if it in spellings] or ["image"], image)
    if verdict.derived:
        for column in ("fail_to_pass", "pass_to_pass"):
            row[spellings.get(column, column.upper())] = getattr(verdict.derived, column)
    path.write_text(json.dumps(row, default=str) + "\n")


def _write_folder(output: Path, loaded: Loaded, verdict: Verdict) -> str | None:
    """A task that does not name itself is named by its folder, so that name is kept."""
    source = Path(loaded.source).resolve()
    is_named_by_folder = source.name == loaded.name
    target = output / (source.name if is_named_by_folder else f"{source.name}-{digest(loaded.name)[:8]}")
    shutil.copytree(source, target, symlinks=True)

    config = child(target, "task.toml") or target / "task.toml"
    toml = MARK + config.read_text(encoding="utf-8-sig").removeprefix(MARK).rstrip() + "\n"
    config.unlink()  # It may be a link, or read-only.
    return _pin(loaded, verdict.image, target, lambda image: config.write_bytes(_with_image(toml, image).encode()))


def _with_image(toml: str, image: str | None) -> str:
    """As text, so that its comments stay."""
    if image is None:
        return toml
    heading = f"[environment]\ndocker_image = {json.dumps(image)}\n"
    pinned, count = ENVIRONMENT.subn(lambda found: heading + IMAGE_LINE.sub("", found[1]), toml, count=1)
    return pinned if count else toml + heading
