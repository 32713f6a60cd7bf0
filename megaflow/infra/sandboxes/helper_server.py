"""The first process of the helper container. It answers requests, each a line of JSON, until its input ends."""

import json
import os
import stat
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path


def addresses() -> str:
    return Path("/proc/net/fib_trie").read_text()


def load_rules(pid: int, rules: str) -> None:
    command = ["nsenter", f"--net=/proc/{pid}/ns/net", "nft", "-f", "-"]
    done = subprocess.run(command, input=rules.encode(), capture_output=True)
    if done.returncode:
        raise OSError(done.stderr.decode(errors="replace").partition("\n")[0])


def disk_usage(pid: int, volumes: list[str]) -> int:
    """The bytes in a container's own layer, in its volumes, and in deleted files that it holds open."""
    process = Path(f"/proc/{pid}")
    engine_root = f"/proc/{int((process / 'stat').read_bytes().rpartition(b')')[2].split()[1])}/root"
    root = next(line for line in (process / "mountinfo").read_bytes().splitlines() if line.split()[4] == b"/")
    layer = os.fsdecode(root).partition("upperdir=")[2].partition(",")[0]
    if not (layer.startswith("/") and Path(engine_root + layer).is_dir()):
        raise OSError("the container's layer is not a folder of overlayfs")
    folders = [engine_root + folder for folder in (layer, *volumes)]
    total = subprocess.run(["du", "-sxkc", *folders], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL).stdout
    return 1024 * int(total.split()[-2]) + _deleted_but_open(process / "root")


def _deleted_but_open(root: Path) -> int:
    sizes = {}
    in_memory = {(root / folder).stat().st_dev for folder in ("dev", "dev/shm")}
    for process in (root / "proc").glob("[0-9]*"):
        with suppress(OSError):
            for link in (process / "fd").iterdir():
                with suppress(OSError):
                    found = link.stat()
                    is_on_disk = found.st_dev not in in_memory and not str(link.readlink()).startswith("/memfd:")
                    if stat.S_ISREG(found.st_mode) and not found.st_nlink and is_on_disk:
                        sizes[found.st_dev, found.st_ino] = 512 * found.st_blocks
    return sum(sizes.values())


def _answer(number: int, name: str, *arguments: object) -> None:
    try:
        reply = [number, globals()[name](*arguments), None]
    except Exception as error:
        reply = [number, None, str(error) or repr(error)]
    with _writing:
        print(json.dumps(reply), flush=True)


_writing = threading.Lock()

if __name__ == "__main__":
    for line in sys.stdin.buffer:
        threading.Thread(target=_answer, args=json.loads(line), daemon=True).start()
    os._exit(0)
