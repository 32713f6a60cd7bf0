"""Small tasks, requests and events for tests."""

from megaflow.schemas import events as e
from megaflow.schemas.actions import Outcome
from megaflow.schemas.checkpoints import Checkpoint
from megaflow.schemas.envelope import Event
from megaflow.schemas.models import Reply, ToolCall
from megaflow.schemas.tasks import Task

CHECK_ANSWER = '[ "$(cat /app/answer)" = 42 ] && r=1 || r=0; echo $r > /logs/verifier/reward.txt'
WRITE_ANSWER = "echo 42 > /app/answer"


def write_task(
    folder, test=CHECK_ANSWER, solution=WRITE_ANSWER, toml="", instruction="Write 42 to /app/answer.", **more
):
    """A Harbor task with no network. `more` maps further paths, with __ for /, to their text."""
    files = {
        "instruction.md": instruction,
        "task.toml": f'{toml}\n[environment]\nnetwork_mode = "no-network"\n' if "[environment]" not in toml else toml,
        "tests/test.sh": test,
        "solution/solve.sh": solution,
    }
    for path, text in (files | {name.replace("__", "/"): text for name, text in more.items()}).items():
        if text is not None:
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_text(text)
    return folder


def task(name="answer", **fields):
    files = {"verifier": {"files": {"text": {"test.sh": CHECK_ANSWER}}}}
    files["solution"] = {"files": {"text": {"solve.sh": WRITE_ANSWER}}}
    return Task(name=name, instruction="Write 42 to /app/answer.", **(files | fields))


def request(**fields):
    return e.RolloutRequested(**{"run": "run", "task": task(), "agent": "bash", "model": "scripted", **fields})


def event(data, subject="subject"):
    return Event.new("/test", subject, data)


def outcome(output="", exit_code=0, seconds=0.1):
    return Outcome(output=output, exit_code=exit_code, seconds=seconds)


def checkpoint(name, **fields):
    return Checkpoint(base=name, layers=[f"runs/run/checkpoints/rollout/{name}.tar.gz"], **fields)


def reply(*commands, **fields):
    calls = [ToolCall(id=f"call-{n}", name="bash", arguments=f'{{"command": "{it}"}}') for n, it in enumerate(commands)]
    return Reply(**{"tool_calls": calls, **fields})
