"""The life of one local instance, as a script: `local_instance.py RECORD COMMAND...`.

It runs the command until the record's release time. Only it signals that process, which is its child, so a process id
that has been reused is never hit. It imports nothing of ours, so that it starts at once and stays small.
"""

import ctypes
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

INTERVAL = 0.1
GRACE = 10.0
PR_SET_PDEATHSIG = 1


def release_time(record: Path) -> float:
    """It is the file's modification time, which can be set in one step that never brings a deleted file back."""
    try:
        return record.stat().st_mtime
    except FileNotFoundError:
        return 0


def _die_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def supervise(record: Path, command: list[str]) -> None:
    with subprocess.Popen(command, preexec_fn=_die_with_parent) as host:
        while release_time(record) > time.time():
            if host.poll() is not None:
                return
            time.sleep(INTERVAL)

        host.send_signal(signal.SIGINT)  # A real instance takes its containers with it. Here the host removes them.
        with suppress(subprocess.TimeoutExpired):
            host.wait(GRACE)
        host.kill()
    record.unlink(missing_ok=True)


if __name__ == "__main__" and os.fork() == 0:  # The launcher is left with no child to wait for.
    supervise(Path(sys.argv[1]), sys.argv[2:])
