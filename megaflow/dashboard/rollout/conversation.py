"""A rollout's trajectory, arranged for a person to read."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from megaflow.dashboard.rollout.history import version
from megaflow.domain.rollout.file_changes import StepCheckpoints, checkpoints_by_step
from megaflow.domain.rollout.state import ProgramSegment, RolloutState
from megaflow.projections.changed_files import ChangedFile, listed_files
from megaflow.schemas import trajectories as atif
from megaflow.schemas.programs import Query
from megaflow.schemas.weights import Weights

CHARACTERS_A_LINE = 100


class Cut(NamedTuple):
    head: str
    left_out: int = 0
    """In characters."""
    tail: str = ""


class ShownText(NamedTuple):
    name: str
    """The last part of the address that serves it whole."""
    whole: str

    def cut(self, lines: int) -> Cut:
        """An output's end matters as much as its start, so the middle goes."""
        text, room = self.whole.rstrip(), lines * CHARACTERS_A_LINE
        head = "\n".join(text[: room // 2].split("\n")[: lines // 2])
        tail = "\n".join(text[-room // 2 :].split("\n")[-lines // 2 :])
        left_out = len(text) - len(head) - len(tail)
        return Cut(head, left_out, tail) if left_out > 2 * CHARACTERS_A_LINE else Cut(text)


class ShownCall(NamedTuple):
    tool: str | None
    """None for a shell."""
    input: ShownText
    is_malformed: bool
    output: ShownText | None
    exit_code: str | None
    has_timed_out: bool
    seconds: float | None


class ShownFiles(NamedTuple):
    listed: list[ChangedFile]
    left_out: int
    since: int
    """The first step whose changes they are."""


@dataclass
class ShownMessage:
    source: str
    """`task`, `system`, `user` or `agent`."""
    step: int
    """For any but the agent's, the step that it comes before."""
    stage: int
    text: ShownText
    reasoning: ShownText | None = None
    calls: list[ShownCall] = field(default_factory=list)
    metrics: atif.Metrics | None = None
    is_copied: bool = False
    """It was taken over from the rollout that this one forks, retries or regrades."""
    files: ShownFiles | None = None

    @property
    def weights(self) -> str | None:
        found = self.metrics and (self.metrics.extra or {}).get("weights")
        return version(Weights(**found)) if found else None

    def texts(self) -> Iterator[ShownText | None]:
        yield from (self.text, self.reasoning)
        for call in self.calls:
            yield from (call.input, call.output)


def conversation(rollout: RolloutState, trajectory: atif.Trajectory) -> list[ShownMessage]:
    messages: list[ShownMessage] = []
    codes, steps, begun = _reported_exit_codes(rollout), 0, -1
    origin, checkpoints = rollout.request.origin, checkpoints_by_step(rollout)
    inherited = 0 if not origin else len(origin.steps) if rollout.attempt == 1 else origin.forked
    for turn in trajectory.steps:
        stage = _stage_of(rollout, steps, begun, turn)
        name = str(turn.step_id)
        message = ShownMessage(turn.source, steps + 1, stage, ShownText(name, turn.message))
        if turn.source == "user" and begun < stage:
            message.source, begun = "task", stage
        elif turn.source == "agent":
            steps += 1
            message.reasoning = (
                ShownText(f"{name}-reasoning", turn.reasoning_content) if turn.reasoning_content else None
            )
            message.calls = list(_calls(turn, codes, rollout.is_program))
            message.metrics, message.is_copied = turn.metrics, steps <= inherited
            message.files = _files(checkpoints[steps]) if steps in checkpoints else None
        messages.append(message)
    return messages


def _files(step: StepCheckpoints) -> ShownFiles | None:
    left_out = sum(it.changes - len(it.written) - len(it.removed) for it in step.taken)
    return ShownFiles(listed, left_out, step.since) if (listed := listed_files(step.taken)) else None


def _stage_of(rollout: RolloutState, steps: int, begun: int, turn: atif.Turn) -> int:
    """A stage may have no steps, so each is entered by its own instruction."""
    reached = sum(stage.first_step <= steps for stage in rollout.stages) - 1
    return reached if turn.source == "agent" else min(reached, begun + 1)


def _reported_exit_codes(rollout: RolloutState) -> dict[str, str]:
    """A scaffold runs its own commands, and tells the model their exit codes."""
    codes: dict[str, str] = {}
    for unit in rollout.units:
        if isinstance(unit, ProgramSegment) and isinstance(query := unit.outcome, Query):
            answered = [it.get("tool_call_id", "") for it in query.messages if it.get("role") == "tool"]
            codes |= dict(zip(answered, query.exit_codes, strict=False))
    return codes


def _calls(turn: atif.Turn, codes: Mapping[str, str], is_program: bool) -> Iterator[ShownCall]:
    results = list(turn.observation.results if turn.observation else ())
    for index, call in enumerate(turn.tool_calls or ()):
        name = f"{turn.step_id}-{index}"
        result = results.pop(0) if results and results[0].source_call_id == call.tool_call_id else None
        outcome = (result.extra if result else None) or {}
        code = outcome.get("exit_code", codes.get(call.tool_call_id))
        malformed = (call.extra or {}).get("malformed_arguments")
        command = call.command
        yield ShownCall(
            tool=call.function_name if command is None else None,
            input=ShownText(f"{name}-input", (malformed or _arguments(call.arguments)) if command is None else command),
            is_malformed=malformed is not None,
            output=ShownText(f"{name}-output", _unwrapped(result.content, code, is_program)) if result else None,
            exit_code=None if code in (None, "") else str(code),
            has_timed_out=bool(outcome.get("timed_out")),
            seconds=outcome.get("seconds"),
        )


def _arguments(arguments: Mapping[str, Any]) -> str:
    """An editor's arguments are source code, which JSON would put on one line."""
    lines = []
    for name, value in arguments.items():
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        lines.append(f"{name}:\n{text}" if "\n" in text else f"{name}: {text}")
    return "\n".join(lines)


def _unwrapped(observation: str, code: object, is_program: bool) -> str:
    """Without the exit code, which is shown beside it. mini-swe-agent gives the model both as JSON."""
    if not is_program:
        return observation.removesuffix(f"[Exit code {code}.]")
    with suppress(ValueError, RecursionError):
        match json.loads(observation):
            case {"returncode": int(), "output": str(output), **rest} if not rest:
                return output
    return observation
