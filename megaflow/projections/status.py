"""How a run stands, and which workers are up."""

from collections import Counter
from collections.abc import Collection
from datetime import UTC, datetime, timedelta

from pydantic import BaseModel

from megaflow.bus import Span
from megaflow.bus.stream import Stream
from megaflow.consumers.roster import SILENT
from megaflow.schemas import events as e
from megaflow.schemas import topics
from megaflow.schemas.rollouts import Result

FIRST_READ = 256


class Tally(BaseModel):
    run: str
    requested: int
    waiting: int
    running: int
    graded: int
    failed: int
    cancelled: int
    score: float
    """The mean reward over all requested rollouts, so that failures cannot raise it."""
    graded_score: float | None
    failures: dict[str, int]
    """By cause."""
    paused: str | None = None
    held_back: str | None = None
    """The quota that its waiting rollouts wait for."""

    @classmethod
    def of_counts(cls, run: str, statuses: Counter[str], causes: Counter[str], rewards: float) -> "Tally":
        requested, graded = statuses.total(), statuses["graded"]
        return Tally(
            run=run,
            requested=requested,
            waiting=statuses["waiting"],
            running=statuses["running"],
            graded=graded,
            failed=statuses["failed"],
            cancelled=statuses["cancelled"],
            score=rewards / requested if requested else 0,
            graded_score=rewards / graded if graded else None,
            failures=dict(causes.most_common()),
        )


def tally(run: str, requested: int, results: Collection[Result]) -> Tally:
    statuses = Counter[str](result.status for result in results) + Counter(waiting=requested - len(results))
    causes = Counter(result.cause for result in results if result.cause)
    return Tally.of_counts(run, statuses, causes, sum(result.reward or 0 for result in results))


async def workers(stream: Stream) -> dict[str, e.Heartbeat]:
    """Those whose last heartbeat is recent by this machine's clock."""
    start, end = (await stream.spans(topics.HEARTBEATS))[0]
    horizon = (datetime.now(UTC) - timedelta(seconds=SILENT)).isoformat()
    last: dict[str, e.Heartbeat] = {}
    size = FIRST_READ
    while start < end:  # Backwards, until a span holds nothing recent.
        span = Span(max(start, end - size), end)
        events = [it.event async for it in stream.read(topics.HEARTBEATS, 0, span) if it.event]
        if not (recent := [event for event in events if event.time > horizon]):
            break
        last = {it.subject: it.data for it in recent if isinstance(it.data, e.Heartbeat)} | last
        end, size = span.start, size * 2
    return {worker: beat for worker, beat in last.items() if beat.roles and beat.state != "stopped"}
