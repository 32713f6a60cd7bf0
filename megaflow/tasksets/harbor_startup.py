"""What Harbor does in a new container before the agent starts, as one set-up script and one last health check."""

import json
import re
import shlex
from collections.abc import Sequence
from contextlib import suppress

from megaflow.schemas.containers import Healthcheck

SetupStep = str | Healthcheck
"""A bash command that has to succeed, or a check to wait for."""

ENTRYPOINT_SECONDS = 10

# Harbor gives the entrypoint `sleep infinity`. Ours also says that it was reached, so the agent never races a script.
IDLE = ["sh", "-c", "echo >&8; exec sleep infinity"]

# Tasks with no health check count on the seconds that Harbor spends installing its agent. Ours would race their
# servers, so it waits until no other thread has been busy for a moment.
SETTLE = f"""\
SECONDS=0 calm=0
while ((calm++ < 3 && SECONDS < {ENTRYPOINT_SECONDS})); do
    sleep 0.1
    for thread in /proc/[0-9]*/task/*; do
        read -r stat < $thread/stat && [[ ${{stat##*) }} == [RD]* && ${{stat%% *}} != "$BASHPID" ]] && calm=0
    done 2>/dev/null
done"""

WAIT = """\
SECONDS=0 failures=0
until timeout {check.timeout:g} bash -c {command}; do
    if ((SECONDS < {period})); then sleep {check.start_interval:g}; continue; fi
    ((++failures < {check.retries})) || {{ echo 'a health check failed'; exit 1; }}
    sleep {check.interval:g}
done"""


def as_setup(setup_steps: Sequence[SetupStep | None]) -> tuple[str | None, Healthcheck | None]:
    given = [step for step in setup_steps if step]
    last = given[-1] if given and isinstance(given[-1], Healthcheck) else None
    return "\n".join(map(_script, given[:-1] if last else given)) or None, last


def _script(step: SetupStep) -> str:
    if isinstance(step, Healthcheck):
        return WAIT.format(check=step, command=shlex.quote(step.command), period=round(step.start_period))
    return f"{step} || exit"


def in_the_background(entrypoint: Sequence[str], command: Sequence[str] | None) -> str | None:
    """The container's own program, if it has one beside Harbor's idle command."""
    is_idle = command is None or bool(re.fullmatch(r"(sh -c )?(sleep infinity|tail -f /dev/null)", " ".join(command)))
    if is_idle and not entrypoint:
        return None
    start = f"{shlex.join([*entrypoint, *(IDLE if is_idle else command or [])])} </dev/null >/dev/null 2>&1"
    begin = f"read -t {ENTRYPOINT_SECONDS} < <(exec 8>&1; {start} &)" if is_idle else f"{start} &"
    return f"{{ {begin}\n{SETTLE}\n:; }}"


def entrypoint_of(dockerfile: str) -> list[str]:
    """The one that the last stage states or takes from an earlier stage. A base image's is not known here."""
    text = re.sub(r"\\[ \t]*\n", "", re.sub(r"(?m)^[ \t]*#.*\n", "", dockerfile))
    stages: dict[str, list[str]] = {}
    stage = ""
    for instruction, rest in re.findall(r"(?im)^[ \t]*(from|entrypoint)[ \t]+(\S.*)", text):
        if instruction.lower() == "entrypoint":
            stages[stage] = _words(rest.strip())
        else:
            base, *alias = [word for word in rest.lower().split() if not word.startswith("--")] or [""]
            stage = alias[-1] if alias else ""
            stages[stage] = stages.get(base, [])
    return stages.get(stage, [])


def _words(argument: str) -> list[str]:
    with suppress(ValueError, RecursionError):
        if isinstance(words := json.loads(argument), list):
            return [] if words == [""] else [str(word) for word in words]
    return ["/bin/sh", "-c", argument]
