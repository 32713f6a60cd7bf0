"""`dead-letters` lists the messages that workers could not read, or sends them again."""

import json
from typing import Annotated

from typer import Argument, Option

from megaflow.bus import Message
from megaflow.bus.backoff import persist
from megaflow.cli import options as o
from megaflow.cli.lookup import unknown
from megaflow.cli.terminal import one_line, say, say_json, tell
from megaflow.projections.deployment_state import DeadLetters
from megaflow.schemas.errors import BadInput
from megaflow.schemas.events import DeadLetter, MessageResent
from megaflow.schemas.settings import Settings
from megaflow.schemas.topics import DEAD_LETTERS
from megaflow.wiring.deployment import Deployment, connect, every_log


async def dead_letters(
    settings: Settings,
    ids: Annotated[list[str] | None, Argument(metavar="[ID]...", help="Only these.")] = None,
    resend: Annotated[bool, Option("--resend", help="Send them to their topics again.")] = False,
    as_json: o.Json = False,
) -> int:
    found = {}
    for log in every_log(settings):
        async with connect(settings, log) as deployment:
            found[log] = await DeadLetters(deployment.stream).unsent()
    known = [letter_id for letters in found.values() for letter_id in letters]
    for letter_id in set(ids or ()) - set(known):
        raise unknown(settings, "dead letter", letter_id, known)
    if not known:
        tell("no dead letters")

    for log, letters in found.items():
        chosen = {letter_id: letter for letter_id, letter in letters.items() if not ids or letter_id in ids}
        if resend and chosen:
            async with connect(settings, log) as deployment:
                for letter_id, letter in chosen.items():
                    await _resend(deployment, letter_id, letter)
        for letter_id, letter in chosen.items():
            if as_json:
                say_json(json.dumps({"id": letter_id, **letter.model_dump()}))
            else:
                what = "sent again" if resend else letter.reason
                say(one_line(f"{letter_id} {letter.topic}/{letter.partition}/{letter.offset}: {what}"))
    return 0


async def _resend(deployment: Deployment, letter_id: str, letter: DeadLetter) -> None:
    value = await persist(deployment.blobs.get, letter.blob) if letter.blob.startswith("dead-letters/") else None
    if value is None:
        raise BadInput(f"the message of dead letter {letter_id} is not in this blob store, at {letter.blob}")
    await persist(deployment.stream.bus.publish, [Message(letter.topic, letter.key, value)])
    await deployment.stream.post(DEAD_LETTERS, letter_id, MessageResent())
