"""From a rollout's admission to the result of its first action, beside a start in Docker, Podman and Apptainer.

Run it from the repository root with `python -m benchmarks.first_action`. It needs root, and starts its own Docker
engine.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import rootless_peers
from benchmarks.sandboxes import times_of
from tests.builders import WRITE_ANSWER, write_task
from tests.services.cli import MegaFlow
from tests.services.docker import DockerEngine
from tests.services.local_images import ImageStore
from tests.services.model import ScriptedModel, commands


def docker_start(engine: DockerEngine) -> float:
    """Seconds to create and start a container, through the SDK."""
    api, began = engine.client.api, time.perf_counter()
    container = api.create_container(engine.image, ["sleep", "600"], host_config={"NetworkMode": "none"})
    api.start(container)
    seconds = time.perf_counter() - began
    api.remove_container(container, force=True)
    return seconds


def waits(folder: Path, place: DockerEngine | ImageStore, count: int, warm: int) -> list[float]:
    """One rollout at a time, with an instant model. The first has nothing to wait behind, so it is left out."""
    with (
        MegaFlow(folder) as megaflow,
        ScriptedModel(commands(WRITE_ANSWER, "sleep 2" if warm else ":"), keep=False) as model,
    ):
        megaflow.use_docker(place) if isinstance(place, DockerEngine) else megaflow.use_local_images(place)
        megaflow.use_model(model)
        arguments = write_task(folder / "task"), "-n", count + 1, "--concurrency", 1, "--json"
        done = megaflow.start("run", *arguments, warm_sandboxes=str(warm)).finished(timeout=3600)
        assert [line["reward"] for line in done.lines] == [1] * (count + 1), done.err
        events = megaflow.events()

    admitted, acted = times_of(events, "rollout.admitted"), times_of(events, "action.executed")
    were_warm = sum(event["data"]["is_warm"] for event in events if event["type"] == "env.ready")
    assert were_warm >= count if warm else not were_warm, f"{were_warm} sandboxes were warm"
    return [acted[rollout] - admitted[rollout] for rollout in sorted(admitted, key=admitted.__getitem__)[1:]]


def measure(folder: Path, count: int) -> Iterator[str]:
    with DockerEngine(folder / "docker") as engine:
        docker_start(engine)
        times = {
            "Docker alone, create and start": [docker_start(engine) for _ in range(count)],
            "MegaFlow on Docker, cold": waits(folder / "cold", engine, count, warm=0),
            "MegaFlow on Docker, warm": waits(folder / "warm", engine, count, warm=2),
            "MegaFlow, no Docker, cold": waits(folder / "local", ImageStore(folder / "images").fill(), count, warm=0),
            "Apptainer": rootless_peers.apptainer(count),
        }
    if rootless_peers.has_podman():
        times["Rootless Podman"] = rootless_peers.podman(count)

    alone = statistics.median(times["Docker alone, create and start"])
    yield f"from admission to the first action's result, on the embedded log; median (least to most) of {count}"
    for name, seconds in times.items():
        median = statistics.median(seconds)
        spread = f"{1000 * min(seconds):.0f} to {1000 * max(seconds):.0f}"
        yield f"  {name:<31} {1000 * median:.0f} ms ({spread}), {median / alone:.2f} x Docker alone"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rollouts", type=int, default=20)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        print(*measure(Path(folder), options.rollouts), sep="\n")


if __name__ == "__main__":
    main()
