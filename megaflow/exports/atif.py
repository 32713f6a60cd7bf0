"""Stored trajectories, laid out as the trials of a Harbor job."""

import json
import re
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from uuid import NAMESPACE_URL, uuid5

from megaflow.exports import Format
from megaflow.exports.candidates import ENDED, Candidate
from megaflow.schemas.trajectories import Trajectory

TRIAL = re.compile(r"[\w.-]+__[0-9a-f]{20}", re.ASCII)
RESULT, TRAJECTORY = "result.json", "agent/trajectory.json"


class AtifFormat(Format[dict[str, bytes]]):
    statuses = ENDED
    is_folder = True

    async def open(self, path: Path, stack: ExitStack) -> None:
        path.mkdir()
        self._folder = path

    async def read(self, candidate: Candidate) -> dict[str, bytes]:
        stored, trajectory = await candidate.stored()
        task = re.sub(r"^\.|[^\w.-]", "_", candidate.entry.task, flags=re.ASCII)[:100]
        trial = f"{task}__{candidate.entry.id}"
        result = json.dumps(_result(trial, trajectory), indent=1).encode()
        return {f"{trial}/{TRAJECTORY}": stored, f"{trial}/{RESULT}": result}

    def write(self, piece: dict[str, bytes]) -> None:
        for name, data in piece.items():
            (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self._folder / name).write_bytes(data)


def is_trial(path: Path) -> bool:
    """Whether it has just what an export writes, and nothing that a person has added."""
    if not TRIAL.fullmatch(path.name) or path.is_symlink():
        return False
    return {it.relative_to(path).as_posix() for it in path.rglob("*")} == {RESULT, TRAJECTORY, "agent"}


def _result(trial: str, trajectory: Trajectory) -> dict[str, Any]:
    """Harbor's `TrialResult`, without which its tools pass a trial over."""
    agent, ours, totals = trajectory.agent, trajectory.extra, trajectory.final_metrics
    task, is_graded = {"path": ours["task"]}, ours["status"] == "graded"
    fault = {
        "exception_type": ours["cause"] or ours["status"],
        "exception_message": ours["error"] or "",
        "exception_traceback": "",
        "occurred_at": ours["ended"],
    }
    return {
        "id": str(uuid5(NAMESPACE_URL, uri := f"megaflow:{ours['run']}/{trajectory.session_id}")),
        "task_name": ours["task"],
        "trial_name": trial,
        "trial_uri": uri,
        "task_id": task,
        "task_checksum": "",
        "config": {"task": task, "trial_name": trial, "agent": {"name": agent.name, "model_name": agent.model_name}},
        "agent_info": {
            "name": agent.name,
            "version": agent.version,
            "model_info": agent.model_name and {"name": agent.model_name},
        },
        "agent_result": {
            "n_input_tokens": totals.total_prompt_tokens,
            "n_cache_tokens": totals.total_cached_tokens,
            "n_output_tokens": totals.total_completion_tokens,
            "cost_usd": totals.total_cost_usd,
        },
        "verifier_result": {"rewards": {"reward": ours["reward"]}} if is_graded else None,
        "exception_info": None if is_graded else fault,
        "started_at": trajectory.steps[0].timestamp,
        "finished_at": ours["ended"],
    }
