"""Finds Harbor task folders and reads them."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from megaflow.schemas.errors import BadInput, as_bad_input
from megaflow.schemas.tasks import Solution, Stage, Task, Verifier
from megaflow.tasksets import folders, harbor_config
from megaflow.tasksets.bundles import Bundler, FileEntry
from megaflow.tasksets.folders import child
from megaflow.tasksets.harbor_config import StepSection, TaskConfig, VerifierSection
from megaflow.tasksets.harbor_environment import COMPOSE_FILE, Definition
from megaflow.tasksets.harbor_startup import SetupStep, as_setup
from megaflow.tasksets.loaded import MAX_INSTRUCTION_BYTES, Loaded
from megaflow.tasksets.selection import TaskCandidate

MAX_CONFIG_BYTES = 256 * 2**10
VERIFIER_SECONDS = 600

SIGNS_OF_A_TASK = ("task.toml", "instruction.md", "task.yaml", "tests/test.sh")
PUBLISHED = "/logs/artifacts"
"""Harbor hands this folder back without being asked."""

# Benchmarks open their instructions with comments that mark them as test data. Harbor hides these from the agent.
CANARY = re.compile(r"\A\s*+(?:[ \t]*(?:<!--.*canary.*-->|#.*canary.*)[ \t]*(?:\n|\Z))+", re.IGNORECASE)
UNUSUAL_INTERPRETER = re.compile(rb"#!(?![ \t]*(/usr)?/bin/(env +)?(ba)?sh[ \t]*(\n|\Z))")


def candidates(path: Path) -> Iterator[TaskCandidate]:
    found = list(_find(path, above=()))
    if not found:
        raise BadInput(
            f"{path}: no tasks here; a task is a folder with task.toml, instruction.md and tests/test.sh. "
            "For a data set, name its .parquet, .jsonl or .json files"
        )
    for folder in found:
        yield _candidate(folder)


def _candidate(folder: Path) -> TaskCandidate:
    """A task that is refused goes by its folder's name, so that a filter can leave it out."""
    config = None
    with suppress(BadInput):
        config = _config(folder)
    return TaskCandidate(
        partial(_load, folder, config), {}, (config.task.name if config else "") or folder.resolve().name
    )


def _load(folder: Path, config: TaskConfig | None) -> Loaded:
    with as_bad_input(folder):
        reader = _Reader(folder, config or _config(folder), Bundler(str(folder)))
        return Loaded(reader.read(), str(folder), reader.bundler.archives)


