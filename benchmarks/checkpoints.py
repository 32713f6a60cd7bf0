"""What checkpoints add to a step in a Django checkout, and how long a fork takes from one.

Run it from the repository root with `python -m benchmarks.checkpoints`. It uses `local` sandboxes on an image.
"""

import argparse
import statistics
import tarfile
import tempfile
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

from benchmarks.sandboxes import times_of
from tests.builders import WRITE_ANSWER, write_task
from tests.services.cli import MegaFlow
from tests.services.django import django_files
from tests.services.docker import root_files
from tests.services.local_images import ImageStore
from tests.services.model import ScriptedModel, commands

EDIT = "sed -i '1i # step {step}' /testbed/django/db/models/{file}.py"
FILES = ["base", "query", "manager", "options", "lookups", "expressions", "aggregates", "deletion"]
LIMITS = '[environment]\nnetwork_mode = "no-network"\n'
ACTIONS_SECONDS = 60
STEPS = 200


def edits(count: int, then: str = "") -> list[str]:
    return [EDIT.format(step=step, file=FILES[step % len(FILES)]) + then for step in range(count)]


def django_layer(path: Path, copies: int) -> Path:
    """Django's source at /testbed, and as many more copies of it and of Debian beside it."""
    with tarfile.open(django_files()) as cached, tarfile.open(path, "w") as layer:
        for copy in range(copies + 1):
            with tarfile.open(fileobj=cached.extractfile("4.1.3.tar.gz")) as release:
                _add(layer, release, f"copy-{copy}/" if copy else "testbed/", strip=1)
            if copy:
                with tarfile.open(root_files()) as debian:
                    _add(layer, debian, f"debian-{copy}/", strip=1)
    return path


def _add(layer: tarfile.TarFile, source: tarfile.TarFile, folder: str, strip: int) -> None:
    for member in source:
        if member.isreg() or member.isdir():
            content = source.extractfile(member) if member.isreg() else None
            member.name, member.pax_headers = folder + member.name.split("/", strip)[-1], {}
            layer.addfile(member, content)


def step_ms(megaflow: MegaFlow, script: list[str], **settings: str) -> float:
    """The median from one request to the next. The model is instant, so each step waits for the capture before it."""
    calls: list[float] = []
    with ScriptedModel(commands(*script, WRITE_ANSWER), keep=False, watch=lambda at, _: calls.append(at)) as model:
        megaflow.use_model(model)
        done = megaflow("run", "task", "--max-steps", len(script) + 2, "--json", **settings)
    assert [line["reward"] for line in done.lines] == [1], done.err
    return 1000 * statistics.median(later - earlier for earlier, later in pairwise(calls))


def fork_seconds(megaflow: MegaFlow, steps: int) -> tuple[float, float]:
    """From a fork's admission to the result of its first new action: restored, and then replayed."""
    script = commands(*edits(steps, then=f"; sleep {ACTIONS_SECONDS / steps}"), WRITE_ANSWER)
    with ScriptedModel(script, keep=False) as model:
        megaflow.use_model(model)
        [parent] = megaflow.start("run", "task", "--max-steps", steps + 2, "--json").finished(timeout=3600).lines
        forks = [
            megaflow.start("fork", parent["rollout_id"], "--step", steps, "--json", checkpoints=on).finished(3600)
            for on in ("true", "false")
        ]
    assert [line["reward"] for fork in forks for line in fork.lines] == [1, 1], forks[0].err
    events = megaflow.events()
    new = [event for event in events if event["data"].get("step") == steps + 1]
    admitted, acted = times_of(events, "rollout.admitted"), times_of(new, "action.executed")
    restored, replayed = (acted[it.lines[0]["rollout_id"]] - admitted[it.lines[0]["rollout_id"]] for it in forks)
    return restored, replayed


def measure(folder: Path, rounds: int, depths: list[int]) -> Iterator[str]:
    for copies in (9, 0):
        store = ImageStore(folder / f"images-{copies}").fill(django_layer(folder / "layer.tar", copies))
        with MegaFlow(folder / f"runs-{copies}") as megaflow:
            megaflow.use_local_images(store)
            write_task(megaflow.folder / "task", toml=LIMITS)
            yield f"On an image of {(root_files().stat().st_size + (folder / 'layer.tar').stat().st_size) >> 20} MB"
            for name, script in {"edits one file": edits(STEPS), "changes nothing": ["ls /testbed"] * STEPS}.items():
                pairs = [[step_ms(megaflow, script, checkpoints=on) for on in ("true", "false")] for _ in range(rounds)]
                on, off = map(statistics.median, zip(*pairs, strict=True))
                yield f"  a step that {name}: {on:.1f} ms, which is {on - off:.1f} more than with checkpoints off"
            for steps in () if copies else depths:
                restored, replayed = fork_seconds(megaflow, steps)
                yield f"  a fork at step {steps}: {restored:.2f} s, and {replayed:.1f} s with checkpoints off"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--fork-at", type=int, nargs="*", default=[100, 1000], metavar="STEP")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for line in measure(Path(folder), options.rounds, options.fork_at):
            print(line, flush=True)


if __name__ == "__main__":
    main()
