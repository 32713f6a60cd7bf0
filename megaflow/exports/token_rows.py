"""A trajectory's training samples, as rows for an export or for a trainer."""

from collections.abc import Iterator
from typing import Any

from megaflow.domain.rollout.trajectory import tokens_of
from megaflow.domain.tokens.sequences import routed_experts, samples
from megaflow.domain.tokens.weight_history import WeightHistory
from megaflow.schemas.trajectories import Trajectory, Turn
from megaflow.schemas.weights import Weights

UNKNOWN = -1
FROM_THE_RESULT = ("rollout_id", "run", "task", "group", "sample", "reward", "stop_reason")


def rows_of(trajectory: Trajectory, history: WeightHistory) -> Iterator[dict[str, Any]]:
    """The steps that a fork copied are trained on in their own rollout, so here they are only context."""
    turns = [turn for turn in trajectory.steps if turn.source == "agent"]
    calls = [tokens_of(it) if it.model_name in (None, trajectory.agent.model_name) else None for it in turns]
    own = {step: _weights(turn) for step, turn in enumerate(turns, 1) if not turn.is_copied_context}
    versions = {step: it.version for step, it in own.items() if it}
    generations = {step: it.generation for step, it in own.items() if it}
    shared = {name: trajectory.extra[name] for name in FROM_THE_RESULT}
    shared["grading"] = trajectory.extra.get("grading")
    shared["abandoned"] = any(history.is_abandoned(it, shared["run"]) for it in own.values() if it)

    for sample in samples(calls):
        last = sample.steps[-1]
        if last in own and (tokens := calls[last - 1]):
            mask = [int(step in own) for step in sample.sampled_in]
            yield shared | {
                "steps": [step for step in sample.steps if step in own],
                "input_ids": sample.input_ids,
                "loss_mask": mask,
                "logprobs": [it if is_on else 0.0 for it, is_on in zip(sample.logprobs, mask, strict=True)],
                "logprobs_kind": tokens.logprobs_kind,
                "versions": [versions.get(step, UNKNOWN) for step in sample.sampled_in],
                "generations": [generations.get(step, UNKNOWN) for step in sample.sampled_in],
                "routed_experts": routed_experts(calls, last),
            }


def _weights(turn: Turn) -> Weights | None:
    stamp = (turn.metrics.extra or {}).get("weights") if turn.metrics else None
    return Weights(**stamp) if stamp else None
