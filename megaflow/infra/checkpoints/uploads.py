"""Puts files into a local sandbox from outside, which spares the half-dozen programs that it takes from inside."""

import os
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from megaflow.infra.checkpoints import files
from megaflow.infra.checkpoints.operations import Place
from megaflow.infra.namespace.chroot import inside


def make_folders(place: Place, _: IO[bytes], modes: dict[str, int | None]) -> None:
    with inside(place.root):
        for folder, mode in modes.items():
            Path(folder).mkdir(parents=True, exist_ok=True)
            if mode:
                Path(folder).chmod(mode)


def empty(place: Place, _: IO[bytes], folder: str) -> None:
    """Whatever is at that path gives way to a new folder."""
    with inside(place.root):
        files.remove(folder, ())
        Path(folder).mkdir(parents=True)


def put(place: Place, content: IO[bytes], folder: str, keeps_owners: bool) -> None:
    """Unpack a plain tar file whose members all stay below its root. Folders that exist are left as they are."""

    def members(tar: tarfile.TarFile, folder: str) -> Iterator[tarfile.TarInfo]:
        for member in tar:
            path = Path(f"{folder}/{member.name}")
            if not (member.isdir() and path.is_dir()):
                path.parent.mkdir(parents=True, exist_ok=True)
                member.uid, member.gid = (member.uid, member.gid) if keeps_owners else (0, 0)
                yield member

    with inside(place.root), tarfile.open(fileobj=content, mode="r:", encoding="utf-8") as tar:
        Path(folder).mkdir(parents=True, exist_ok=True)
        folder = os.path.realpath(folder).rstrip("/")
        files.unpack(tar, members(tar, folder), (), folder)