def _find(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    if any(_part(folder, sign) for sign in SIGNS_OF_A_TASK):
        yield folder
    elif (real := folder.resolve()) not in above:
        for path in sorted(folder.iterdir()):
            if path.is_dir() and not path.name.startswith(".") and path.name != "__MACOSX":
                yield from _find(path, (*above, real))


def _part(task: Path, name: str) -> Path | None:
    first, _, rest = name.partition("/")
    path = child(task, first)
    return _part(path, rest) if path and rest else path


def _required(folder: Path, name: str, task: Path) -> Path:
    path = child(folder, name)
    if path is None or not folders.resolve_inside(path, task).is_file():
        raise BadInput(f"{folder}: the {'task' if folder == task else 'step'} has no {name}")
    return path


def _config(task: Path) -> TaskConfig:
    path = _required(task, "task.toml", task)
    with as_bad_input(path, ValueError):
        return harbor_config.parse(folders.text(path, task, MAX_CONFIG_BYTES))


@dataclass(frozen=True)
class _Reader:
    task: Path
    config: TaskConfig
    bundler: Bundler

    def read(self) -> Task:
        config = self.config
        first, *later = config.plan
        if not config.steps and (stray := child(self.task, "steps")):
            raise BadInput(f"{stray}: task.toml lists no [[steps]]")
        definition = Definition(self.task, self._own("environment"), config.environment, self.bundler)
        hands_back = bool(config.artifact_paths or first.verifier.is_separate)
        files, setup_steps = self._preparation(first)
        environment = definition.environment(
            network=(first.agent.network_mode or config.environment.network) == "public",
            user=first.agent.user,
            files=files,
            setup_steps=setup_steps,
        )
        return Task(
            name=config.task.name or self.task.resolve().name,
            environment=environment,
            artifacts=list(dict.fromkeys([*config.artifact_paths, PUBLISHED])) if hands_back else [],
            stages=[self._stage(step, definition) for step in later],
            reward_of=config.multi_step_reward_strategy,
            **self._work(first, definition),
        )

    def _own(self, name: str) -> Path:
        return child(self.task, name) or self.task / name

    def _folder(self, step: StepSection) -> Path:
        if not self.config.steps:
            return self.task
        folder = _part(self.task, f"steps/{step.name}")
        if folder is None:
            raise BadInput(f"{self.task}: task.toml lists the step {step.name!r}, and steps/ has no such folder")
        return folder

    def _stage(self, step: StepSection, definition: Definition) -> Stage:
        entries, setup_steps = self._preparation(step)
        setup, healthcheck = as_setup(setup_steps)
        files = self.bundler.bundle(entries, str(self._folder(step))) if entries else None
        return Stage(name=step.name, files=files, setup=setup, healthcheck=healthcheck, **self._work(step, definition))

    def _preparation(self, step: StepSection) -> tuple[list[FileEntry], list[SetupStep]]:
        """What a step adds to the working folder, and what has to succeed before its agent starts."""
        workdir = child(self._folder(step), "workdir") if self.config.steps else None
        entries = folders.entries(workdir, self.task) if workdir else []
        entries = [
            folders.runnable(replace(it, name="setup.sh")) if it.name.lower() == "setup.sh" else it for it in entries
        ]
        setup_steps: list[SetupStep] = ['bash "$PWD/setup.sh"'] if any(it.name == "setup.sh" for it in entries) else []
        return entries, [*setup_steps, step.healthcheck.check] if step.healthcheck else setup_steps

    def _work(self, step: StepSection, definition: Definition) -> dict[str, Any]:
        """The fields that a task and its later stages both have."""
        folder = self._folder(step)
        if path := child(folder, "trajectory.json") or child(self.task, "trajectory.json"):
            raise BadInput(f"{path}: tasks that start from a trajectory are not supported")
        return {
            "instruction": self._instruction(folder),
            "verifier": self._verifier(step, definition),
            "solution": self._solution(folder) or self._solution(self.task),
            "agent_timeout": step.agent.timeout_sec,
        }

    def _instruction(self, folder: Path) -> str:
        path = _required(folder, "instruction.md", self.task)
        instruction = CANARY.sub("", folders.text(path, self.task, MAX_INSTRUCTION_BYTES)).lstrip("\n").rstrip()
        if not instruction:
            raise BadInput(f"{path}: the instruction is empty")
        return instruction

    def _solution(self, folder: Path) -> Solution | None:
        entries = self._scripts([child(folder, "solution")], "solve.sh")
        files = self.bundler.bundle(entries, str(child(folder, "solution"))) if entries else None
        return Solution(files=files, variables=self.config.solution.env) if files else None

    def _verifier(self, step: StepSection, definition: Definition) -> Verifier:
        section, folder = step.verifier, self._folder(step)
        tests = [child(it, "tests") for it in dict.fromkeys([self.task, folder])]
        environment = files = None
        if section.is_separate:
            definition = self._grader(section, tests)
            network = section.network_mode or definition.section.network
            environment = definition.environment(network=network == "public")
        if not definition.holds_tests:
            if not (entries := self._scripts(tests, "test.sh")):
                whole = "step" if self.config.steps else "task"
                raise BadInput(f"{folder}: the {whole} has no tests; add tests/test.sh")
            files = self.bundler.bundle(entries, str(tests[-1] or tests[0]))
        return Verifier(
            files=files,
            timeout=section.timeout_sec or VERIFIER_SECONDS,
            variables=section.env,
            user=section.user or definition.main.user,
            environment=environment,
            min_rewards=step.min_reward,
        )

    def _grader(self, verifier: VerifierSection, tests: list[Path | None]) -> Definition:
        """An image that is the verifier's own holds its tests. Without one, it gets a fresh copy of the agent's."""
        agents = self.config.environment
        section = verifier.environment or agents.model_copy(update={"docker_image": "", "healthcheck": None})
        built = [it for it in tests if it and (child(it, "Dockerfile") or child(it, COMPOSE_FILE))]
        if section.docker_image or built:
            folder = built[-1] if built else self._own("tests")
            return Definition(self.task, folder, section, self.bundler, holds_tests=True)
        section = (verifier.environment or agents).model_copy(update={"docker_image": agents.docker_image})
        return Definition(self.task, self._own("environment"), section, self.bundler)

    def _scripts(self, layers: list[Path | None], main: str) -> list[FileEntry]:
        """The files of these folders, a later one's over an earlier one's."""
        present = [folder for folder in layers if folder]
        entries: list[FileEntry] = []
        for folder in present:
            found = list(map(folders.runnable, folders.entries(folder, self.task)))
            if ignore := next((it for it in found if it.name.rpartition("/")[2] == ".harborignore"), None):
                raise BadInput(f"{folder / ignore.name}: ignore files are not supported")
            script = child(folder, main)
            found = [replace(it, name=main) if script and it.name == script.name else it for it in found]
            entries = folders.overlaid(entries, found)
        if not entries:
            return []

        script = next(filter(None, (child(folder, main) for folder in reversed(present))), None)
        if script is None or not script.is_file():
            raise BadInput(f"{present[-1]}: has no {main}")
        if script.stat().st_size == 0:
            raise BadInput(f"{script}: the script is empty")
        return _as_its_first_line_says(entries, main)


def _as_its_first_line_says(entries: list[FileEntry], main: str) -> list[FileEntry]:
    """Harbor executes the script, and a sandbox hands it to bash, which would pass over `#!/bin/bash -e`."""
    script = next(entry for entry in entries if entry.name == main)
    if not UNUSUAL_INTERPRETER.match(script.read()):
        return entries
    starter = FileEntry(main, f'exec "${{0%/*}}/.{main}"\n'.encode())
    return folders.overlaid(entries, [replace(script, name=f".{main}"), starter])
