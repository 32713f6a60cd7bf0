"""The Scaffold protocol: how to install an agent's program, start it in a sandbox, and read how it ended."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.metadata import entry_points
from pkgutil import resolve_name
from typing import NamedTuple, Protocol

from megaflow.schemas.actions import Outcome
from megaflow.schemas.programs import Conversation, Exit, Program

NAMES = {
    "mini-swe-agent": "megaflow.infra.scaffolds.mini_swe_agent:MiniSweAgent",
    "swe-agent": "megaflow.infra.scaffolds.swe_agent:SweAgent",
    "openhands": "megaflow.infra.scaffolds.openhands:OpenHands",
    "qwen-code": "megaflow.infra.scaffolds.qwen_code:QwenCode",
    "claude-code": "megaflow.infra.scaffolds.claude_code:ClaudeCode",
} | {plugin.name: plugin.value for plugin in entry_points(group="megaflow.scaffolds")}


@dataclass(frozen=True)
class Kit:
    """What a host installs once, and mounts read-only at `root` in each sandbox that needs it."""

    name: str
    version: str
    conda: tuple[str, ...]
    """Packages from conda-forge."""
    script: str = ""
    """Then run by bash on the host, in the kit's folder, with its bin first on the path."""
    files: Mapping[str, str] = field(default_factory=dict)
    """Written there before the script runs, such as a list of pinned versions."""

    @property
    def root(self) -> str:
        return f"/opt/megaflow/{self.name}"


class Assignment(NamedTuple):
    instruction: str
    model: str
    url: str
    """Serves OpenAI's and Anthropic's APIs below /v1, on the sandbox's loopback."""
    key: str
    """It opens that endpoint and nothing else."""
    workdir: str
    repository: str | None
    """Its path, in a repository task."""
    folder: str
    """A writable one for the program's own files, apart from the task's."""
    program: Program
    conversation: Conversation | None = None
    """For a program that is resumed. Its first call must have these messages."""


class Start(NamedTuple):
    command: str
    """For bash, in the working folder. A user's `arguments` are added by the scaffold, where they belong."""
    variables: Mapping[str, str]
    files: Mapping[str, str]
    """Written to the assignment's folder first."""
    report: str | None = None
    """A bash command that prints what `exit` needs to know, run when the program has ended."""
    is_resumable: bool = False
    """It has one conversation, which only grows, and it can go on from that when the assignment has one."""


class Scaffold(Protocol):
    @property
    def kit(self) -> Kit | None: ...

    @property
    def memory_mb(self) -> int:
        """What the program itself needs, which is added to the task's limit."""

    @property
    def exit_code(self) -> re.Pattern[str] | None:
        """Finds a command's exit code in an observation, so that a replay that went otherwise is noticed."""

    def start(self, assignment: Assignment) -> Start:
        """Raise `BadInput` for a config that cannot be read."""

    def exit(self, outcome: Outcome, report: str) -> Exit:
        """Both come from the sandbox, so they may be anything. Any exception is taken for the program's crash."""


def crashed(outcome: Outcome) -> Exit:
    return Exit(outcome=outcome, crash=f"it exited with {outcome.exit_code}: {outcome.output[-1000:].strip()}")


def scaffold(agent: str, program: Program | None) -> Scaffold | None:
    """None for an agent that is no program."""
    place = "megaflow.infra.scaffolds.command:OwnCommand" if program and program.command else NAMES.get(agent)
    found: Scaffold | None = resolve_name(place)() if place else None
    return found
