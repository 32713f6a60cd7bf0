"""The path that an export goes to, which gets the whole of it or stays as it was."""

import os
import re
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from megaflow.exports.atif import is_trial
from megaflow.exports.drafts import draft_folder, put_in_place
from megaflow.schemas.errors import BadInput

OPENING = re.compile(rb'rollout_id,run,|(\[\n)?\{"rollout_id": "\w+", "run": ')
"""Every format that is a file begins with these two fields."""


@contextmanager
def replacing(output: str, is_folder: bool) -> Iterator[Path]:
    """Yield a draft with the same suffix, which takes the path's place if all goes well. A link is followed."""
    if output in ("", "-"):
        raise BadInput("--output must name a file or a folder: an export is not written to standard output")
    try:
        path = Path(os.path.realpath(output))
        _check(output, path, is_folder)
        with draft_folder(path) as scratch:
            draft = scratch / f"draft{Path(output).suffix}"
            yield draft
            _check(output, path, is_folder)
            put_in_place(draft, path)
    except OSError as error:
        raise BadInput(f"cannot write {output}: {error.strerror or error}") from error
    except sqlite3.OperationalError as error:  # As when a scratch file fills the disk.
        raise BadInput(f"cannot write {output}: {error}") from error


def _check(output: str, path: Path, is_folder: bool) -> None:
    if not (Path(output).exists() or path.is_symlink()):
        return
    if not (path.is_dir() if is_folder else path.is_file()):
        raise BadInput(f"{output} is not a {'folder' if is_folder else 'regular file'}, which this format writes")
    if not (_holds_only_trials(path) if is_folder else _is_export(path)):
        raise BadInput(f"{output} holds something other than an earlier export: remove it, or give another path")


def _holds_only_trials(folder: Path) -> bool:
    with os.scandir(folder) as entries:
        return all(is_trial(Path(entry)) for entry in entries)


def _is_export(path: Path) -> bool:
    with path.open("rb") as file:
        opening = file.read(100)
    if not opening.startswith(b"PAR1"):
        return not opening or bool(OPENING.match(opening))

    from megaflow.exports.token_tables import is_token_table  # PyArrow takes a while to load.

    return is_token_table(path)
