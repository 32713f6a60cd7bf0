"""How many real sandboxes one machine keeps alive and stepping, and what each of them costs.

Run it from the repository root with `python -m benchmarks.sandboxes`. `image` is the local kind on an image, and
`local` the same with none. For Docker it starts its own engine.
"""

import argparse
import asyncio
import random
import resource
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from datetime import datetime
from itertools import accumulate
from pathlib import Path
from typing import Any

from megaflow.consumers.environment.machine import available_memory_mb
from tests.builders import write_task
from tests.services.cli import MegaFlow
from tests.services.docker import DockerEngine
from tests.services.local_images import ImageStore
from tests.services.model import ScriptedModel, commands, step_of

MEMORY_MB = 128
LIMITS = f'[environment]\nnetwork_mode = "no-network"\nmemory_mb = {MEMORY_MB}\n'
COMMAND = "seq 2000 | sort -rn | sha256sum >> /app/sums"
CHECK = """
sum=$(seq 2000 -1 1 | sha256sum)
[ "$(grep -cxF "$sum" /app/sums)" = {steps} ] && r=1 || r=0; echo $r > /logs/verifier/reward.txt
"""


@dataclass
class Reading:
    available_mb: int
    resident_mb: float
    threads: int
    files: int

    @classmethod
    def of(cls, pid: int) -> "Reading":
        status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
        files = len(list(Path(f"/proc/{pid}/fd").iterdir()))
        return cls(available_memory_mb(), int(status["VmRSS"].split()[0]) / 1024, int(status["Threads"]), files)


@dataclass
class Crowd:
    """A model that lets no rollout start until all have a sandbox, and none end until all have done their steps."""

    count: int
    steps: int
    seconds: float
    pid: int = 0
    first: Reading | None = None
    full: Reading | None = None
    delays: list[float] = field(default_factory=list)
    """From each reply to the next request of its rollout."""

    def __post_init__(self) -> None:
        self._gates = {step: asyncio.Barrier(self.count) for step in (0, self.steps)}
        self._script = commands(*[COMMAND] * self.steps)
        self._replied: dict[str, float] = {}

    async def __call__(self, body: dict[str, Any]) -> dict[str, Any]:
        step = step_of(body)
        self.first = self.first or Reading.of(self.pid)
        if step:
            self.delays.append(time.perf_counter() - self._replied[body["messages"][-1]["tool_call_id"]])
        if step in self._gates and await self._gates[step].wait() == 0 and step:
            self.full = Reading.of(self.pid)

        await asyncio.sleep(random.uniform(0, 2 * self.seconds))
        reply: dict[str, Any] = self._script(body)
        for call in reply.get("tool_calls", []):
            call["id"] = f"call-{len(self._replied)}"
            self._replied[call["id"]] = time.perf_counter()
        return reply


def times_of(events: list[dict[str, Any]], kind: str) -> dict[str, float]:
    """When each rollout first had such an event."""
    found = (event for event in reversed(events) if event["type"] == kind)
    return {event["subject"]: datetime.fromisoformat(event["time"]).timestamp() for event in found}


def most_alive(events: list[dict[str, Any]]) -> int:
    """Between being ready and having run the tests, which proves that it lived all that time."""
    changes = [(when, +1) for when in times_of(events, "env.ready").values()]
    changes += [(when, -1) for when in times_of(events, "verifier.finished").values()]
    return max(accumulate(change for _, change in sorted(changes)))


def run(megaflow: MegaFlow, crowd: Crowd) -> list[dict[str, Any]]:
    task = write_task(megaflow.folder / "sums", test=CHECK.format(steps=crowd.steps), toml=LIMITS)
    with ScriptedModel(crowd, keep=False) as model:
        megaflow.use_model(model)
        running = megaflow.start("run", task, "-n", crowd.count, "--concurrency", crowd.count, "--json")
        crowd.pid = running.pid
        running.finished(timeout=3600)
    assert [line["reward"] for line in running.lines] == [1] * crowd.count, running.err
    events: list[dict[str, Any]] = megaflow.events()
    assert not times_of(events, "env.lost"), running.err
    return events


def report(crowd: Crowd, events: list[dict[str, Any]], idle_mb: int) -> Iterator[str]:
    first, full, count = crowd.first, crowd.full, crowd.count
    assert first and full
    began = min(times_of(events, "rollout.admitted").values())
    opened, ended = (max(times_of(events, kind).values()) - began for kind in ("env.ready", "trajectory.stored"))
    cuts = statistics.quantiles([1000 * delay for delay in crowd.delays], n=100, method="inclusive")

    yield f"  each ran `{COMMAND}` {crowd.steps} times and then its tests, limited to {MEMORY_MB} MB"
    yield f"  alive at once  {most_alive(events)}, all open after {opened:.1f} s and all ended after {ended:.1f} s"
    yield f"  rewards        all {count} are 1, and no sandbox was lost"
    yield f"  the machine    {(idle_mb - full.available_mb) / count:.2f} MB of memory a sandbox, MegaFlow's included"
    growth = (full.resident_mb - first.resident_mb) / count
    yield f"  the process    {full.resident_mb:.0f} MB, which is {growth:.2f} MB more for each sandbox"
    yield f"  it holds       {full.threads} threads and {full.files} open files"
    yield f"  the model      takes {crowd.seconds:g} s on average"
    yield f"  one step       median {cuts[49]:.0f} ms and 99% within {cuts[98]:.0f} ms, from a reply to the next call"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--alive", type=int, default=2000)
    parser.add_argument("--sandbox", choices=["image", "local", "docker"], default="image")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--model-seconds", type=float, default=15)
    options = parser.parse_args()
    if min(options.alive, options.steps) < 2:
        parser.error("--alive and --steps must be at least 2")
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # The model holds a connection for each.

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        engine = stack.enter_context(DockerEngine(folder / "docker")) if options.sandbox == "docker" else None
        megaflow = stack.enter_context(MegaFlow(folder))
        if engine:
            megaflow.use_docker(engine)
        if options.sandbox == "image":
            megaflow.use_local_images(ImageStore(folder / "images").fill())
        crowd, idle_mb = Crowd(options.alive, options.steps, options.model_seconds), available_memory_mb()
        lines = report(crowd, run(megaflow, crowd), idle_mb)
        print(f"{options.alive} {options.sandbox} sandboxes under one `megaflow run`", *lines, sep="\n")


if __name__ == "__main__":
    main()
