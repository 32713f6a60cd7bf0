"""`install` puts scaffolds on this machine ahead of their first rollout."""

from typing import Annotated

from typer import Argument

from megaflow.cli import options as o
from megaflow.cli.terminal import say
from megaflow.client.agent_programs import installed
from megaflow.infra.scaffolds import NAMES
from megaflow.schemas.errors import BadInput
from megaflow.schemas.programs import Program
from megaflow.schemas.settings import Settings


@o.setting_flags(deployment=())
async def install(
    settings: Settings,
    names: Annotated[list[str], Argument(metavar="AGENT...", help="Scaffolds, such as mini-swe-agent.")],
) -> int:
    own = {name: Program(command=it.command) for name, it in settings.agents.items() if it.command}
    if unknown := [name for name in names if name not in NAMES | own]:
        raise BadInput(f"there is no scaffold {unknown[0]!r}: choose from {', '.join(sorted(NAMES | own))}")
    for name in names:
        say(f"{name}: {', '.join(map(str, await installed(settings, name, own.get(name))))}")
    return 0
