"""A cloud whose instances are processes of this machine.

An instance is a record in a folder, and a supervisor that holds the lock on that record for as long as its host runs.
So instances outlive whoever launched them, and no process id is ever stored.
"""

import asyncio
import fcntl
import json
import os
import subprocess
import sys
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from megaflow.infra.clouds import OutOfStock, local_instance
from megaflow.schemas.base import Data
from megaflow.schemas.errors import BadInput, Outage
from megaflow.schemas.machines import Instance, Order
from megaflow.schemas.rollouts import digest

HOST = (sys.executable, "-m", "megaflow", "worker", "host")
WATCH_INTERVAL = 0.25


class InstanceRecord(Data):
    order: Order
    created: float
    docker_host: str | None


class LocalCloud:
    def __init__(
        self,
        folder: Path,
        variables: Callable[[Order], Mapping[str, str]],
        docker_hosts: Sequence[str] = (),
        command: Sequence[str] = HOST,
    ) -> None:
        """`folder` is one deployment's. With `docker_hosts`, it has as many instances in stock as there are of them."""
        self._folder, self._variables, self._docker_hosts, self._command = folder, variables, docker_hosts, command
        self._records, self._orders, self._logs = folder / "records", folder / "orders", folder / "logs"
        try:
            for part in (self._records, self._orders, self._logs):
                part.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise BadInput(f"cannot use the folder {folder}: {error.strerror}") from error

    async def launch(self, order: Order) -> list[str]:
        try:
            return await asyncio.to_thread(self._fill, order)
        except (OSError, subprocess.CalledProcessError) as error:
            raise Outage(f"cannot start a local instance: {error}") from error

    async def instances(self) -> list[Instance]:
        return [instance for instance, _ in await asyncio.to_thread(self._existing)]

    async def extend(self, instances: Sequence[str], release_at: float) -> None:
        for record in self._records_of(instances):
            if local_instance.release_time(record) > time.time():
                _set_release_time(record, release_at)

    async def release(self, instances: Sequence[str]) -> None:
        """It returns once their hosts have ended."""
        records = self._records_of(instances)
        for record in records:
            _set_release_time(record, 0)
        with suppress(TimeoutError):
            async with asyncio.timeout(2 * local_instance.GRACE):
                while records := [record for record in records if _is_supervised(record)]:
                    await asyncio.sleep(local_instance.INTERVAL)

    async def report(self, figures: Mapping[str, float]) -> None:
        """It has no monitoring of its own."""

    async def changes(self) -> AsyncGenerator[tuple[str, str], None]:
        """Each instance's id and new state, as a real cloud's events give them."""
        known: dict[str, str] = {}
        while True:
            states: dict[str, str] = {instance.id: instance.state for instance in await self.instances()}
            for instance, state in (dict.fromkeys(known, "gone") | states).items():
                if state != known.get(instance):
                    yield instance, state
            known = states
            await asyncio.sleep(WATCH_INTERVAL)

    def _records_of(self, instances: Sequence[str]) -> list[Path]:
        """An id may come from outside, so it is never made into a path."""
        wanted = set(instances)
        return [record for record in self._records.iterdir() if record.name in wanted]

    def _existing(self) -> list[tuple[Instance, InstanceRecord]]:
        found = []
        for path in sorted(self._records.iterdir()):
            release_at, is_supervised = local_instance.release_time(path), _is_supervised(path)
            if release_at > time.time():
                with suppress(FileNotFoundError):
                    it = InstanceRecord.model_validate_json(path.read_bytes())
                    order = it.order
                    instance = Instance(
                        path.name, order.token, order.offer, order.mode, "running", it.created, release_at
                    )
                    found.append((instance if is_supervised else instance._replace(state="stopped"), it))
            elif not is_supervised:
                path.unlink(missing_ok=True)
        return found

    def _fill(self, order: Order) -> list[str]:
        """An order that was cut short goes on where it stopped: an instance that has a log has been started."""
        receipt = self._orders / order.token
        with _locked(self._folder / "lock"):
            if receipt.exists():
                return list(json.loads(receipt.read_text()))

            free, ids = self._free_engines(), []
            for number in range(order.amount):
                instance = f"i-{digest([str(self._folder), order.token, number])[:12]}"
                if not (self._logs / f"{instance}.log").exists():
                    if self._docker_hosts and not free:
                        break
                    docker_host = free.pop(0) if free else None
                    self._start(instance, InstanceRecord(order=order, created=time.time(), docker_host=docker_host))
                ids.append(instance)
            if not ids:
                raise OutOfStock("each of fleet.docker_hosts has an instance")

            draft = self._folder / "receipt"
            draft.write_text(json.dumps(ids))
            draft.rename(receipt)
        return ids

    def _free_engines(self) -> list[str]:
        """They are taken in turn, so that one whose host is still stopping comes last."""
        engines = deque(dict.fromkeys(self._docker_hosts))
        engines.rotate(-len(list(self._logs.iterdir())))
        taken = {record.docker_host for _, record in self._existing()}
        return [engine for engine in engines if engine not in taken]

    def _start(self, instance: str, record: InstanceRecord) -> None:
        variables = {**os.environ, **self._variables(record.order), "MEGAFLOW_HOST__INSTANCE": instance}
        if record.docker_host:
            variables["DOCKER_HOST"] = record.docker_host
        draft, path = self._folder / "record", self._records / instance
        with _locked(draft) as lock, (self._logs / f"{instance}.log").open("wb") as log:
            draft.write_text(record.model_dump_json())
            _set_release_time(draft, record.order.release_at)
            draft.rename(path)
            subprocess.run(
                [sys.executable, "-I", "-S", local_instance.__file__, path, *self._command],
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[lock],
                start_new_session=True,
                check=True,
            )


def _set_release_time(record: Path, release_at: float) -> None:
    with suppress(FileNotFoundError):
        os.utime(record, (release_at, release_at))


@contextmanager
def _locked(path: Path) -> Iterator[int]:
    with path.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield file.fileno()


def _is_supervised(record: Path) -> bool:
    try:
        with record.open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except (BlockingIOError, FileNotFoundError) as error:
        return isinstance(error, BlockingIOError)
    return False
