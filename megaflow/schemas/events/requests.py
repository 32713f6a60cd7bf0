"""The events on `requests.<queue>`."""

from typing import Self

from megaflow.schemas.events.base import Payload
from megaflow.schemas.rollouts import Request


class RolloutRequested(Payload, Request):
    """Starts a rollout. Its id follows from `run`, `group`, the task's name, `sample` and `retry`."""

    type = "rollout.requested"

    def abridged(self) -> Self:
        return self.stand_in()
