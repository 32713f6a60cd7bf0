"""How soon a large task set starts and how much memory it takes, and whether finished history slows a start.

Run it from the repository root with `python -m benchmarks.submit`. It needs about 7 GB of disk.
"""

import argparse
import asyncio
import json
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, aclosing, contextmanager
from datetime import datetime
from pathlib import Path

from benchmarks.monitor.__main__ import timed
from benchmarks.monitor.store import fill, run_the_original
from megaflow.bus import Commit
from megaflow.consumers.environment.snapshots import Snapshots
from megaflow.schemas import events as e
from megaflow.schemas import topics
from megaflow.schemas.rollouts import rollout_id
from megaflow.schemas.settings import Settings
from megaflow.wiring.deployment import connect
from tests.services.cli import MegaFlow, wait_until
from tests.services.kafka import KafkaCluster

ROUNDS = 3
SMALL = 8
PATIENCE = 60


def write_rows(path: Path, count: int) -> Path:
    """In HumanEvalFix's form, the one that needs no image."""
    with path.open("w") as file:
        for number in range(count):
            row = {
                "task_id": f"Python/{number}",
                "prompt": f'def scale(x):\n    """Return {number} times x."""\n',
                "buggy_solution": f"    return x + {number}\n",
                "canonical_solution": f"    return x * {number}\n",
                "test": f"assert scale(3) == {3 * number}",
                "entry_point": "scale",
            }
            print(json.dumps(row), file=file)
    return path


@contextmanager
def deployment(on_kafka: bool) -> Iterator[tuple[MegaFlow, Settings]]:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        bus = stack.enter_context(KafkaCluster(folder / "kafka", long_run=True)).url if on_kafka else None
        megaflow = stack.enter_context(MegaFlow(folder, bus=bus))
        yield megaflow, Settings(home=megaflow.home, bus=bus)


async def first_sandbox(settings: Settings, rollout: str) -> float:
    """When it was ready, as a Unix time."""
    async with connect(settings) as connected, asyncio.timeout(PATIENCE):
        stream = connected.stream
        partition = await stream.bus.partition(topics.ROLLOUTS, rollout)
        async with aclosing(stream.follow(topics.ROLLOUTS, partition, 0, lambda it: it.key == rollout)) as batches:
            async for batch in batches:
                for _, event, _ in batch:
                    if event and isinstance(event.data, e.EnvReady):
                        return datetime.fromisoformat(event.time).timestamp()
    raise AssertionError("following a topic never ends")


def submit(count: int, on_kafka: bool) -> tuple[float, float, float]:
    """Seconds until the first rollout has its sandbox, seconds in all, and peak memory in MB."""
    with deployment(on_kafka) as (megaflow, settings):
        rows = write_rows(megaflow.folder / "rows.jsonl", count)
        workers = megaflow.worker("up", concurrency=1)
        began = time.time()
        seconds, peak = timed(megaflow, "submit", rows, "--agent", "oracle", "--name", "large", "--json")
        ready = asyncio.run(first_sandbox(settings, rollout_id("large", "", "Python/0", 0, 0)))
        workers.interrupt()
        (answer,) = (json.loads(path.read_text()) for path in megaflow.folder.glob("output/*-submit.out"))
        assert answer["submitted"] == len(set(answer["rollouts"])) == count
        return ready - began, seconds, peak


def streaming(count: int, on_kafka: bool) -> Iterator[str]:
    yield "submit beside `up`: until the first rollout has its sandbox, in all, and peak memory"
    figures = []
    for size in (count // 10, count):
        figures.append(submit(size, on_kafka))
        yield "  {:>9,} rows  {:.1f} s  {:6.1f} s  {:.0f} MB".format(size, *figures[-1])
    yield "  ratios          {:.2f} x  {:5.2f} x  {:.2f} x".format(*(b / a for a, b in zip(*figures, strict=True)))


def submit_few(megaflow: MegaFlow, name: str, *flags: str) -> tuple[object, ...]:
    return "submit", write_rows(megaflow.folder / "few.jsonl", SMALL), "--agent", "oracle", "--name", name, *flags


def finish(megaflow: MegaFlow, name: str) -> None:
    workers = megaflow.worker("up")
    timed(megaflow, *submit_few(megaflow, name))
    wait_until(lambda: megaflow("status", name, "--json").lines[0]["graded"] == SMALL)
    workers.interrupt()


async def add_history(settings: Settings, count: int) -> None:
    """With the queue's head and the agent workers past it, as if they had run it."""
    await fill(settings, {"past": count})
    async with connect(settings) as connected:
        stream, snapshots = connected.stream, Snapshots(connected.stream, connected.blobs)
        ledger = await snapshots.load()
        ledger.positions[topics.DEFAULT_QUEUE] = (await stream.spans(topics.requests(topics.DEFAULT_QUEUE)))[0].end
        await snapshots.save(ledger)

        ends = {partition: Commit(span.end) for partition, span in (await stream.spans(topics.ROLLOUTS)).items()}
        async with stream.bus.join(topics.AGENTS, topics.ROLLOUTS) as membership:
            async for partitions in membership.assignments():
                if partitions == ends.keys():
                    await membership.commit(ends)
                    break


def starts(count: int, on_kafka: bool) -> dict[str, float]:
    """One small run comes before the history, and one after it."""
    with deployment(on_kafka) as (megaflow, settings):
        run_the_original(megaflow)
        finish(megaflow, "early")
        asyncio.run(add_history(settings, count))
        finish(megaflow, "late")
        rollout = rollout_id("late", "", "Python/0", 0, 0)
        commands = {
            "submit a new name": [submit_few(megaflow, f"new-{turn}") for turn in range(ROUNDS)],
            "resume": [submit_few(megaflow, "late", "--retry-failed")] * ROUNDS,
            "resume from before it": [submit_few(megaflow, "early", "--retry-failed")] * ROUNDS,
            "show": [("show", rollout)] * ROUNDS,
        }
        return {what: statistics.median(timed(megaflow, *it)[0] for it in turns) for what, turns in commands.items()}


def history(count: int, on_kafka: bool) -> Iterator[str]:
    yield f"a run of {SMALL} with a history of {count // 10:,} and of {count:,} rollouts; median of {ROUNDS}"
    little, much = starts(count // 10, on_kafka), starts(count, on_kafka)
    yield from (f"  {it:<21} {little[it]:.2f} s  {much[it]:.2f} s  ({much[it] / little[it]:.2f} x)" for it in little)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=800_000)
    parser.add_argument("--history", type=int, default=20_000, help="how many finished rollouts the larger log holds")
    parser.add_argument("--kafka", action="store_true", help="on a Kafka broker, and not the embedded log")
    options = parser.parse_args()
    for lines in (streaming(options.rows, options.kafka), history(options.history, options.kafka)):
        for line in lines:
            print(line, flush=True)


if __name__ == "__main__":
    main()
