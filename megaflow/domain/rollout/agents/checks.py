"""The two agents that check a task and need no model."""

from collections.abc import Sequence

from megaflow.domain.rollout.moves import Act, Exchange, Move, Stop, observe
from megaflow.domain.rollout.steps import Step
from megaflow.schemas.models import Prompt
from megaflow.schemas.rollouts import Request, StopReason


class Nop:
    """Does nothing, so a sound task gives it 0."""

    def objection(self, request: Request) -> str | None:
        return None

    def move(self, request: Request, steps: Sequence[Step]) -> Move:
        return Stop(StopReason.FINISHED)

    def prompt(self, request: Request, steps: Sequence[Step]) -> Prompt:
        return Prompt(messages=[{"role": "user", "content": request.task.instruction}])

    def exchanges(self, step: Step) -> list[Exchange]:
        return [
            Exchange(f"call-{index}", "bash", {"command": action.request.command}, observe(action), action)
            for index, action in step.actions.items()
        ]


class Oracle(Nop):
    """Runs the reference solution, so a sound task gives it 1."""

    def objection(self, request: Request) -> str | None:
        return None if request.task.solution else f"task {request.task.name!r} has no solution for the oracle to apply"

    def move(self, request: Request, steps: Sequence[Step]) -> Move:
        task = request.task
        if steps or not task.solution:
            return Stop(StopReason.FINISHED)

        timeout = task.agent_timeout or request.action_timeout
        return Act(1, 0, task.solution.command, timeout, with_solution=True)
