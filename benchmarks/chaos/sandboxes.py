"""Finds a trial's sandboxes from outside, by Docker's list and by the process that each task leaves running."""

import os
import random
import re
import signal
from contextlib import suppress
from pathlib import Path
from typing import Any

from docker.errors import APIError

from benchmarks.chaos.workers import Worker
from megaflow.infra.sandboxes.docker import HELPER_LABEL, HOST_LABEL
from tests.services.docker import DockerEngine


class Sandboxes:
    def __init__(self, engine: DockerEngine | None, workers: list[Worker], run: str) -> None:
        self._engine = engine
        self._workers = workers
        self._marker = re.compile(rf"^{run}/(chain-\d+)")

    def containers(self) -> list[str]:
        found = self._ours(self._engine) if self._engine else []
        return [f"{it['Id'][:12]} ({it['State']})" for it in found if not _is_working_helper(it)]

    def processes(self) -> dict[int, str]:
        """The task of each marked process on this machine, in a container or not."""
        tasks = {}
        for folder in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if marked := self._marker.match((folder / "cmdline").read_text(errors="replace")):
                    tasks[int(folder.name)] = marked[1]
        return tasks

    def remove_one(self, dice: random.Random) -> str | None:
        """Return its task, or None if no sandbox has been acted in."""
        return self._remove_container(self._engine, dice) if self._engine else self._kill_namespace(dice)

    def _ours(self, engine: DockerEngine) -> list[dict[str, Any]]:
        """On an engine of our own that is every container, so that one with a wrong label shows too."""
        hosts = {host for worker in self._workers for host in worker.ids}
        found = engine.client.api.containers(all=True)
        return [it for it in found if engine.is_own or (it["Labels"] or {}).get(HOST_LABEL) in hosts]

    def _remove_container(self, engine: DockerEngine, dice: random.Random) -> str | None:
        containers = self._ours(engine)
        for container in dice.sample(containers, len(containers)):
            with suppress(APIError):  # It is starting, or has just ended.
                for *_, command in engine.client.api.top(container)["Processes"] or ():
                    if marked := self._marker.match(command):
                        engine.client.api.remove_container(container, force=True)
                        return marked[1]
        return None

    def _kill_namespace(self, dice: random.Random) -> str | None:
        marked = list(self.processes().items())
        for pid, task in dice.sample(marked, len(marked)):
            with suppress(OSError):
                if bubblewrap := _bubblewrap_above(pid):
                    os.kill(bubblewrap, signal.SIGKILL)
                    return task
        return None


def _is_working_helper(container: dict[str, Any]) -> bool:
    """It lasts as long as its host."""
    return HELPER_LABEL in (container["Labels"] or {}) and container["State"] == "running"


def _bubblewrap_above(pid: int) -> int | None:
    """The one that a worker of this process started, and never any other."""
    line = [pid]
    while line[-1] not in (0, os.getpid()):
        line.append(int(Path(f"/proc/{line[-1]}/stat").read_text().rpartition(")")[2].split()[1]))
    return line[-3] if line[-1] and len(line) > 3 else None
