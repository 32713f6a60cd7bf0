# mypy: ignore-errors
"""Runs in the sandbox: what `sweagent run` does, in a working folder that is ready as it stands."""

import os
import re
import shlex
import shutil
import sys
import traceback
from pathlib import Path

import inside

inside.settle(GIT_PYTHON_REFRESH="quiet", SWE_AGENT_LOG_STREAM_LEVEL="CRITICAL")
sys.path.append(f"{sys.prefix}/program")  # Not for its tools, which would import it and show the model its banner.

import pexpect  # noqa: E402
from sweagent.agent.agents import get_agent_from_config  # noqa: E402
from sweagent.environment.swe_env import SWEEnv  # noqa: E402
from sweagent.exceptions import ContextWindowExceededError, CostLimitExceededError  # noqa: E402
from sweagent.run.common import BasicCLI  # noqa: E402
from sweagent.run.run_single import RunSingleConfig  # noqa: E402

MAX_VARIABLE_BYTES = 100_000
"""With a variable of 128 KiB, Linux starts no command."""


class PatientShell(pexpect.spawn):
    """SWE-ReX gives its shell 1 s to start and 0.1 s to show a prompt, which a busy host does not keep to."""

    def expect(self, pattern, timeout=-1, **options):
        return super().expect(pattern, 30 if timeout in (0.1, 1) else timeout, **options)


class SandboxEnv(SWEEnv):
    def _init_deployment(self):
        if not os.access("/root", os.W_OK):
            sys.exit("SWE-agent keeps its tools in /root, where this task's user cannot write")
        shutil.rmtree("/root/tools", ignore_errors=True)  # An earlier stage's.
        Path("/root/model.patch").write_text("")  # Outside a git repository, `submit` fails without it.
        with inside.task_variables():
            super()._init_deployment()

    def _reset_repository(self):
        """Its own fetches from the network, and removes files that the task starts with."""
        self.communicate(f"cd {shlex.quote('/' + self.repo.repo_name)} && export ROOT=$(pwd -P)", check="raise")

    def set_env_variables(self, variables):
        """Its own types the instruction into a terminal, where a tab or a control character is a key."""
        script = "\n".join(f"export {name}={_quoted(value)}" for name, value in variables.items())
        self.communicate(f"source {inside.write('variables', script)}", check="raise")


def _quoted(value):
    return shlex.quote(str(value).replace("\0", "").encode()[:MAX_VARIABLE_BYTES].decode(errors="ignore"))


class Witness:
    """It ends with `exit_error` both when a model call fails and when a command kills its shell. This tells which."""

    def __init__(self, query):
        self.has_answer, self.crash, self._query = False, None, query

    def __call__(self, *arguments, **options):
        try:
            answer = self._query(*arguments, **options)
        except Exception as error:
            if not isinstance(error, ContextWindowExceededError | CostLimitExceededError):
                self.crash = f"{type(error).__name__}: {error}"
            raise
        self.has_answer = True
        return answer


def main():
    pexpect.spawn = PatientShell
    config = BasicCLI(RunSingleConfig).get_config()
    agent, environment = get_agent_from_config(config.agent), SandboxEnv.from_config(config.env)
    witness = agent.model.query = Witness(agent.model.query)
    agent.save_trajectory = lambda: None  # It would write every prompt so far after each step.

    environment.start()
    try:
        agent.run(environment, config.problem_statement, inside.FOLDER)
    except Exception:
        if not witness.has_answer:
            raise
        traceback.print_exc()  # What the agent left can trip it, as a submitted file that is not UTF-8 does.
    status = agent.info.get("exit_status") or "exit_error"
    inside.report(re.sub(r"submitted \((.*)\)", r"\1", status), crash=witness.crash)
    environment.close()


if __name__ == "__main__":
    main()
