"""The output folder's checkpoints. One is whole from the moment that it has its name."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from megaflow import BadInput
from megaflow.training.trainer.config import TrainerConfig

FIXED = {"model", "weights", "seed", "samples", "temperature", "frozen_layers", "shuffle_rewards"}
"""What a resumed run may not change."""


class State(BaseModel):
    run: str
    step: int = 0
    """With the seed, it is all the random state that there is."""
    cursor: str | None = None
    fixed: dict[str, Any]


class Checkpoints:
    def __init__(self, config: TrainerConfig) -> None:
        self._config = config
        self._folder = Path(config.output, "checkpoints").absolute()
        self.draft = self._folder / "draft"
        """Where each step's weights are written, whether or not they become a checkpoint."""

    def of(self, step: int) -> Path:
        return self._folder / f"step-{step}"

    def is_due(self, step: int) -> bool:
        return step % self._config.checkpoint_every == 0 or step == self._config.steps

    @contextmanager
    def locked(self) -> Iterator[None]:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            lock = (self._folder / "lock").open("w")
        except OSError as error:
            raise BadInput(f"output: cannot write to {self._config.output}: {error.strerror}") from None
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise BadInput(f"output: another trainer is at work in {self._config.output}") from None
            yield

    def latest(self) -> State | None:
        if not (steps := self._steps()):
            return None
        path = self.of(steps[-1]) / "state.json"
        try:
            state = State.model_validate_json(path.read_bytes())
        except (OSError, ValidationError):
            raise BadInput(f"{path} is damaged: remove its folder to resume from the checkpoint before") from None
        for name, value in state.fixed.items():
            if name in FIXED and getattr(self._config, name) != value:
                raise BadInput(f"{name}: the run in {self._config.output} began with {value!r}: give another output")
        return state

    def clear_draft(self) -> None:
        shutil.rmtree(self.draft, ignore_errors=True)

    def commit(self, state: State) -> None:
        (self.draft / "state.json").write_text(state.model_dump_json())
        for path in [*self.draft.rglob("*"), self.draft]:
            _sync(path)
        self.draft.rename(self.of(state.step))
        _sync(self._folder)
        for step in self._steps()[: -self._config.keep_checkpoints]:
            self.of(step).rename(self.draft)  # So that a half-removed one has no name either.
            self.clear_draft()

    def _steps(self) -> list[int]:
        numbers = (path.name.removeprefix("step-") for path in self._folder.glob("step-*"))
        return sorted(int(number) for number in numbers if number.isdecimal())


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
