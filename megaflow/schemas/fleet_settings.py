"""The settings of hosts, and of the fleet that rents them."""

from typing import Literal

from pydantic import Field

from megaflow.schemas.alibaba_settings import AlibabaSettings
from megaflow.schemas.base import Count, Price, Seconds, Section
from megaflow.schemas.machines import UNLIMITED, Mode, Offer, Size
from megaflow.schemas.networks import DestinationText


class HostSettings(Section):
    cpus: float | None = Field(default=None, gt=0, le=10**5)
    """For a fixed host. Defaults to the machine's. An instance has those of its type."""
    memory_mb: Count | None = None
    """Defaults to the machine's."""
    disk_mb: int | None = Field(default=None, ge=1)
    """For sandboxes' own files, apart from images. Without it, disk limits nothing."""
    cpu_overcommit: float = Field(default=2, ge=1, le=1000)
    """How many CPUs may be promised to sandboxes for each real one."""
    memory_overcommit: float = Field(default=1, ge=1, le=100)
    """The same for memory. Above 1, a host that runs short moves its newest sandbox elsewhere."""
    reserved_memory_mb: int = Field(default=1536, ge=0)
    """Kept for the system, the engine and the host's own process."""
    open_networks: list[DestinationText] = []
    """Private addresses that sandboxes may reach, such as `10.1.2.3:3128` or `10.1.0.0/16`."""
    price: Price | None = None
    """Dollars an hour, for a fixed host."""
    instance: str | None = Field(default=None, min_length=1, max_length=100)
    """Set by the fleet: the cloud's id for this machine."""
    mode: Mode = "persistent"
    """Set by the fleet: which rollouts this machine is for."""

    def room(self, cpus: float, memory_mb: int, disk_mb: int | None) -> Size:
        """What such a machine may promise to sandboxes."""
        real_mb = max(0, memory_mb - self.reserved_memory_mb)
        return Size(
            millicpus=round(1000 * cpus * self.cpu_overcommit),
            memory_mb=round(real_mb * self.memory_overcommit),
            disk_mb=disk_mb or UNLIMITED,
            real_memory_mb=real_mb if self.memory_overcommit > 1 else None,
        )


class InstanceType(Section):
    cpus: float = Field(gt=0, le=10**5)
    """What the instance has."""
    memory_mb: Count
    """What the instance has."""
    disk_mb: int = Field(default=102_400, ge=1)
    """For sandboxes' own files. An instance's disk holds this, the images' budget and the system."""
    price: Price
    """Dollars an hour, on demand."""
    spot_price: Price | None = None
    """Dollars an hour. With it, this type is rented as spot first. It is used for costs, and is not a bid."""

    def room(self, host: HostSettings) -> Size:
        return host.room(self.cpus, self.memory_mb, self.disk_mb)


class FleetSettings(Section):
    cloud: Literal["ecs", "local"]
    """Where instances are rented."""
    types: dict[str, InstanceType] = Field(min_length=1)
    """By the cloud's name for each, the most wanted first."""
    zones: list[str] = Field(default=["local"], min_length=1)
    """The most wanted first."""
    max_instances: Count = 100
    """The most instances at once."""
    warm_instances: int = Field(default=0, ge=0)
    """Persistent instances that are kept even when nothing runs."""
    idle_seconds: float = Field(default=120, ge=0)
    """How long an empty persistent instance waits for work."""
    boot_timeout: Seconds = 600
    """An instance that has no working host for this many seconds, at boot or later, is destroyed."""
    lease_seconds: Seconds = 3600
    """How far ahead each instance's release time is kept, and so how long a dead deployment goes on costing money. On
    ECS it is at least 32 minutes."""
    reconcile_seconds: Seconds = 60
    """How often the cloud's list of instances is read, in case an event was lost."""
    docker_hosts: list[str] = []
    """On the local cloud, DOCKER_HOST values, one for each instance. Without them, instances share one engine."""
    alibaba: AlibabaSettings | None = None

    def price_of(self, offer: Offer) -> float | None:
        kind = self.types.get(offer.instance_type)
        return None if kind is None else kind.spot_price if offer.is_spot else kind.price
