"""What is done to a sandbox's files from outside it, so that nothing that its commands changed has a say.

Each takes the sandbox's `Place` and a file to read or write. A checkpoint is a few layers, each with the paths that
changed in a stretch of steps. A new one takes in those before it that are not much larger, so there are few, and a byte
is stored again only a few times. Its first member is a `Moment`.
"""

import gzip
import io
import json
import marshal
import os
import re
import tarfile
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NamedTuple, TypedDict, TypeVar

from megaflow.infra.checkpoints import NoCheckpoint, files, processes
from megaflow.infra.namespace.chroot import inside

T = TypeVar("T")

FORMAT = 1
MOMENT = ".megaflow-checkpoint.json"

_BYTES_A_PATH = 2048
_SMALL_LAYER = 2**14
_ENGINES_OWN = ("/etc/hosts", "/etc/resolv.conf")
"""Docker mounts these, so a change to them is not in the container's layer."""


class Place(NamedTuple):
    root: int
    """A descriptor of the folder that the sandbox sees as /."""
    changes: int
    """And of the one that holds only what differs from its image."""
    xattrs: str | None
    """What the names of its overlay's attributes start with, if it has an overlay."""


class Moment(TypedDict):
    """All of a checkpoint that is no file."""

    format: int
    shell: str
    running: processes.Running
    notes: dict[str, str]
    written: list[str]
    removed: list[str]


class Layered(NamedTuple):
    state: bytes
    moment: Moment | None = None
    """None if no layer was written, since nothing changed."""
    kept: int = 0
    """How many of the layers before it are still needed."""
    size: int = 0


class _State(NamedTuple):
    mounts: dict[str, int]
    """With the time at which the engine's own files were written."""
    listing: files.Listing
    sums: dict[str, int]
    layers: list[tuple[set[str], int]]
    """The paths of each, and about how large it is."""
    rest: str
    """What else the last layer holds, for comparison."""

    def dump(self) -> bytes:
        return marshal.dumps(tuple(self))


def on_file(operation: Callable[..., T], place: Place, descriptor: int, arguments: Sequence[Any]) -> T:
    with open(descriptor, "r+b", closefd=False) as file:
        return operation(place, file, *arguments)


def begin(place: Place, _: IO[bytes], made: Collection[str]) -> bytes:
    """Return the state that `capture` starts from. `made` are folders that a new sandbox has, whatever its image."""
    with inside(place.root):
        mounts = mount_points()
        gone = {it for path in made for it in (path, *files.parents(path)) if not os.path.lexists(it)}
    with inside(place.changes):
        listing, sums = files.scan(mounts, place.xattrs)
    # This layer is never stored. It has no weight, so the first one that is takes it in.
    return _State(mounts, listing, sums, [({*listing, *gone}, 0)], "").dump()


def capture(place: Place, output: IO[bytes], since: bytes, shell: str, notes: dict[str, str], limit: int) -> Layered:
    before = _State(*marshal.loads(since))
    with inside(place.root):
        running = processes.running()
        running["obstacle"] = running["obstacle"] or _unrecorded(before.mounts)
    with inside(place.changes):
        listing, sums = files.scan(before.mounts, place.xattrs)
        changed = files.differences(files.Scan(before.listing, before.sums), listing)
        rest = json.dumps([shell, running, notes])
        if not changed and rest == before.rest:
            return Layered(b"" if sums == before.sums else before._replace(sums=sums).dump())
        if (size := sum(entry[1] for entry in listing.values())) > limit:
            raise NoCheckpoint(f"its changed files are {size >> 20:,} MB, and the limit is {limit >> 20:,}")

        layers, paths = before.layers, files.with_links(changed, listing)
        while layers and layers[-1][1] <= max(2 * _weight(paths, listing), _SMALL_LAYER):
            paths |= layers.pop()[0]
        written, removed = _for_people(changed, before.listing, listing)
        moment = Moment(format=FORMAT, shell=shell, running=running, notes=notes, written=written, removed=removed)
        member, content = tarfile.TarInfo(MOMENT), json.dumps(moment).encode()
        member.size = len(content)
        files.write_member(output, member, io.BytesIO(content))
        files.write_layer(output, paths, listing, place.xattrs)
        output.write(bytes(2 * tarfile.BLOCKSIZE))
    state = _State(before.mounts, listing, sums, [*layers, (paths, _weight(paths, listing))], rest)
    return Layered(state.dump(), moment, len(layers), size)


def restore(place: Place, layer: IO[bytes]) -> Moment:
    """Unpack one gzipped layer."""
    with inside(place.root), tarfile.open(fileobj=gzip.GzipFile(fileobj=layer), mode="r|", encoding="utf-8") as tar:
        moment = read_moment(tar)
        files.unpack(tar, iter(tar.next, None), mount_points())
    return moment


def listening_ports(place: Place, _: IO[bytes]) -> list[int]:
    with inside(place.root):
        return processes.listening_ports()


def read_moment(tar: tarfile.TarFile) -> Moment:
    first = tar.next()
    content = first and tar.extractfile(first)
    moment: Moment | None = json.load(content) if content else None
    if not moment or moment["format"] != FORMAT:
        raise NoCheckpoint("a later release wrote it")
    return moment


def mount_points() -> dict[str, int]:
    lines = Path("/proc/1/mountinfo").read_bytes().splitlines()
    points = (re.sub(rb"\\([0-7]{3})", lambda it: bytes([int(it[1], 8)]), line.split()[4]) for line in lines)
    return {path: _written(path) for path in map(os.fsdecode, points) if path != "/"}


def _written(path: str) -> int:
    return os.lstat(path).st_mtime_ns if path in _ENGINES_OWN else 0


def _unrecorded(mounts: dict[str, int]) -> str | None:
    with suppress(OSError):
        if changed := [path for path in _ENGINES_OWN if path in mounts and _written(path) != mounts[path]]:
            return f"{changed[0]} was changed, which the engine keeps apart from the sandbox's files"
        if any(Path("/dev/shm").iterdir()):
            return "it has files in /dev/shm, which is memory"
    return None


def _weight(paths: Collection[str], listing: files.Listing) -> int:
    return sum(_BYTES_A_PATH + (listing[path][1] if path in listing else 0) for path in paths)


def _for_people(changed: set[str], before: files.Listing, after: files.Listing) -> tuple[list[str], list[str]]:
    """Files that were written, and the outermost paths that were removed."""
    shown = [it for it in sorted(changed) if it[-1] != "/" and files.is_folder(it.rpartition("/")[0], after)]
    written = [it for it in shown if not (files.is_removal(it, after) or files.is_folder(it, after))]
    return written, [it for it in shown if files.is_removal(it, after) and (it in after or it in before)]
