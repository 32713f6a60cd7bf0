"""Many rollouts in flight: their memory, the time that MegaFlow adds to a step, and the pause when a worker dies.

Run it from the repository root with `python -m benchmarks.scale`.
"""

import argparse
import asyncio
import statistics
import time
from collections.abc import AsyncIterator

from benchmarks.scale.history import TEXT_OF_A_STEP, lengthen
from benchmarks.scale.rig import Rig, requested, rig
from megaflow.bus.stream import Stream
from megaflow.producers.submitter import send_requests
from megaflow.schemas import events as e
from megaflow.schemas import topics
from megaflow.wiring.deployment import connect

PATIENCE = 600
NOTICED = 8
"""Seconds by which the others have taken a dead worker for dead."""


async def until_calm(built: Rig, rollouts: int) -> None:
    """Until every rollout waits for the model, and the workers have nothing more to read."""
    async with asyncio.timeout(PATIENCE):
        while True:
            before = sum(built.cpu_seconds().values())
            await asyncio.sleep(1)
            if built.tell_models().open == rollouts and sum(built.cpu_seconds().values()) - before < 0.3:
                return


async def stepping(built: Rig, seconds: float) -> str:
    """A step counts once the next call has come, and one that still waits counts towards the most."""
    cpu, _ = built.cpu_seconds(), built.tell_models()
    await asyncio.sleep(seconds)
    last = built.tell_models()
    steps, gaps, most = len(last.gaps), statistics.quantiles(last.gaps, n=100), max(last.away, *last.gaps)
    used = ", ".join(f"{role} {1000 * (now - cpu[role]) / steps:.2f}" for role, now in built.cpu_seconds().items())
    added = f"median {1000 * gaps[49]:.0f} ms, 99% {1000 * gaps[98]:.0f} ms, most {1000 * most:.0f} ms"
    return f"{steps / seconds:.0f} steps a second; added to a step: {added}; CPU ms a step: {used}"


async def recovery(built: Rig, stream: Stream, role: str) -> str:
    """A rollout that is cancelled at once shows when the scheduler is back, since no step needs that."""
    built.tell_models()
    built.kill(role)
    began, longest = time.monotonic(), 0.0
    back = asyncio.create_task(_hear_from_the_scheduler(stream))
    async with asyncio.timeout(PATIENCE):
        while True:
            await asyncio.sleep(1)
            report = built.tell_models()
            longest = max([longest, *report.gaps])
            if time.monotonic() - began > NOTICED and report.away < 1 and back.done():
                break
    leads = f"; another leads after {back.result() - began:.1f} s" if role == "scheduler" else ""
    return f"the longest that a rollout stood still is {longest:.1f} s{leads}"


async def _hear_from_the_scheduler(stream: Stream) -> float:
    offset = await stream.post(topics.SLOTS, "probe", e.CancelRequested(run="no-such-run"))
    async for batch in stream.follow(topics.SLOTS, 0, offset):
        if any(isinstance(it.data, e.CancelAccepted) for it in batch):
            break
    return time.monotonic()


def memory_each(built: Rig, idle: dict[str, float], rollouts: int, steps: int) -> str:
    each = {role: (now - idle[role]) * 1024 / rollouts for role, now in built.memory_mb().items()}
    parts = ", ".join(f"{role} {size:.0f}" for role, size in each.items())
    return f"{sum(each.values()) - steps * TEXT_OF_A_STEP / 1024:.0f} KB each beyond their text (with it: {parts})"


async def measure(built: Rig, options: argparse.Namespace) -> AsyncIterator[str]:
    rollouts, steps = options.rollouts, options.steps
    built.staff(scheduler=2, agent=options.agents, host=options.hosts)
    idle = built.memory_mb()
    async with connect(built.settings) as deployment:
        stream, began = deployment.stream, time.monotonic()
        built.tell_models("/hold")
        await send_requests(stream, topics.DEFAULT_QUEUE, (requested("many", it) for it in range(rollouts)))
        await until_calm(built, rollouts)
        yield f"{rollouts:,} in flight after {time.monotonic() - began:.0f} s: {memory_each(built, idle, rollouts, 0)}"

        if steps:
            await lengthen(stream, [requested("many", it).rollout_id for it in range(rollouts)], steps)
            await until_calm(built, rollouts)
            yield f"with {steps} steps behind each: {memory_each(built, idle, rollouts, steps)}"

        built.tell_models("/go")
        yield await stepping(built, options.seconds)
        for role in options.kill:
            yield f"one {role} of {len(built.workers[role])} is killed: {await recovery(built, stream, role)}"

        if ended := sum(span.end for span in (await stream.spans(topics.RESULTS)).values()):
            raise SystemExit(f"{ended} rollouts ended, and none should have")


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rollouts", type=int, default=10_000)
    parser.add_argument("--steps", type=int, default=50, help="how many each has behind it")
    parser.add_argument("--seconds", type=float, default=60, help="for how long steps are timed")
    parser.add_argument("--model-seconds", type=float, default=30)
    parser.add_argument("--agents", type=int, default=4)
    parser.add_argument("--hosts", type=int, default=2)
    parser.add_argument("--partitions", type=int, default=12)
    parser.add_argument("--kill", nargs="*", choices=["scheduler", "agent"], default=["scheduler", "agent"])
    options = parser.parse_args()
    with rig(options.rollouts, options.partitions, options.model_seconds, steps=10_000) as built:
        async for line in measure(built, options):
            print(line, flush=True)


if __name__ == "__main__":
    asyncio.run(main())
