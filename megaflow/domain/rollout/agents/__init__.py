"""The agents that a request may name."""

from collections.abc import Iterable

from megaflow.domain.rollout.agents.bash import Bash
from megaflow.domain.rollout.agents.checks import Nop, Oracle
from megaflow.domain.rollout.agents.one_shot import OneShot
from megaflow.domain.rollout.moves import Agent, lack_of_model
from megaflow.schemas.rollouts import Request

AGENTS: dict[str, Agent] = {"bash": Bash(), "one-shot": OneShot(), "oracle": Oracle(), "nop": Nop()}


def is_program(request: Request) -> bool:
    """Any agent that is not built in is one, whether or not its scaffold is installed here."""
    return request.agent not in AGENTS or bool(request.program and request.program.command)


def unknown(agent: str, scaffolds: Iterable[str]) -> str:
    """What a user is told of a name that is neither built in nor among the installed scaffolds."""
    names = ", ".join(sorted({*AGENTS, *scaffolds}))
    return f"unknown agent {agent!r}: choose from {names}, or give it a command under [agents.NAME]"


def objection(request: Request) -> str | None:
    """Why no agent can take this request, if none can."""
    suite = request.task.verifier.suite
    if suite and suite.fail_to_pass is None and request.agent not in ("oracle", "nop"):
        return f"task {request.task.name!r} has no FAIL_TO_PASS: `megaflow tasks check` derives it"
    if is_program(request):
        return lack_of_model(request)
    if request.program:
        return f"the {request.agent} agent is built in, and takes no config, arguments or variables"
    return AGENTS[request.agent].objection(request)
