"""A hidden folder beside an output, in which it is written before it takes its place."""

import fcntl
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

PREFIX = ".megaflow-draft-"
EARLIER = "earlier"
UNLOCKED_SECONDS = 60
"""How long a new folder may go without its lock."""
CLEAN_UP = f'read _; if [ -e "$1/{EARLIER}" ] && [ ! -e "$2" ]; then mv -- "$1/{EARLIER}" "$2"; fi; rm -rf -- "$1"'


@contextmanager
def draft_folder(output: Path) -> Iterator[Path]:
    """A second process removes it when its input closes, so it goes even if this one is killed."""
    output.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned(output.parent)
    folder = Path(tempfile.mkdtemp(prefix=PREFIX, dir=output.parent))
    command = ["/bin/sh", "-c", CLEAN_UP, "sh", str(folder), str(output)]
    with _locked(folder), subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True):
        yield folder


def put_in_place(draft: Path, output: Path) -> None:
    """One rename cannot replace a folder that has files in it. If the second fails, the clean-up undoes the first."""
    if output.is_dir():
        output.rename(draft.with_name(EARLIER))
    draft.replace(output)


def _remove_abandoned(parent: Path) -> None:
    """Those whose clean-up died too, as in a power cut."""
    for folder in parent.glob(f"{PREFIX}*"):
        with suppress(OSError):
            if time.time() - folder.stat().st_mtime > UNLOCKED_SECONDS:
                with _locked(folder) as is_ours:
                    if is_ours:
                        shutil.rmtree(folder)


@contextmanager
def _locked(folder: Path) -> Iterator[bool]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_ours = True
        except OSError:  # Another process has it, or the file system has no locks.
            is_ours = False
        yield is_ours
    finally:
        os.close(descriptor)
