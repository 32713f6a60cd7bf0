# mypy: ignore-errors
"""Runs in the sandbox: one conversation with the SDK's default agent, tools and condenser."""

import argparse
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import inside
import yaml

parser = argparse.ArgumentParser(prog="openhands")
parser.add_argument("--config", action="append", type=lambda path: yaml.safe_load(Path(path).read_text()))
parser.add_argument("--max-iterations", type=int, default=500)
parser.add_argument("--max-reminders", type=int, default=10)
parser.add_argument("--no-stuck-detection", action="store_true")
options = parser.parse_args()

# Without tmux it falls back to another terminal, and without a UTF-8 locale bash mangles what is typed into one.
TMUX = {
    "PATH": f"{sys.prefix}/tools:{os.environ.get('PATH', os.defpath)}",
    "SHELL": "/bin/bash",  # The user's own may be nologin.
    "TMUX_TMPDIR": str(inside.FOLDER),  # Agents empty /tmp.
}
inside.TASK_VARIABLES = {"LANG": "C.UTF-8"} | inside.TASK_VARIABLES | TMUX
inside.settle(
    **TMUX,
    OH_PERSISTENCE_DIR=str(inside.FOLDER),
    OPENHANDS_SUPPRESS_BANNER="1",
    ALLOW_SHORT_CONTEXT_WINDOWS="1",
    LOG_LEVEL="ERROR",
    DEBUG="false",
)

from openhands.sdk import LLM, Agent, Conversation  # noqa: E402
from openhands.sdk.context.condenser.base import NoCondensationAvailableException  # noqa: E402
from openhands.sdk.conversation.exceptions import ConversationRunError  # noqa: E402
from openhands.sdk.event import ActionEvent, MessageEvent  # noqa: E402
from openhands.sdk.event.conversation_error import ConversationErrorEvent  # noqa: E402
from openhands.tools.preset.default import get_default_agent  # noqa: E402
from pydantic_core import PydanticSerializationError  # noqa: E402

REMINDER = "Nobody can answer you, so go on with the task. When it is done, or if you give up, call the `finish` tool."
FROM_REPLIES = (NoCondensationAvailableException, PydanticSerializationError, RecursionError, UnicodeError)
"""What a policy can make it raise, such as by half a surrogate pair in a tool's arguments."""


def agent_of(config, client):
    # It is not told the model's name, so it would ask any model to reason, and some refuse that.
    llm = LLM(**{"reasoning_effort": None} | config.pop("llm", {}) | client)
    default = get_default_agent(llm, cli_mode=True)
    fields = {name: getattr(default, name) for name in default.model_fields_set} | config
    kind = type(default.condenser).__name__
    if (given := config.get("condenser")) and given.get("kind", kind) == kind:
        fields["condenser"] = {**dict(default.condenser), **given, "kind": kind, "llm": default.condenser.llm}
    if unknown := config.keys() - Agent.model_fields.keys() - {"kind"}:
        sys.exit(f"The config has the field {min(unknown)!r}, which its agent does not know.")
    return Agent.model_validate(fields)


def last(conversation, *kinds):
    return next(event for event in reversed(conversation.state.events) if isinstance(event, kinds))


def converse(conversation):
    """As in its benchmarks, a reply with no tool call is answered, up to a limit."""
    for _ in range(options.max_reminders + 1):
        conversation.run()
        if (status := conversation.state.execution_status.value) == "error":
            return last(conversation, ConversationErrorEvent).code
        if status != "finished" or isinstance(last(conversation, ActionEvent, MessageEvent), ActionEvent):
            return status
        conversation.send_message(REMINDER)
    return "unanswered"


def on_terminals():
    """The name of each process that uses one, and whether it leads its session."""
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            name, _, rest = (process / "stat").read_text(errors="replace").partition("(")[2].rpartition(")")
            state, _, _, session, terminal, *_ = rest.split()
            outputs = (str((process / "fd" / number).readlink()) for number in "12")
            if state != "Z" and (terminal != "0" or any(it.startswith("/dev/pts/") for it in outputs)):
                yield name, session == process.name


def close_idle_terminal():
    """No checkpoint holds a terminal. But closing one that is in use would end a server that the tests may need."""
    if set(on_terminals()) == {("bash", True)}:
        for socket in inside.FOLDER.glob("tmux-*/*"):
            subprocess.run(["tmux", "-S", socket, "kill-server"], capture_output=True)
        deadline = time.monotonic() + 2
        while any(on_terminals()) and time.monotonic() < deadline:
            time.sleep(0.01)


def main(config, ours):
    conversation = Conversation(
        agent_of(config, ours["llm"]),
        workspace=ours["workspace"],
        persistence_dir=inside.FOLDER / "conversations",
        max_iteration_per_run=options.max_iterations,
        stuck_detection=not options.no_stuck_detection,
        visualizer=None,
    )
    with inside.task_variables():  # The first message opens its terminal.
        conversation.send_message(ours["instruction"])
    try:
        inside.report(converse(conversation))
    except ConversationRunError as error:
        cause = error.original_exception
        inside.report(type(cause).__name__, crash=None if isinstance(cause, FROM_REPLIES) else ascii(cause))


main(*options.config)
sys.stdout.flush()
with suppress(OSError):
    close_idle_terminal()
os._exit(0)  # Its own clean-up closes its terminal, whatever runs there.
