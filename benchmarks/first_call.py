"""From a rollout's admission to mini-swe-agent's first model call, and to its being back at a later one in a fork.

Run it from the repository root with `python -m benchmarks.first_call`. It starts its own Docker engine.
"""

import argparse
import statistics
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from benchmarks.sandboxes import times_of
from tests.builders import WRITE_ANSWER, write_task
from tests.services.cli import MegaFlow
from tests.services.docker import DockerEngine
from tests.services.local_images import ImageStore
from tests.services.model import ScriptedModel, commands

STEP = f"mkdir -p /app; {WRITE_ANSWER}; head -c 750 /dev/urandom | base64"
SUBMIT = "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
NEEDS_LITELLM = "model: {model_kwargs: {num_retries: 0}}"


def waits(
    folder: Path, use_kind: Callable[[MegaFlow], None], count: int, config: str = "", steps: int = 0
) -> list[float]:
    """One rollout at a time, with nothing warmed. With `steps`, they are forks of a rollout at that step."""
    script = commands(*[STEP] * (steps or 1), SUBMIT)
    with MegaFlow(folder, warm_sandboxes="0", concurrency=1) as megaflow, ScriptedModel(script, keep=False) as model:
        use_kind(megaflow)
        megaflow.use_model(model)
        (folder / "config.yaml").write_text(config)
        command = "run", write_task(folder / "task"), "--agent", "mini-swe-agent", "--agent-config", "config.yaml"
        if steps:
            (parent,) = megaflow.start(*command, "--max-steps", steps + 1, "--json").finished(timeout=3600).lines
            command = "fork", parent["rollout_id"], "--step", steps
        done = megaflow.start(*command, "-n", count + 1, "--json").finished(timeout=3600)
        assert [line["reward"] for line in done.lines] == [1] * (count + 1), done.err
        events = megaflow.events()

    restored = sum(event["data"]["is_restored"] for event in events if event["type"] == "env.ready")
    assert restored == (count + 1 if steps else 0), f"{restored} sandboxes were restored"
    admitted, ready = (
        times_of(events, "rollout.admitted"),
        times_of(events, "env.ready" if steps else "model.requested"),
    )
    return [ready[rollout] - admitted[rollout] for rollout in sorted(admitted, key=admitted.__getitem__)[-count:]]


def measure(folder: Path, count: int) -> Iterator[str]:
    yield f"from admission until mini-swe-agent waits for the model; median (least to most) of {count}"
    local = partial(MegaFlow.use_local_images, store=ImageStore(folder / "images").fill())
    with DockerEngine(folder / "docker") as engine:
        cases = {
            "local, on an image": (local, "", 0),
            "docker": (partial(MegaFlow.use_docker, engine=engine), "", 0),
            "local, with LiteLLM": (local, NEEDS_LITELLM, 0),
            "local, a fork at step 100": (local, "", 100),
            "local, a fork at step 1,000": (local, "", 1000),
        }
        for number, (name, (use_kind, config, steps)) in enumerate(cases.items()):
            seconds = waits(folder / str(number), use_kind, count, config, steps)
            yield f"  {name:<28} {statistics.median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rollouts", type=int, default=10)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for line in measure(Path(folder), options.rollouts):
            print(line, flush=True)


if __name__ == "__main__":
    main()
