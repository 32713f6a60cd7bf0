"""What befell a rollout besides its steps: its sandboxes, attempts, stages and weights."""

from collections.abc import Iterator
from typing import NamedTuple

from megaflow.domain.rollout.fold import apply
from megaflow.domain.rollout.state import RolloutState
from megaflow.schemas import events as e
from megaflow.schemas.envelope import Event
from megaflow.schemas.weights import Weights

DETAIL_LENGTH = 200


class Moment(NamedTuple):
    time: str
    attempt: int
    step: int
    """How many steps there were by then."""
    text: str
    is_incident: bool


class History:
    """It watches the agent service's fold, so it tells only of events that counted."""

    def __init__(self, rollout: RolloutState) -> None:
        self.rollout = rollout
        self.moments: list[Moment] = []
        self.control: e.VerifierFinished | None = None
        """The verifier's run without the agent's work, which settles whose fault a wreck is."""
        self._weights: Weights | None = None

    def apply(self, event: Event) -> bool:
        rollout = self.rollout
        attempt, step, incidents = rollout.attempt, len(rollout.steps), len(rollout.recovery.incidents)
        suspected_wreck, skipped = rollout.recovery.suspected_wreck, len(rollout.recovery.skipped_checkpoints)
        if not apply(rollout, event):
            return False

        if suspected_wreck and isinstance(event.data, e.VerifierFinished):
            self.control = event.data
        troubles = [_trouble(it.data) for it in rollout.recovery.incidents[incidents:]]
        for it in rollout.recovery.skipped_checkpoints[skipped:]:
            troubles.append(f"Step {it.step} cannot be restored: {it.reason[:DETAIL_LENGTH]}")
        if rollout.attempt > attempt:
            troubles.append(f"Attempt {rollout.attempt} begins, and the steps of attempt {attempt} are dropped")
        if rollout.recovery.suspected_wreck not in (suspected_wreck, None):
            troubles.append("The agent may have wrecked its sandbox or its tests, so both are tried without its work")
        self.moments += [Moment(event.time, attempt, step, text, False) for text in self._news(event.data)]
        self.moments += [Moment(event.time, attempt, step, text, True) for text in troubles]
        return True

    def _news(self, data: e.Payload) -> Iterator[str]:
        match data:
            case e.RolloutAdmitted():
                yield "Admitted"
            case e.EnvPlaced():
                instance = f", the instance {data.instance}" if data.instance else ""
                yield f"Sandbox {data.sandbox} placed on host {data.host}{instance}"
            case e.EnvReady():
                yield f"Sandbox {data.sandbox} ready{self._purpose()}"
            case e.ModelResponded() if (weights := data.reply.weights) and weights != self._weights:
                self._weights = weights
                yield f"Sampled with weights {version(weights)} from step {data.step}"
            case e.ModelFailed():
                yield f"The model's call for step {data.step} failed: {data.cause}"
            case e.StageStarted():
                yield f"Stage {data.stage + 1} started"
            case e.WorkCollected():
                yield "Work collected"
            case e.VerifierFinished():
                yield "The verifier gave " + ("no reward" if data.reward is None else f"{data.reward:g}")
            case e.RolloutGraded() | e.RolloutFailed() | e.RolloutCancelled():
                yield data.type.removeprefix("rollout.").capitalize()

    def _purpose(self) -> str:
        rollout = self.rollout
        if rollout.is_at_grader or rollout.recovery.suspected_wreck:
            return ", for grading"
        if (rebuilds := rollout.recovery.rebuilds) and rebuilds[-1].sandbox == rollout.sandbox.number:
            return f": {rebuilds[-1].summary[: 3 * DETAIL_LENGTH]}"
        done = sum(unit.outcome is not None for unit in rollout.units)
        return f", and is rebuilt by replaying {done:,} action{'s' * (done > 1)}" if done else ""


def version(weights: Weights) -> str:
    return f"v{weights.version}" + (f" of generation {weights.generation}" if weights.generation else "")


def _trouble(data: e.EnvLost | e.ActionExecuted | e.ModelRequested | e.ProgramExited) -> str:
    if isinstance(data, e.EnvLost):
        return f"Sandbox {data.sandbox} lost ({data.cause})" + (data.detail and f": {data.detail[:DETAIL_LENGTH]}")
    return f"Step {data.step} went otherwise in the replay"
