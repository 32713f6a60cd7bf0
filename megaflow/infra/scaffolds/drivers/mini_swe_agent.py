# mypy: ignore-errors
"""Runs in the sandbox: `mini`, with its two kinds of environment made to execute right here, and able to resume."""

import json
import os
import signal
import subprocess
import sys
import time
from itertools import takewhile
from select import select

import inside
import plain_client

inside.settle(
    MSWEA_CONFIGURED="true",
    MSWEA_SILENT_STARTUP="1",
    MSWEA_COST_TRACKING="ignore_errors",
    MSWEA_MODEL_RETRY_STOP_AFTER_ATTEMPT="3",
    MSWEA_GLOBAL_CONFIG_DIR=str(inside.FOLDER),
)

from minisweagent.agents.default import DefaultAgent  # noqa: E402
from minisweagent.environments.docker import DockerEnvironment  # noqa: E402
from minisweagent.environments.local import LocalEnvironment  # noqa: E402
from minisweagent.models import get_model  # noqa: E402
from minisweagent.run import mini  # noqa: E402

LINGER = 2
"""Seconds for which `docker exec` waits for the output of what a command left in the background."""
KEPT_BYTES = 2 * 2**20
"""At each end of a flood of output, which here would count against the task's memory."""


class Agent(DefaultAgent):
    """Its default agent, which goes on from a conversation if it is given one."""

    def query(self):
        if not self.n_calls and (given := inside.FOLDER / "conversation.json").exists():
            self._resume(**json.loads(given.read_bytes()))
            given.unlink()
        return super().query()

    def _resume(self, messages, answered, seconds):
        self.messages, self.n_calls = messages, answered
        self._start_time -= seconds
        # Each reply that it refused left a user's message. So does a command's output, in text-based mode.
        errors = sum(1 for _ in takewhile(lambda it: it["role"] == "user", reversed(messages)))
        self.n_consecutive_format_errors = errors - (messages[-errors - 1]["role"] != "tool")

    def save(self, path, *more):
        """Writing the whole conversation at each step is the slowest part of a long rollout."""
        return super().save(None if str(path) == os.devnull else path, *more)


class Local(LocalEnvironment):
    def execute(self, *arguments, **options):
        with inside.task_variables():
            return super().execute(*arguments, **options)


class InContainer(DockerEnvironment):
    """What its Docker environment does, from within the container."""

    def __init__(self, **config):
        super().__init__(**config | {"image": ""})
        self._pipes = []  # They stay open for what commands left in the background.

    def _start_container(self):
        pass

    def execute(self, action, cwd="", *, timeout=None):
        try:
            code, data = self._run(action.get("command", ""), cwd or self.config.cwd, timeout or self.config.timeout)
            problem = ""
        except Exception as error:
            code, data = -1, getattr(error, "output", None) or b""
            problem = f"An error occurred while executing the command: {error}"
        text = data.decode(errors="replace").replace("\r\n", "\n").replace("\r", "\n")
        output = {"output": text, "returncode": code, "exception_info": problem}
        self._check_finished(output)
        return output

    def _run(self, command, cwd, timeout):
        process = subprocess.Popen(
            [*self.config.interpreter, command],
            cwd=cwd,
            env=inside.TASK_VARIABLES | self.config.env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        deadline = time.monotonic() + timeout
        data = self._read(process, deadline)
        try:
            code = process.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            raise subprocess.TimeoutExpired(process.args, timeout, data) from None
        return code if code >= 0 else 128 - code, data

    def _read(self, process, deadline):
        data = bytearray()
        while time.monotonic() < deadline:
            if process.poll() is not None:
                deadline = min(deadline, time.monotonic() + LINGER)
            if select([process.stdout], [], [], 0.1)[0]:
                if not (piece := os.read(process.stdout.fileno(), 2**16)):
                    return data
                data += piece
                if len(data) > 3 * KEPT_BYTES:
                    del data[KEPT_BYTES:-KEPT_BYTES]
        self._pipes.append(process.stdout)
        return data


def get_quickest_model(config):
    if plain_client.can_serve(config, inside.TASK_VARIABLES):
        sys.modules["litellm"] = plain_client
    return get_model(config=config)


def main():
    mini.get_model = get_quickest_model
    mini.app.pretty_exceptions_enable = False
    agent = mini.app(default_map={"output": os.devnull}, standalone_mode=False)
    ending = agent.messages[-1]["extra"]
    # Its default prompt has the model submit nothing, and leave its work in place.
    wants_patch = "FINAL_OUTPUT &&" in agent.config.system_template + agent.config.instance_template
    inside.report(ending["exit_status"], ending["submission"] if wants_patch else None)


if __name__ == "__main__":
    main()
