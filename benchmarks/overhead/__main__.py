"""Tasks a second beside Docker alone and Harbor, and the time of a step beside mini-swe-agent's.

Run it from the repository root with `python -m benchmarks.overhead`. It starts its own Docker engine and Kafka broker,
and installs each peer into an environment of its own. The contenders take turns in each round, after a warm-up.
"""

import argparse
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.overhead import docker_alone, harbor, mini_swe_agent, report
from benchmarks.overhead.ours import Ours
from benchmarks.overhead.work import AT_ONCE, Steps, time_steps, write_tasks
from tests.services.cli import MegaFlow
from tests.services.docker import DockerEngine
from tests.services.kafka import KafkaCluster
from tests.services.local_images import ImageStore


def compare_tasks(
    folder: Path, engine: DockerEngine, ours: dict[str, Ours], options: argparse.Namespace
) -> Iterator[str]:
    harbor_count = options.harbor_tasks or options.tasks
    harbor_rounds = options.rounds if options.harbor_rounds is None else options.harbor_rounds
    tasks = {
        count: write_tasks(folder / f"{count}-tasks", count, engine.image) for count in {2, options.tasks, harbor_count}
    }
    peer = harbor.Harbor(folder / "harbor", engine) if harbor_rounds else None

    docker_alone.time_tasks(engine, AT_ONCE)
    for contender in filter(None, [*ours.values(), peer]):
        contender.time_tasks(tasks[2])

    rates: dict[str, list[float]] = defaultdict(list)
    for turn in range(options.rounds):
        rates[report.DOCKER].append(options.tasks / docker_alone.time_tasks(engine, options.tasks))
        for name, contender in ours.items():
            rates[name].append(options.tasks / contender.time_tasks(tasks[options.tasks]))
        if peer and turn < harbor_rounds:
            rates[harbor.NAME].append(harbor_count / peer.time_tasks(tasks[harbor_count]))
    yield from report.on_tasks(rates, options.tasks, harbor_count)


def compare_steps(
    folder: Path, engine: DockerEngine, ours: dict[str, Ours], options: argparse.Namespace
) -> Iterator[str]:
    task = write_tasks(folder / "long", 1, engine.image) / "task-0"
    peer = mini_swe_agent.MiniSweAgent(folder / "mini-swe-agent", engine)
    contenders: dict[str, Ours | mini_swe_agent.MiniSweAgent] = {**ours, mini_swe_agent.NAME: peer}

    def measure(name: str, steps: int) -> Steps:
        return time_steps(steps, partial(contenders[name].roll_out, task, steps))

    for name in contenders:  # A broker that has just started is slow until Java has compiled it.
        measure(name, 5 * options.steps if name == report.KAFKA else 2)

    rollouts: dict[str, list[Steps]] = defaultdict(list)
    for _ in range(options.step_rounds):
        for name in contenders:
            rollouts[name].append(measure(name, options.steps))
    yield from report.on_steps(rollouts, options.steps)
    yield from report.on_growth(rollouts, options.steps)


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=3, help="of the tasks; 0 leaves them out")
    parser.add_argument("--harbor-tasks", type=int, help="default: as many as --tasks")
    parser.add_argument("--harbor-rounds", type=int, help="in how many of the rounds Harbor runs; default: all")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--step-rounds", type=int, default=5, help="of the long rollout; 0 leaves it out")
    options = parser.parse_args()
    for name, value in vars(options).items():
        least = {"tasks": 1, "harbor_tasks": 1, "steps": 2 * report.NEIGHBOURS + 1}.get(name, 0)
        if value is not None and value < least:
            parser.error(f"--{name.replace('_', '-')} must be at least {least}")
    return options


def main() -> None:
    options = read_options()
    with (
        tempfile.TemporaryDirectory() as folder,
        DockerEngine(Path(folder, "docker")) as engine,
        KafkaCluster(Path(folder, "kafka"), long_run=True) as kafka,
        MegaFlow(folder) as megaflow,
        MegaFlow(Path(folder, "local")) as without_docker,
    ):
        megaflow.use_docker(engine)
        without_docker.use_local_images(ImageStore(Path(folder, "images")).fill())
        ours = {report.EMBEDDED: Ours(megaflow, None), report.KAFKA: Ours(megaflow, kafka.url)}
        ours[report.LOCAL] = Ours(without_docker, None)
        print("Each figure is the median of its rounds (the least to the most).")
        for compare, rounds in {compare_steps: options.step_rounds, compare_tasks: options.rounds}.items():
            if rounds:
                print(*compare(Path(folder), engine, ours, options), sep="\n", flush=True)


if __name__ == "__main__":
    main()
