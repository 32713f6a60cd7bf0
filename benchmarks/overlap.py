"""How long a trainer stands idle when rollout times have a long tail: synchronous against overlapped.

Run it from the repository root with `python -m benchmarks.overlap`. Workers, sandboxes, the verifier and weight updates
are real. The model follows a script, and the trainer's step is a sleep.
"""

import argparse
import asyncio
import os
import random
import tempfile
import time
from collections.abc import AsyncIterator, Callable
from itertools import count
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import megaflow
from megaflow.client.feed_plan import FeedStats
from tests.builders import WRITE_ANSWER, write_task
from tests.consumers.model.service import tool_call
from tests.services.scripted_engine import ScriptedEngine, write_checkpoint

GROUPS, SAMPLES, TASKS = 2, 4, 32
STEP_SECONDS = 3
MEDIAN_SECONDS, SIGMA, MOST_SECONDS = 1, 1, 30
TARGET = 0.1
WAYS: dict[str, dict[str, int]] = {
    "synchronous": {"ahead": 0, "max_staleness": 0},
    "one ahead": {"ahead": 1, "max_staleness": 1},
    "overlapped": {"ahead": 3, "max_staleness": 4},
}


def long_tailed(seed: int) -> Callable[[str], str]:
    """One command whose time is log-normal, and which solves the task half of the time."""
    chance = random.Random(seed)

    def reply(prompt: str) -> str:
        if prompt.count("<|im_start|>assistant") > 1:
            return "Done."
        seconds = min(MEDIAN_SECONDS * chance.lognormvariate(0, SIGMA), MOST_SECONDS)
        return str(tool_call(f"sleep {seconds:.2f}; {chance.choice([WRITE_ANSWER, 'true'])}"))

    return reply


class Step(NamedTuple):
    seconds: float
    publishing: float
    staleness: list[int]
    """Of each rollout in the batch that it waited for."""
    stats: FeedStats


async def train(flow: megaflow.Flow, feed: megaflow.Feed, model: str, folder: Path) -> AsyncIterator[Step]:
    """A step lasts from one batch to the next."""
    await anext(feed)
    for version in count(1):
        began = time.monotonic()
        await asyncio.sleep(STEP_SECONDS)
        await flow.publish_weights(model, write_checkpoint(folder / "weights", version), version=version)
        publishing = time.monotonic() - began - STEP_SECONDS
        ages = [version - it.weights[0].version for group in await anext(feed) for it in group.rollouts]
        yield Step(time.monotonic() - began, publishing, ages, feed.stats)


async def measure(folder: Path, way: dict[str, int], seconds: float, seed: int) -> list[Step]:
    """The first `ahead` steps are left out, since their batches had a head start."""
    tasks = [write_task(folder / "tasks" / f"task-{number}") for number in range(TASKS)]
    steps: list[Step] = []
    with ScriptedEngine(long_tailed(seed)) as engine:
        settings = {"base_url": engine.url, "engine": "transformers", "sandbox": "local", "concurrency": 64}
        options = {"model": engine.model, "token_in": True, "groups": GROUPS, "samples": SAMPLES, **way}
        async with megaflow.connect(home=folder / "home", **settings) as flow, flow.feed(tasks, **options) as feed:
            training = train(flow, feed, engine.model, folder)
            while sum(it.seconds for it in steps[way["ahead"] :]) < seconds:
                steps.append(await anext(training))
    return steps[way["ahead"] :]


def idle_share(steps: list[Step]) -> float:
    return 1 - STEP_SECONDS / fmean(it.seconds for it in steps)


def describe(steps: list[Step]) -> str:
    publishing = sum(it.publishing for it in steps) / sum(it.seconds for it in steps)
    ages = [age for it in steps for age in it.staleness]
    stale, flat = sum(it.stats.stale for it in steps), sum(it.stats.flat for it in steps) * SAMPLES
    sampled = len(ages) + stale + flat
    return (
        f"{len(steps)} steps, idle {idle_share(steps):.1%} ({publishing:.1%} in publishing), "
        f"staleness {fmean(ages):.1f} (at most {max(ages)}), "
        f"of {sampled} rollouts {stale / sampled:.1%} stale and {flat / sampled:.1%} flat"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=45, help="for each way")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for name, way in WAYS.items():
        with tempfile.TemporaryDirectory() as folder:
            steps = asyncio.run(measure(Path(folder), way, options.seconds, options.seed))
        print(f"{name:<12} {way}: {describe(steps)}", flush=True)
    verdict = "met" if idle_share(steps) < TARGET else "MISSED"
    print(f"target, under {TARGET:.0%} idle when overlapped: {verdict} (load average {os.getloadavg()[0]:.1f})")


if __name__ == "__main__":
    main()
