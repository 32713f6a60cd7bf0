"""Prints each result, with `!r` so that a task's name cannot drive the terminal."""

from megaflow.events import EventRouter, TrajectoryStored, TypedEvent, application

router = EventRouter()


@router.on(TrajectoryStored)
async def show(event: TypedEvent[TrajectoryStored]) -> None:
    result = event.data
    print(result.run, repr(result.task), result.status, result.reward, flush=True)


app = application(router)
