"""metrics.jsonl, and the TensorBoard curves that are drawn from it."""

import json
import os
from pathlib import Path
from typing import Any

from torch.utils.tensorboard import SummaryWriter

from megaflow import BadInput

Line = dict[str, Any]


class MetricsLog:
    def __init__(self, output: Path, step: int) -> None:
        """What was written after `step` is forgotten, because those steps are taken again."""
        self._path, curves = output / "metrics.jsonl", output / "tensorboard"
        kept = self._cut(step)
        self.evaluated = {line["step"] for line in kept if line["kind"] == "evaluation"}
        for earlier in curves.glob("events.out.tfevents.*"):
            earlier.unlink()
        self._curves = SummaryWriter(str(curves))
        for line in kept:
            self._draw(line)

    def _cut(self, step: int) -> list[Line]:
        kept, size = [], 0
        with self._path.open("a+b") as file:
            file.seek(0)
            try:
                while (text := file.readline()).endswith(b"\n") and (line := json.loads(text))["step"] <= step:
                    kept.append({"kind": None} | line)
                    size += len(text)
            except (ValueError, LookupError, TypeError):
                raise BadInput(f"{self._path}: line {len(kept) + 1} is damaged: remove it") from None
            file.truncate(size)
        return kept

    def add(self, line: Line) -> None:
        with self._path.open("a") as file:
            print(json.dumps(line), file=file, flush=True)
            os.fsync(file.fileno())
        self._draw(line)

    def _draw(self, line: Line) -> None:
        for name, value in line.items():
            if name != "step" and isinstance(value, int | float):
                self._curves.add_scalar(f"{line['kind']}/{name}", value, line["step"])
        self._curves.flush()

    def close(self) -> None:
        self._curves.close()
