"""Conversations as JSON Lines, for fine-tuning."""

import json
import re
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from megaflow.exports import Counts, Format
from megaflow.exports.candidates import Candidate, LeftOut, Reason
from megaflow.exports.conversations import Conversation, conversations_of
from megaflow.exports.sorted_events import SortedEvents
from megaflow.projections.stored_rollouts import fold_each
from megaflow.schemas.errors import BadInput

FROM_THE_ENTRY = ("run", "task", "group", "sample", "reward", "stop_reason", "grading")

UNSAFE = re.compile(r"[\x7f-\x9f\u2028\u2029]")
"""JSON allows these as they are, but terminals obey some, and some readers end a line at others."""


class ChatFormat(Format[list[bytes]]):
    _rows = 0

    async def open(self, path: Path, stack: ExitStack) -> None:
        self._spool = stack.enter_context(closing(SortedEvents(self.monitor, path.with_name("events"))))
        await self._spool.fill(self.run)
        self._file = stack.enter_context(path.open("wb"))

    async def read(self, candidate: Candidate) -> list[bytes]:
        """From its events, since a trajectory does not say which messages each call had."""
        entry = candidate.entry
        found = [it async for it in fold_each(self._spool.events(entry.id))]
        if not (found and found[0].ending and len(found[0].steps) == entry.steps):
            raise BadInput(f"the log no longer has all events of the rollout {entry.id}: --format atif needs none")
        if not (conversations := conversations_of(found[0])):
            raise LeftOut(Reason.NO_TURNS)
        shared = {"rollout_id": entry.id} | {name: getattr(entry, name) for name in FROM_THE_ENTRY}
        return [_line(shared | _row(it)) for it in conversations]

    def write(self, piece: list[bytes]) -> None:
        self._file.writelines(piece)
        self._rows += len(piece)

    def totals(self, rollouts: int, left_out: Counts) -> dict[str, Any]:
        return {"rows": self._rows}

    def describe(self, rollouts: int) -> str:
        return f"{rollouts} rollouts in {self._rows} rows"


def _line(row: dict[str, Any]) -> bytes:
    return UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", json.dumps(row, ensure_ascii=False)).encode() + b"\n"


def _row(conversation: Conversation) -> dict[str, Any]:
    """`datasets` fixes each column's type from a file's first rows.

    It keeps messages as free JSON because their keys differ, which `weight` ensures. Nothing ensures that of tools, so
    they are one text, which TRL parses. With no tools it is `null`, since Llama's template announces an empty list.
    """
    messages = [
        message | {"weight": int(place in conversation.trained)} if message["role"] == "assistant" else message
        for place, message in enumerate(conversation.messages)
    ]
    tools = json.dumps(conversation.tools or None, ensure_ascii=False)
    return {"steps": list(conversation.trained.values()), "messages": messages, "tools": tools}
