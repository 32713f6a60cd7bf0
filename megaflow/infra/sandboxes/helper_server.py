"""The first process of the helper container. It answers pickled requests until its input ends."""

import os
import pickle
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

from megaflow.infra.checkpoints import NoCheckpoint
from megaflow.infra.checkpoints.operations import Place
from megaflow.infra.namespace.disk_usage import disk_usage

SCRATCH = "/scratch"
CHUNK_BYTES = 2**20
LENGTH_BYTES = 4

_files: dict[int, IO[bytes]] = {}
"""Those on their way to or from the host, by a number that it chose."""
_writing = threading.Lock()


def addresses() -> str:
    return Path("/proc/net/fib_trie").read_text()


def load_rules(pid: int, rules: str) -> None:
    command = ["nsenter", f"--net=/proc/{pid}/ns/net", "nft", "-f", "-"]
    done = subprocess.run(command, input=rules.encode(), capture_output=True)
    if done.returncode:
        raise OSError(done.stderr.decode(errors="replace").partition("\n")[0])


def container_usage(pid: int, container: str, volumes: list[str]) -> int:
    """The bytes in a container's own layer, in its volumes, and in deleted files that it holds open."""
    with _found(pid, container) as (root, engine_root, layer, _):
        return disk_usage([engine_root + folder for folder in (layer, *volumes)], root)


def operate(
    pid: int, container: str, number: int, operation: Callable[..., Any], arguments: Sequence[Any]
) -> tuple[Any, bytes]:
    """Return the operation's result, and the first chunk of what it wrote."""
    is_given = number in _files
    give(number, b"")
    file = _files.pop(number)
    with _found(pid, container) as (root, engine_root, layer, xattrs), ExitStack() as stack:
        changes = os.open(engine_root + layer, os.O_PATH)
        stack.callback(os.close, changes)
        file.seek(0)
        result = operation(Place(root, changes, xattrs), file, *arguments)
    file.seek(0, os.SEEK_END if is_given else os.SEEK_SET)
    _files[number] = file
    return result, take(number)


def give(number: int, chunk: bytes) -> None:
    _files[number] = _files.get(number) or tempfile.TemporaryFile(dir=SCRATCH)  # noqa: SIM115
    _files[number].write(chunk)


def take(number: int) -> bytes:
    """A chunk that is not full is the last."""
    chunk = _files[number].read(CHUNK_BYTES)
    if len(chunk) < CHUNK_BYTES:
        _files.pop(number).close()
    return chunk


@contextmanager
def _found(pid: int, container: str) -> Iterator[tuple[int, str, str, str]]:
    """A descriptor of its root, the engine's root, its layer's folder there, and the start of its xattrs' names."""
    process = Path(f"/proc/{pid}")
    root = os.open(process / "root", os.O_PATH)
    try:
        mounts = os.fsdecode((process / "mountinfo").read_bytes())
        if container not in mounts:  # Its process has ended, and another has the number.
            raise OSError("the container has ended")
        engine_root = f"/proc/{int((process / 'stat').read_bytes().rpartition(b')')[2].split()[1])}/root"
        overlay = next(line for line in mounts.splitlines() if line.split()[4] == "/")
        layer = overlay.partition("upperdir=")[2].partition(",")[0]
        if not (layer.startswith("/") and Path(engine_root + layer).is_dir()):
            raise NoCheckpoint("the container's layer is not a folder of overlayfs")
        yield root, engine_root, layer, "user.overlay." if "userxattr" in overlay else "trusted.overlay."
    finally:
        os.close(root)


def framed(message: object) -> bytes:
    body = pickle.dumps(message, protocol=4)
    return len(body).to_bytes(LENGTH_BYTES, "big") + body


def _answer(number: int, name: str, *arguments: object) -> None:
    try:
        reply = framed((number, globals()[name](*arguments), None))
    except Exception as error:
        reply = framed((number, None, error))
    with _writing:
        sys.stdout.buffer.write(reply)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    sys.meta_path.clear()  # For good, since threads enter and leave sandboxes' files at any time.
    while length := int.from_bytes(sys.stdin.buffer.read(LENGTH_BYTES), "big"):
        threading.Thread(target=_answer, args=pickle.loads(sys.stdin.buffer.read(length)), daemon=True).start()
    os._exit(0)
