"""Token-exact training samples, as Parquet."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

from megaflow.consumers.weight_events import WeightHistories
from megaflow.domain.tokens.sequences import merge_rate, merging
from megaflow.exports import Counts, Format
from megaflow.exports.candidates import Candidate, LeftOut, Reason
from megaflow.exports.token_rows import rows_of
from megaflow.exports.token_tables import TokenTable
from megaflow.schemas.trajectories import Trajectory


class TokensFormat(Format[Trajectory]):
    _calls = _samples = _abandoned = 0

    async def open(self, path: Path, stack: ExitStack) -> None:
        self._histories = WeightHistories(self.monitor.stream)
        await self._histories.catch_up()
        self._table = stack.enter_context(TokenTable(path))

    async def read(self, candidate: Candidate) -> Trajectory:
        result = self.monitor.index.result(candidate.entry.id)
        if not (result and result.token_exact):
            raise LeftOut(Reason.NOT_EXACT)
        return await candidate.trajectory()

    def write(self, piece: Trajectory) -> None:
        is_abandoned = False
        for row in rows_of(piece, self._histories[piece.agent.model_name or ""]):
            self._table.add(row)
            self._samples += 1
            self._calls += len(row["steps"])
            is_abandoned = row["abandoned"]
        self._abandoned += is_abandoned

    def totals(self, rollouts: int, left_out: Counts) -> dict[str, Any]:
        return {
            "calls": self._calls,
            "samples": self._samples,
            "abandoned": self._abandoned,
            "not_graded": left_out.get(Reason.NOT_GRADED, 0),
            "not_exact": left_out.get(Reason.NOT_EXACT, 0),
            "merge_rate": merge_rate(self._calls, self._samples, rollouts),
        }

    def describe(self, rollouts: int) -> str:
        note = f"; {self._abandoned} marked as sampled from abandoned weights" if self._abandoned else ""
        return merging(self._calls, self._samples, rollouts) + note
