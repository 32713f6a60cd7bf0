"""`firewall` prints the script that keeps a host's sandboxes from the bus."""

from megaflow.cli import options as o
from megaflow.cli.terminal import say
from megaflow.schemas.settings import Settings
from megaflow.wiring.boot import firewall_of


@o.setting_flags(deployment=["bus"])
async def firewall(settings: Settings) -> int:
    say(firewall_of(settings).rstrip())
    return 0
