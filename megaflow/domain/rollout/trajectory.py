"""A rollout's result and ATIF trajectory, which follow from its events and nothing else."""

import hashlib
from collections.abc import Iterable
from typing import Any

from megaflow.domain.rollout.moves import Exchange
from megaflow.domain.rollout.spending import spent_by
from megaflow.domain.rollout.state import Incident, RolloutState
from megaflow.domain.rollout.steps import Step, calls_of
from megaflow.domain.rollout.transcripts import InputMessage, of_built_in, of_program
from megaflow.domain.tokens.sequences import merges
from megaflow.schemas import events as e
from megaflow.schemas import trajectories as atif
from megaflow.schemas.models import Reply, ToolCall
from megaflow.schemas.programs import Exit
from megaflow.schemas.rollouts import Recipe, Work
from megaflow.schemas.tokens import Tokens

AGENT_VERSION = "1"
"""Raised when a built-in agent's prompt, tool or observations change."""


def result_of(rollout: RolloutState, location: str, trajectory: bytes) -> e.TrajectoryStored:
    sha256 = hashlib.sha256(trajectory).hexdigest()
    return e.TrajectoryStored(**_summary(rollout), trajectory=location, trajectory_sha256=sha256)


def trajectory_of(rollout: RolloutState, told_by: str | None = None) -> atif.Trajectory:
    """`told_by` names a built-in agent to describe the steps, in the place of the rollout's own."""
    request = rollout.request
    is_program = rollout.is_program and not told_by
    entries, tools = of_program(rollout) if is_program else of_built_in(rollout, told_by or request.agent)

    origin, turns, steps = request.origin, [], 0
    for number, entry in enumerate(entries, 1):
        if isinstance(entry, InputMessage):
            time = None if steps else rollout.started or None
            turns.append(atif.Turn(step_id=number, timestamp=time, source=entry.role, message=entry.text))
        else:
            steps += 1
            turns.append(_turn(number, *entry, is_copied=bool(origin and steps <= origin.forked)))
    usage = [step.reply.usage for step in rollout.steps if step.reply]
    skipped = rollout.recovery.skipped_checkpoints

    return atif.Trajectory(
        session_id=rollout.id,
        agent=atif.AgentCard(
            name=request.agent,
            version=(rollout.opened and rollout.opened.agent_version) or AGENT_VERSION,
            model_name=request.model,
            tool_definitions=tools or None,
            extra=request.model_dump(include=Recipe.model_fields.keys() - {"agent", "model"}),
        ),
        steps=turns,
        final_metrics=atif.FinalMetrics(
            total_prompt_tokens=_total(counts.prompt_tokens for counts in usage),
            total_completion_tokens=_total(counts.completion_tokens for counts in usage),
            total_cached_tokens=_total(counts.cached_tokens for counts in usage),
            total_cost_usd=_cost(rollout),
            total_steps=len(turns),
        ),
        extra={
            "format": atif.FORMAT,
            **_summary(rollout),
            "origin": origin and {"rollout": origin.rollout, "steps": len(origin.steps), "forked": origin.forked},
            "attempt": rollout.attempt,
            "agent_seconds": round(rollout.clock, 6),
            "ended": rollout.ended or None,
            "verifier": rollout.verifier and rollout.verifier.model_dump(exclude={"sandbox"}),
            "earlier_stages": [
                it.verifier and it.verifier.model_dump(exclude={"sandbox"}) for it in rollout.stages[:-1]
            ],
            "environment": rollout.opened and rollout.opened.model_dump(include={"image", "build_log"}),
            "work": rollout.work and rollout.work.model_dump(),
            "exit": last.model_dump() if isinstance(last := rollout.last_message, Exit) else None,
            "incidents": [_incident(incident) for incident in rollout.recovery.incidents],
            **({"rebuilds": [it._asdict() for it in rebuilds]} if (rebuilds := rollout.recovery.rebuilds) else {}),
            **({"skipped_checkpoints": [it._asdict() for it in skipped]} if skipped else {}),
            **({"overflow": rollout.stage.overflow} if rollout.stage.overflow else {}),
            **({"refusal": rollout.stage.refusal} if rollout.stage.refusal else {}),
        },
    )


