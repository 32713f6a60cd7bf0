"""Patches as the predictions that SWE-bench's harness reads."""

import json
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from megaflow.exports import Counts, Format
from megaflow.exports.candidates import ENDED, Candidate, LeftOut, Reason
from megaflow.schemas.rollouts import StopReason, Work


class SwebenchFormat(Format[dict[str, str | None]]):
    """The harness takes one prediction an instance. If another sample could stand in, outcomes would choose it."""

    statuses = ENDED
    first_sample_only = True
    _empty = 0

    async def open(self, path: Path, stack: ExitStack) -> None:
        """The harness goes by the suffix."""
        self._file = stack.enter_context(path.open("w"))
        self._before, self._between, end = ("[\n", ",\n", "\n]\n") if path.suffix == ".json" else ("", "\n", "\n")
        stack.callback(self._file.write, end)

    async def read(self, candidate: Candidate) -> dict[str, str | None]:
        entry, agent = candidate.entry, (await candidate.trajectory()).agent
        return {
            "rollout_id": entry.id,
            "run": entry.run,
            "instance_id": entry.task,
            "model_name_or_path": agent.model_name or agent.name,
            "model_patch": await _patch(candidate),
            "grading": entry.grading,
        }

    def write(self, piece: dict[str, str | None]) -> None:
        self._file.write(self._before + json.dumps(piece))
        self._before = self._between
        self._empty += not piece["model_patch"]

    def totals(self, rollouts: int, left_out: Counts) -> dict[str, Any]:
        return {"empty_patches": self._empty}

    def describe(self, rollouts: int) -> str:
        return f"{rollouts} predictions, each of its task's first sample; {self._empty} with an empty patch"


async def _patch(candidate: Candidate) -> str:
    entry, work = candidate.entry, Work(**(await candidate.trajectory()).extra.get("work") or {})
    if work.patch:
        try:
            return (await candidate.blob(work.patch.key)).decode()
        except UnicodeDecodeError:  # JSON cannot carry it, and with other bytes it would be another patch.
            raise LeftOut(Reason.NOT_UTF8) from None
    if work.problem or entry.stop_reason == StopReason.SANDBOX_WRECKED:  # The agent's fault counts against it.
        return ""
    raise LeftOut(Reason.NO_PATCH)
