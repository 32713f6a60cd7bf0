"""The Agent protocol: a pure function from the steps so far to the next move."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from megaflow.domain.rollout.steps import Action, Step
from megaflow.schemas.models import Prompt, Reply
from megaflow.schemas.rollouts import Request, StopReason


@dataclass(frozen=True)
class AskModel:
    """Ask the model for the next step."""


@dataclass(frozen=True)
class Act:
    step: int
    action: int
    command: str
    timeout: float
    with_solution: bool = False


@dataclass(frozen=True)
class Stop:
    reason: str


Move = AskModel | Act | Stop


class Exchange(NamedTuple):
    """A tool call and what the agent was told of it."""

    id: str
    name: str
    arguments: dict[str, Any]
    observation: str | None
    """None if the rollout ended first."""
    action: Action | None


class Agent(Protocol):
    """It keeps no state: any worker may be asked for any rollout's next move."""

    def objection(self, request: Request) -> str | None:
        """Why this agent cannot take the request, if it cannot."""

    def move(self, request: Request, steps: Sequence[Step]) -> Move:
        """Called only when every action in `steps` has its outcome."""

    def prompt(self, request: Request, steps: Sequence[Step]) -> Prompt:
        """What the model sees after these steps."""

    def exchanges(self, step: Step) -> list[Exchange]:
        """A step's tool calls, for its trajectory."""


def lack_of_model(request: Request) -> str | None:
    """The objection of any agent that needs one."""
    return None if request.model else f"the {request.agent} agent needs a model: name one with --model"


def stop_after(last: Reply) -> Stop:
    return Stop(StopReason.after(last))


def observe(action: Action) -> str | None:
    """An action's outcome, as an agent is told it."""
    outcome = action.outcome
    if outcome is None:
        return None

    notes = []
    if outcome.timed_out:
        notes.append(f"[The command timed out after {action.request.timeout:g} s, and its processes were killed.]")
    elif outcome.exit_code or not outcome.output:
        notes.append(f"[Exit code {outcome.exit_code}.]")
    if outcome.shell_restarted:
        notes.append("[The shell ended. A new one has the same working folder and exported variables.]")
    if not notes:
        return outcome.output

    separator = "\n" if outcome.output and not outcome.output.endswith("\n") else ""
    return outcome.output + separator + "\n".join(notes)