def _summary(rollout: RolloutState) -> dict[str, Any]:
    ending, work = rollout.ending, rollout.work or Work()
    graded = ending if isinstance(ending, e.RolloutGraded) else None
    failed = ending if isinstance(ending, e.RolloutFailed) else None
    return {
        "rollout_id": rollout.id,
        "task": rollout.request.task.name,
        "status": ending.type.removeprefix("rollout.") if ending else "running",
        "stop_reason": graded and graded.stop_reason,
        "reward": graded and graded.reward,
        "steps": len(rollout.steps),
        "error": failed and f"{failed.cause}: {failed.detail}",
        "cause": failed and failed.cause,
        **rollout.request.model_dump(include={"run", "group", "sample", "retry"}),
        **_sampled(rollout),
        "cost": _cost(rollout),
        "spent": spent_by(rollout).model_dump(),
        "submitted": graded and rollout.has_submitted(graded.stop_reason),
        "grading": rollout.request.grading if rollout.request.task.repository else None,
        "patch": work.patch and work.patch.location,
        "artifacts": work.artifacts and work.artifacts.location,
        "image": work.image,
    }


def _sampled(rollout: RolloutState) -> dict[str, Any]:
    request = rollout.request
    calls = calls_of(rollout.steps, request.model)
    copied = request.origin.forked if request.origin else 0
    is_exact = bool(calls[copied:]) and all(calls[copied:])
    weights = [step.reply.weights for step in rollout.steps[copied:] if step.reply and step.reply.weights]
    return {
        "token_exact": is_exact,
        "training_samples": sum(steps[-1] > copied for steps in merges(calls)) if is_exact else 0,
        "weights": [it.model_dump() for it in dict.fromkeys(weights)],
    }


def _cost(rollout: RolloutState) -> float | None:
    is_priced = any(step.reply and step.reply.usage.cost is not None for step in rollout.steps)
    return round(rollout.calls.cost, 9) if is_priced else None


def _turn(number: int, step: Step, exchanges: list[Exchange], is_copied: bool) -> atif.Turn:
    reply = step.reply
    written: dict[int, ToolCall] = dict(enumerate(reply.tool_calls)) if reply else {}
    calls = [_call(exchange, written.get(index)) for index, exchange in enumerate(exchanges)]
    results = [
        atif.ObservationResult(source_call_id=exchange.id, content=exchange.observation, extra=_outcome(exchange))
        for exchange in exchanges
        if exchange.observation is not None
    ]
    return atif.Turn(
        step_id=number,
        timestamp=step.time or None,
        source="agent",
        model_name=step.model,
        message=reply.content if reply else "",
        reasoning_content=reply.reasoning if reply else None,
        tool_calls=calls or None,
        observation=atif.Observation(results=results) if results else None,
        metrics=_metrics(reply, step.seconds) if reply else None,
        is_copied_context=is_copied or None,
        llm_call_count=1 if reply else 0,
    )


def _metrics(reply: Reply, seconds: float) -> atif.Metrics:
    """ATIF's own field for a prompt's ids takes all of them at each step, so our delta is under `extra`."""
    tokens = reply.tokens
    more = {
        "tokens": tokens and tokens.model_dump(exclude={"output_ids", "logprobs"}, exclude_none=True),
        "weights": reply.weights and reply.weights.model_dump(),
        "sampling": reply.sampling and reply.sampling.model_dump(),
        "cache_write_tokens": reply.usage.cache_write_tokens,
        "thinking_blocks": reply.thinking_blocks,
        "provider_fields": reply.provider_fields,
    }
    return atif.Metrics(
        **reply.usage.model_dump(),
        cost_usd=reply.usage.cost,
        completion_token_ids=tokens.output_ids if tokens else None,
        logprobs=tokens.logprobs if tokens else None,
        extra={"seconds": seconds, "finish_reason": reply.finish_reason} | {k: v for k, v in more.items() if v},
    )


def tokens_of(turn: atif.Turn) -> Tokens | None:
    metrics = turn.metrics
    if not (metrics and metrics.extra and "tokens" in metrics.extra):
        return None
    return Tokens(**metrics.extra["tokens"], output_ids=metrics.completion_token_ids, logprobs=metrics.logprobs)


def _call(exchange: Exchange, written: ToolCall | None) -> atif.ToolCall:
    extra: atif.Extra = {}
    if written and not exchange.arguments and written.arguments != "{}":
        extra["malformed_arguments"] = written.arguments
    if written and written.extra_content:
        extra["extra_content"] = written.extra_content
    return atif.ToolCall(
        tool_call_id=exchange.id, function_name=exchange.name, arguments=exchange.arguments, extra=extra or None
    )


def _outcome(exchange: Exchange) -> atif.Extra | None:
    outcome = exchange.action.outcome if exchange.action else None
    return {**outcome.model_dump(exclude={"output"}), "timed_out": outcome.timed_out} if outcome else None


def _incident(incident: Incident) -> atif.Extra:
    kind = "sandbox_lost" if isinstance(incident.data, e.EnvLost) else "replay_differed"
    return {"kind": kind, "time": incident.time, **incident.data.model_dump()}


def _total(counts: Iterable[int | None]) -> int | None:
    known = [count for count in counts if count is not None]
    return sum(known) if known else None
