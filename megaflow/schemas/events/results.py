"""The events on `results`."""

from megaflow.schemas.events.base import Payload
from megaflow.schemas.rollouts import Result


class TrajectoryStored(Payload, Result):
    """A rollout's result, whatever its status. Keep the first of each subject: any later one says the same."""

    type = "trajectory.stored"
