"""An agent that is a program in the sandbox: how it is set up, what it asks, and how it ends."""

from typing import Any

from pydantic import Field

from megaflow.schemas.actions import Outcome
from megaflow.schemas.base import Data
from megaflow.schemas.files import Files, Variables
from megaflow.schemas.models import Sampling

MAX_CONFIG_BYTES = 256 * 2**10
FOLDER = "/var/tmp/megaflow-agent"
"""Holds a program's own files in its sandbox."""


class Program(Data):
    config: str | None = Field(default=None, max_length=MAX_CONFIG_BYTES)
    """The text of the scaffold's own config file."""
    arguments: list[str] = []
    """More words for its command line."""
    variables: Variables = {}
    command: str | None = Field(default=None, min_length=1)
    """A user's own agent, as a bash command."""
    files: Files | None = None
    """Put in /agent for that command."""


class Mark(Data):
    """A cache marker. These move from call to call, so they are kept apart from the messages that they sit on."""

    path: list[int | str]
    cache_control: dict[str, Any]


class Query(Data):
    """A program's model call: the first `kept` messages of an earlier call, then `messages`."""

    parent: int | None = None
    """The step of that earlier call."""
    kept: int = Field(default=0, ge=0)
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None
    """None when they are the parent's, and so for `options`."""
    options: dict[str, Any] | None = None
    marks: list[Mark] = []
    asked: Sampling = Sampling()
    exit_codes: list[str] = []
    """Those that the scaffold reports in the new messages."""
    seconds: float = 0
    """How long the program ran since its last answer."""
    is_resumable: bool = False
    """The program can be started again at this call, from the call's messages alone."""

    @property
    def shape(self) -> object:
        """What a replay must keep for the recorded answer to serve. Outputs differ, in times and temporary names."""
        return self.kept, self.exit_codes, [(it.get("role"), it.get("tool_call_id")) for it in self.messages]


class Conversation(Data):
    """All that a program needs in order to go on from a call."""

    messages: list[dict[str, Any]]
    answered: int
    """How many of its calls came before this one."""
    seconds: float
    """How long it had run by then."""


class Exit(Data):
    outcome: Outcome
    """Its seconds are those since the program's last answer."""
    submitted: bool = False
    stop_reason: str = "finished"
    submission: str | None = None
    """The patch that it handed in, if its way of submitting makes one."""
    crash: str | None = None
    """Its own crash or API error. It fails the rollout, unless `stop_reason` says that it is the policy's doing."""

    @property
    def seconds(self) -> float:
        return self.outcome.seconds

    @property
    def is_failure(self) -> bool:
        return bool(self.crash) and self.stop_reason == "finished"

    @property
    def shape(self) -> object:
        return self.submitted, self.stop_reason, bool(self.crash)
