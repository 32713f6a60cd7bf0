"""The settings for Alibaba Cloud."""

from typing import Annotated

from pydantic import Field

from megaflow.schemas.base import Section
from megaflow.schemas.boot_settings import Origin

Id = Annotated[str, Field(pattern=r"^[A-Za-z0-9._-]{1,128}$")]


class AlibabaSettings(Section):
    region: str = Field(pattern=r"^[a-z0-9-]{1,64}$")
    """Such as cn-hangzhou."""
    image_id: Id
    """The system image that instances boot."""
    security_group: Id
    """The id of the instances' security group."""
    vswitches: dict[str, Id] = Field(min_length=1)
    """An id for each of `fleet.zones`."""
    ram_role: Id
    """The name of the role that instances act as. They hold no key."""
    disk_category: Id = "cloud_essd"
    """The category of the system disk, which is an instance's only disk."""
    public_mbps: int = Field(default=0, ge=0, le=100)
    """From 1 to 100, each instance gets a public address, with this many Mbit/s outwards."""
    send_metrics: bool = False
    """Whether the fleet's figures go to CloudMonitor."""
    endpoint: Origin | None = None
    """In place of `https://ecs.REGION.aliyuncs.com`. With no way to the internet, use
    `https://ecs-vpc.REGION.aliyuncs.com`."""
    metrics_endpoint: Origin | None = None
    """In place of CloudMonitor's `https://metrics.REGION.aliyuncs.com`."""
