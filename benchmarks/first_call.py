"""From a rollout's admission to mini-swe-agent's first model call, with LiteLLM and without.

Run it from the repository root with `python -m benchmarks.first_call`. It starts its own Docker engine.
"""

import argparse
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.sandboxes import times_of
from tests.builders import WRITE_ANSWER, write_task
from tests.services.cli import MegaFlow
from tests.services.docker import DockerEngine
from tests.services.model import ScriptedModel, commands

SCRIPT = commands(WRITE_ANSWER, "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT")
NEEDS_LITELLM = "model: {model_kwargs: {num_retries: 0}}"


def waits(folder: Path, engine: DockerEngine, kind: str, count: int, config: str = "") -> list[float]:
    """One rollout at a time, with nothing warmed. The first may have to fetch the image, so it is left out."""
    with MegaFlow(folder) as megaflow, ScriptedModel(SCRIPT, keep=False) as model:
        megaflow.use_docker(engine)
        megaflow.use_model(model)
        (folder / "config.yaml").write_text(config)
        agent = "--agent", "mini-swe-agent", "--agent-config", "config.yaml"
        arguments = write_task(folder / "task"), *agent, "-n", count + 1, "--concurrency", 1, "--json"
        done = megaflow.start("run", *arguments, sandbox=kind, warm_sandboxes="0").finished(timeout=3600)
        assert [line["reward"] for line in done.lines] == [1] * (count + 1), done.err
        events = megaflow.events()

    admitted, asked = times_of(events, "rollout.admitted"), times_of(events, "model.requested")
    return [asked[rollout] - admitted[rollout] for rollout in sorted(admitted, key=admitted.__getitem__)[1:]]


def measure(folder: Path, count: int) -> Iterator[str]:
    yield f"from admission to mini-swe-agent's first model call; median (least to most) of {count}"
    with DockerEngine(folder / "docker") as engine:
        cases = [("local", "local", ""), ("docker", "docker", ""), ("local, with LiteLLM", "local", NEEDS_LITELLM)]
        for number, (name, kind, config) in enumerate(cases):
            seconds = waits(folder / str(number), engine, kind, count, config)
            yield f"  {name:<20} {statistics.median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rollouts", type=int, default=10)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        print(*measure(Path(folder), options.rollouts), sep="\n")


if __name__ == "__main__":
    main()
