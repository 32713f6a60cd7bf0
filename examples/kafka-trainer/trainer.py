"""A trainer's loop over MegaFlow's topics, with a Kafka client and JSON: all of it but the optimiser's step."""

import argparse
import asyncio
import json
import sys
import uuid
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer
from aiokafka.errors import KafkaError

Json = dict[str, Any]
Replies = dict[tuple[int, int], Json]
"""A rollout's, by attempt and step."""


class Stop(Exception):
    """Why training cannot go on."""


def update(samples: list[Json], checkpoint: str) -> str:
    """YOUR OPTIMISER'S STEP GOES HERE: train on the samples, save the model, and return where it is.

    This one learns nothing. It prints the samples, and returns the checkpoint as it was.
    """
    for sample in samples:
        print(json.dumps(sample), flush=True)
    return checkpoint


async def train(options: argparse.Namespace) -> None:
    tasks = read_tasks(options.tasks)
    run = f"kafka-{uuid.uuid4().hex[:12]}"  # Under a used name, old results would come back without their tokens.
    checkpoint = options.checkpoint
    recipe = {"run": run, "agent": "bash", "model": options.model, "token_in": True, "sampling": {"temperature": 1.0}}

    async with AIOKafkaProducer(bootstrap_servers=options.brokers, enable_idempotence=True) as producer:
        topics = Topics(producer, options.brokers, options.prefix, options.blobs)
        await topics.check()
        for step in range(1, options.steps + 1):
            group = f"step-{step}"  # A new group samples the same task afresh.
            requests = [recipe | {"group": group, "task": it, "sample": n} for it in tasks for n in range(options.n)]
            results, replies = await roll_out(topics, run, group, requests)
            samples = batch(results, replies)
            if not samples:
                raise Stop(f"{group} of {run} gave nothing to train on: {results[0]['error'] or 'no token ids'}")

            checkpoint = await asyncio.to_thread(update, samples, checkpoint)
            version = await publish(topics, options.model, checkpoint)
            rewards = [it["reward"] for it in results if it["status"] == "graded"]
            summary = f"{len(rewards)} of {len(results)} graded, mean reward {fmean(rewards):.2f}"
            print(f"{run} {group}: {summary}, version {version} is live", file=sys.stderr)


async def roll_out(
    topics: "Topics", run: str, group: str, requests: list[Json]
) -> tuple[list[Json], dict[str, Replies]]:
    """Each request's result, and each rollout's replies. Any event may come twice, and the first counts."""
    results: dict[str, Json] = {}
    replies: dict[str, Replies] = {}
    whole: set[str] = set()

    async with topics.reader("rollouts", "results", "slots", "dead-letters", start="latest") as reader:
        for request in requests:
            await topics.send("requests.default", run, "rollout.requested", request)

        # Topics are not ordered with one another, so a result may be read before its rollout's last replies.
        while sum(it["status"] != "graded" or it["rollout_id"] in whole for it in results.values()) < len(requests):
            for event in await poll(reader):
                rollout = event.get("subject", "")
                match event["type"], event.get("data") or event.get("abridged"):
                    case "rollout.admitted", {"request": it} if (it["run"], it["group"]) == (run, group):
                        replies.setdefault(rollout, {})
                    case "model.responded", _ if rollout in replies:
                        data = topics.data_of(event)
                        replies[rollout].setdefault((data["attempt"], data["step"]), data["reply"])
                    case "rollout.graded", _ if rollout in replies:
                        whole.add(rollout)
                    case "trajectory.stored", _:
                        data = topics.data_of(event)
                        if (data["run"], data["group"]) == (run, group):
                            results.setdefault(rollout, data)
                    # After any of these, some result would never come.
                    case "message.rejected", {"key": key, "reason": reason} if key == run:
                        raise Stop(f"a request of {run} was rejected: {reason}")
                    case "requests.lost", {"queue": "default"}:
                        raise Stop("the broker deleted requests that had not started")
                    case "run.paused", {"run": paused, "cause": cause} if paused == run:
                        raise Stop(f"{run} was paused ({cause}): `megaflow status` says more")
    return list(results.values()), replies


def batch(results: list[Json], replies: dict[str, Replies]) -> list[Json]:
    """A failed or cancelled rollout has no reward, so it is in neither the loss nor its group's baseline."""
    groups = defaultdict(list)
    for result in results:
        if result["status"] == "graded":
            groups[result["task"]].append(result)

    samples = []
    for group in groups.values():
        rewards = [result["reward"] for result in group]
        for result in group:
            advantage = (result["reward"] - fmean(rewards)) / (stdev(rewards) + 1e-6) if len(set(rewards)) > 1 else 0.0
            about = {name: result[name] for name in ("rollout_id", "run", "group", "task", "sample", "reward")}
            if result["token_exact"]:
                sequences = sequences_of(replies[result["rollout_id"]], result["steps"])
                samples += [about | {"advantage": advantage} | sequence for sequence in sequences]
    return samples


