"""`events` prints the chosen events of each log, and follows new ones."""

import asyncio
import fnmatch
from collections.abc import Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated

from typer import Option

from megaflow.bus import Record
from megaflow.cli.lookup import Found, find, where_to_start
from megaflow.cli.terminal import one_line, say, say_json, tell
from megaflow.projections import event_feed
from megaflow.projections.selection import EventSelection
from megaflow.projections.stored_rollouts import Offsets, onwards
from megaflow.projections.times import ago, moment
from megaflow.schemas import events as e
from megaflow.schemas.envelope import Event
from megaflow.schemas.errors import BadInput
from megaflow.schemas.settings import Settings
from megaflow.wiring.deployment import connect, every_log
from megaflow.wiring.monitor import open_monitor

SUMMARY_WIDTH = 120
SECONDS_IN_FLIGHT = 2
"""How long after `--until` an event from just before it is waited for."""


async def events(
    settings: Settings,
    run: Annotated[str | None, Option("--run", metavar="RUN", help="Only this run's, and its rollouts'.")] = None,
    rollout: Annotated[str | None, Option(metavar="ID", help="Only this rollout's.")] = None,
    types: Annotated[
        list[str] | None,
        Option("--type", metavar="TYPE", help="Only this type, or a family such as 'model.*'. May be repeated."),
    ] = None,
    since: Annotated[
        str | None,
        Option(metavar="TIME", help="From an age such as 10m, or a time in RFC 3339. With no offset, that is UTC."),
    ] = None,
    until: Annotated[str | None, Option(metavar="TIME", help="Before this age or time, when --follow ends.")] = None,
    follow: Annotated[bool, Option("--follow", "-f", help="Go on printing new ones.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print each as one JSON line.")] = False,
) -> int:
    now = datetime.now(UTC)
    selection = EventSelection(
        _types(types or ()), since=_time("--since", since, now), until=_time("--until", until, now)
    )
    if selection.since and selection.until and selection.since > selection.until:
        raise BadInput(f"--since {since} is later than --until {until}")
    if found := await _target(settings, run, rollout):
        selection.run, selection.rollout = found.run, found.rollout

    printer = Printer(settings, selection, found, as_json)
    await printer.print_past()
    if selection.undated:
        tell(f"left out for having no time: {selection.undated}")
    if follow and not (selection.until and selection.until <= now):
        with suppress(TimeoutError):
            async with asyncio.timeout(_seconds_to_follow(selection.until)):
                await printer.follow()
    return 0


def _types(patterns: Sequence[str]) -> frozenset[str]:
    chosen: set[str] = set()
    for pattern in patterns:
        if not (matches := fnmatch.filter(e.PAYLOADS, pattern)):
            families = {name.partition(".")[0] + ".*" for name in e.PAYLOADS}
            (nearest,) = get_close_matches(pattern.lower(), [*e.PAYLOADS, *families], 1, cutoff=0)
            raise BadInput(f"--type: there is no event type {pattern!r}; the nearest is {nearest}")
        chosen.update(matches)
    return frozenset(chosen)


def _time(flag: str, text: str | None, now: datetime) -> datetime | None:
    if text is None:
        return None
    if time := moment(text) or ago(text, now):
        return time
    raise BadInput(f"{flag}: {text!r} is neither an age such as 90s, 10m or 2d, nor a time such as {now:%FT%TZ}")


def _seconds_to_follow(until: datetime | None) -> float | None:
    return max((until - datetime.now(UTC)).total_seconds(), 0) + SECONDS_IN_FLIGHT if until else None


async def _target(settings: Settings, run: str | None, rollout: str | None) -> Found | None:
    of_run = await find(settings, run, runs=True) if run is not None else None
    if rollout is None:
        return of_run
    found = await find(settings, rollout, rollouts=True)
    if of_run and found.run != of_run.run:
        raise BadInput(f"the rollout {found.rollout} is of the run {found.run}, not {run}")
    return found


@dataclass
class Printer:
    settings: Settings
    selection: EventSelection
    found: Found | None
    as_json: bool
    _read: dict[Path | None, event_feed.Spans] = field(default_factory=dict)

    async def print_past(self) -> None:
        for log in self._logs():
            await self._past(log)

    async def follow(self) -> None:
        followed: set[Path | None] = set()
        async with asyncio.TaskGroup() as tails:
            while True:
                for log in set(self._logs()) - followed:
                    followed.add(log)
                    tails.create_task(self._tail(log))
                await asyncio.sleep(event_feed.DISCOVERY_INTERVAL)

    def _logs(self) -> Sequence[Path | None]:
        return [self.found.log] if self.found else every_log(self.settings)

    async def _past(self, log: Path | None) -> None:
        began = await self._beginning()
        async with connect(self.settings, log) as deployment:
            spans = await event_feed.spans(deployment.stream, self.selection)
            self._read[log] = {place: onwards(began, *place, span) for place, span in spans.items()}
            async with aclosing(event_feed.merged(deployment.stream, self._read[log], self.selection)) as deliveries:
                async for record, event in deliveries:
                    self._show(record, event)

    async def _beginning(self) -> Offsets:
        if not self.found:
            return {}
        log, run, rollout = self.found
        async with open_monitor(self.settings, log) as monitor:
            return await where_to_start(monitor, run, [rollout] if rollout else monitor.index.ids(run))

    async def _tail(self, log: Path | None) -> None:
        if log not in self._read:
            await self._past(log)
        async with connect(self.settings, log) as deployment:
            await event_feed.tail(deployment.stream, self._read[log], self.selection, self._show)

    def _show(self, record: Record, event: Event) -> None:
        if self.as_json:
            say_json(event.encode(topic=record.topic, partition=record.partition, offset=record.offset).decode())
            return
        time = moment(event.time)
        clock = time.time().isoformat("milliseconds") if time else "-"
        columns = (clock, 12), (record.topic, 16), (event.data.type, 17), (event.subject, 20)
        say("  ".join([*(one_line(text).ljust(width) for text, width in columns), _summary(event.data)]))


def _summary(data: e.Payload) -> str:
    request = data if isinstance(data, e.RolloutRequested) else getattr(data, "request", None)
    if request:
        return one_line(f"run={request.run} task={request.task.name} sample={request.sample} agent={request.agent}")
    fields = data.model_dump(exclude={"environment", "verifier", "solution", "rollout_id"}, exclude_defaults=True)
    return one_line(" ".join(f"{name}={value!r}" for name, value in fields.items()))[:SUMMARY_WIDTH]
