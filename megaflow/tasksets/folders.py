"""Reads what a task's folder holds, without ever leaving the task."""

import codecs
import os
import stat
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

from megaflow.schemas.errors import BadInput
from megaflow.tasksets.bundles import FileEntry

# pip compiles the packaged examples as it installs them, and that must not change the tasks.
NEVER_BUNDLED = {"__pycache__", ".DS_Store"}

MAX_SCRIPT_BYTES = 16 * 2**20
"""A larger .sh file is data, and is left as it is."""


def child(folder: Path, name: str) -> Path | None:
    """The entry of that name in any letter case, as on the file systems where many tasks are written."""
    if os.path.lexists(folder / name):
        return folder / name
    matches = [entry for entry in folder.iterdir() if entry.name.lower() == name.lower()] if folder.is_dir() else []
    return min(matches, default=None)


def resolve_inside(path: Path, task: Path) -> Path:
    target = Path(os.path.realpath(path))
    if not target.is_relative_to(task.resolve()):
        raise BadInput(f"{path}: this link leaves the task's folder; copy what it points to instead")
    return target


def text(path: Path, task: Path, limit: int) -> str:
    if not resolve_inside(path, task).is_file():
        raise BadInput(f"{path}: must be a file")
    if path.stat().st_size > limit:
        raise BadInput(f"{path}: over the limit of {limit >> 10} KiB")
    try:
        content = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise BadInput(f"{path}: not UTF-8 text; save it as UTF-8") from error
    if "\0" in content:
        raise BadInput(f"{path}: not UTF-8 text, for it holds NUL bytes; save it as UTF-8")
    return content


def runnable(entry: FileEntry) -> FileEntry:
    """Undo what a Windows editor does to a shell script, which bash would take as part of its commands."""
    if not entry.name.lower().endswith(".sh") or entry.content is None or entry.size > MAX_SCRIPT_BYTES:
        return entry
    script = entry.read()
    clean = script.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")
    return entry if clean == script or b"\0" in script else replace(entry, content=clean)


def overlaid(below: Sequence[FileEntry], above: Sequence[FileEntry]) -> list[FileEntry]:
    return list({entry.name: entry for entry in (*below, *above)}.values())


def entries(folder: Path, task: Path, ignores: Callable[[PurePosixPath], bool] | None = None) -> list[FileEntry]:
    """A link within `folder` stays a link. One to another part of the task is replaced by what it points to."""
    root = resolve_inside(folder, task)
    if not root.is_dir():
        raise BadInput(f"{folder}: must be a folder")
    return list(_walk(folder, PurePosixPath(), (root,), task, ignores or (lambda _: False)))


def _walk(
    folder: Path, prefix: PurePosixPath, above: tuple[Path, ...], task: Path, ignores: Callable[[PurePosixPath], bool]
) -> Iterator[FileEntry]:
    root = above[0]
    for path in sorted(path for path in folder.iterdir() if path.name not in NEVER_BUNDLED):
        name = prefix / path.name
        if ignores(name) and (path.is_symlink() or not path.is_dir()):  # A folder may hold an exception.
            continue
        target = resolve_inside(path, task) if path.is_symlink() else above[-1] / path.name
        if path.is_symlink() and target.is_relative_to(root):
            yield FileEntry(str(name), link=os.path.relpath(target, root / prefix))
        elif not path.is_dir():
            yield _file(path, str(name))
        elif target in above:
            raise BadInput(f"{path}: links lead back to this folder without end")
        elif inside := list(_walk(path, name, (*above, target), task, ignores)):
            yield from inside
        elif not ignores(name):
            yield FileEntry(str(name))


def _file(path: Path, name: str) -> FileEntry:
    mode = path.stat().st_mode
    if not stat.S_ISREG(mode):
        raise BadInput(f"{path}: a task holds only files, folders and links")
    return FileEntry(name, path.absolute(), executable=bool(mode & stat.S_IXUSR))