def sequences_of(replies: Replies, steps: int) -> list[Json]:
    """Only the last attempt was graded, and a reply past the result's `steps` came too late to count."""
    attempt, _ = max(replies)
    sequences: list[Json] = []
    holders: dict[int, Json] = {}
    for step in range(1, steps + 1):
        reply = replies[attempt, step]
        tokens = reply["tokens"]
        prompt, output, shared = tokens["prompt_ids"], tokens["output_ids"], tokens["shared"]

        sequence = holders.get(tokens["parent"])
        if sequence is None or len(sequence["input_ids"]) != shared:  # It does not go on from all that came before.
            prompt = (sequence["input_ids"][:shared] if sequence else []) + prompt
            sequence = {"input_ids": [], "loss_mask": [], "logprobs": [], "versions": []}
            sequences.append(sequence)
        holders[step] = sequence

        version = reply["weights"]["version"] if reply["weights"] else -1
        sequence["input_ids"] += prompt + output
        sequence["loss_mask"] += [0] * len(prompt) + [1] * len(output)
        sequence["logprobs"] += [0.0] * len(prompt) + tokens["logprobs"]
        sequence["versions"] += [-1] * len(prompt) + [version] * len(output)
    return sequences


async def publish(topics: "Topics", model: str, path: str) -> int:
    """Make the checkpoint the version after the live one, and return that once no replica serves an older one."""
    async with topics.reader("control", start="earliest") as reader:
        live = (0, 0)
        ((partition, end),) = (await reader.end_offsets(list(reader.assignment()))).items()
        while await reader.position(partition) < end:
            for event in await poll(reader):
                if event["type"] == "weights.live" and event["data"]["model"] == model:
                    live = max(live, rank(event["data"]))

        ours = {"model": model, "path": path, "generation": live[0], "version": live[1] + 1}
        await topics.send("control", f"weights.updated/{model}", "weights.updated", ours)
        while True:
            for event in await poll(reader):
                match event["type"], event.get("data", {}):
                    case "weights.live", data if data["model"] == model and rank(data) >= rank(ours):
                        if (rank(data), data["path"]) != (rank(ours), path):
                            raise Stop(f"someone else published version {data['version']} of {model}")
                        return live[1] + 1
                    case "weights.failed", data if data["model"] == model and rank(data) == rank(ours):
                        raise Stop(f"version {data['version']} was refused ({data['cause']}): {data['detail']}")


def rank(weights: Json) -> tuple[int, int]:
    return weights["generation"], weights["version"]


class Topics:
    """One deployment's."""

    def __init__(self, producer: AIOKafkaProducer, brokers: str, prefix: str, blobs: Path | None) -> None:
        self._producer, self._brokers, self._blobs = producer, brokers, blobs
        self._prefix = f"{prefix}." if prefix else ""

    async def check(self) -> None:
        """Asking for a missing topic by name could create it, with the wrong number of partitions."""
        async with AIOKafkaConsumer(bootstrap_servers=self._brokers) as reader:
            if f"{self._prefix}results" not in await reader.topics():
                raise Stop(f"there is no topic {self._prefix}results: check --prefix, and start `megaflow up` first")

    async def send(self, topic: str, key: str, kind: str, data: Json) -> None:
        value = json.dumps({"type": kind, "data": data}).encode()
        await self._producer.send_and_wait(self._prefix + topic, value, key.encode())

    @asynccontextmanager
    async def reader(self, *topics: str, start: str) -> AsyncIterator[AIOKafkaConsumer]:
        """With no consumer group, it reads every partition and commits nothing."""
        names = [self._prefix + topic for topic in topics]
        async with AIOKafkaConsumer(*names, bootstrap_servers=self._brokers, auto_offset_reset=start) as reader:
            for partition in reader.assignment():
                await reader.position(partition)  # "latest" must be settled before anything is sent.
            yield reader

    def data_of(self, event: Json) -> Any:
        """An event over 256 KiB names a blob in place of its data. For S3, fetch that key here."""
        if "dataref" not in event:
            return event["data"]
        if self._blobs is None:
            raise Stop(f"a {event['type']} is in the blob store, as {event['dataref']}: give that folder as --blobs")
        return json.loads((self._blobs / event["dataref"]).read_bytes())


async def poll(reader: AIOKafkaConsumer) -> list[Json]:
    """What has arrived, less whatever is not an event."""
    events = []
    for records in (await reader.getmany(timeout_ms=1000)).values():
        for record in records:
            with suppress(ValueError):
                events.append(json.loads(record.value or b""))
    return [event for event in events if isinstance(event, dict) and "type" in event]


def read_tasks(file: Path) -> list[Json]:
    """The workers check the rest. Two tasks of one name would be one task to them."""
    try:
        tasks = json.loads(file.read_bytes())
        if isinstance(tasks, list) and 0 < len(tasks) == len({task["name"] for task in tasks}):
            return tasks
    except (ValueError, RecursionError) as error:
        raise Stop(f"{file} is not JSON: {error}") from None
    except (KeyError, TypeError):
        pass
    raise Stop(f"{file} must hold a list of tasks, each with a name of its own")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("brokers", help="host:port[,host:port]")
    parser.add_argument("model", help="its name in the gateways' settings")
    parser.add_argument("checkpoint", help="a Hugging Face folder, as the gateways see it, or s3://bucket/prefix")
    parser.add_argument("--tasks", type=Path, default=Path(__file__).with_name("tasks.json"), help="a JSON list")
    parser.add_argument("-n", type=int, default=4, help="rollouts in a group")
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--prefix", default="", help="that of the deployment's topics, if its bus URL has one")
    parser.add_argument("--blobs", type=Path, help="the deployment's blob folder, for events over 256 KiB")
    options = parser.parse_args()
    if options.n < 2:
        parser.error("-n must be at least 2, or a rollout has nothing to be compared with")
    try:
        asyncio.run(train(options))
    except (Stop, KafkaError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
