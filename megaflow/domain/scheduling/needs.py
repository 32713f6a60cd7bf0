"""What a task needs of a kind of sandbox. Submitters, agent workers and the scheduler all ask here."""

from collections.abc import Collection

from megaflow.schemas import events as e
from megaflow.schemas.rollouts import Request
from megaflow.schemas.sandbox_kinds import BUILT_IN, DEFAULT_IMAGE, IMAGES, PUSH, Kind
from megaflow.schemas.tasks import Environment, Task


def needs_of(task: Task, environment: Environment) -> list[str]:
    """The capabilities that one of the task's sandboxes needs: the agent's, or the grader's."""
    needed = {IMAGES: environment.needs_image, PUSH: task.pushes_image}
    needed[DEFAULT_IMAGE] = task.pushes_image and not environment.needs_image
    return [capability for capability, is_needed in needed.items() if is_needed]


def sandbox_request(request: Request, environment: Environment, number: int = 1) -> e.EnvRequested:
    """A request that names a built-in kind which cannot run this environment goes to any kind that can."""
    needs, named = needs_of(request.task, environment), BUILT_IN.get(request.sandbox or "")
    return e.EnvRequested(
        sandbox=number,
        kind=None if named and not named.serves(needs) else request.sandbox,
        needs=needs,
        size=environment.size,
        images=environment.image_keys,
        mode=request.mode,
    )


def unmet_need(task: Task, kinds: Collection[Kind]) -> str | None:
    """Why none of these kinds can run the task. With no kinds there is no telling."""
    for environment in filter(None, [task.environment, task.grader]):
        needs = needs_of(task, environment)
        if kinds and not any(kind.serves(needs) for kind in kinds):
            lacks = {
                IMAGES: f"run its image ({environment.image or 'built from its Dockerfile'}): see `megaflow doctor`",
                PUSH: "be pushed as an image: see `megaflow doctor`",
                DEFAULT_IMAGE: "be pushed unless it has an image: give the task one, or set default_image",
            }
            lacking = next((need for need in needs if not any(kind.serves([need]) for kind in kinds)), needs[-1])
            names = " or ".join(sorted({kind.name for kind in kinds}))
            return f"the task {task.name!r} cannot run here: the {names} sandbox cannot {lacks[lacking]}"
    return None
