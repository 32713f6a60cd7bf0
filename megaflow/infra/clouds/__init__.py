"""The Cloud protocol, and the ways in which a cloud says no.

A call that gets no answer raises `Outage`, and may have taken effect. One that the cloud will never accept as it is,
for a wrong key or setting, raises `BadInput`.
"""

from collections.abc import Mapping, Sequence
from typing import Protocol

from megaflow.schemas.errors import MegaFlowError
from megaflow.schemas.machines import Instance, Order


class Throttled(MegaFlowError):
    """Too many calls. This one did nothing, and may be repeated later."""


class OutOfStock(MegaFlowError):
    """The order launched nothing, for want of stock or quota. Another offer may do."""


class Cloud(Protocol):
    """Rents instances that boot into hosts of one deployment. It neither sees nor touches any without that label."""

    async def launch(self, order: Order) -> list[str]:
        """Return the ids, which are fewer than asked for when stock is short. A repeat returns the same ones."""

    async def instances(self) -> list[Instance]:
        """All that exist. One that was launched a moment ago may be missing."""

    async def extend(self, instances: Sequence[str], release_at: float) -> None:
        """Put off their release. Those that are gone are passed over."""

    async def release(self, instances: Sequence[str]) -> None:
        """Destroy them. Those that are gone are passed over."""

    async def report(self, figures: Mapping[str, float]) -> None:
        """Send the fleet's figures to the cloud's own monitoring, if it has any and the settings ask for that."""
