"""The settings for making a host of an instance, and for keeping its sandboxes in."""

from typing import Annotated

from pydantic import Field, IPvAnyNetwork

from megaflow.schemas.base import Section

METADATA_URL = "http://100.100.100.200"

Origin = Annotated[str, Field(pattern=r"^https?://[A-Za-z0-9][A-Za-z0-9.-]*(:[0-9]{1,5})?$")]
"""It has no room for a password, since it may go into user data."""


class KmsSecret(Section):
    """A secret in Alibaba's KMS Secrets Manager."""

    name: str = Field(min_length=1)
    """The secret's name in Alibaba's KMS Secrets Manager."""
    region: str = Field(pattern=r"^[a-z0-9-]+$")
    """The secret's region."""
    endpoint: Origin | None = None
    """In place of `https://kms.REGION.aliyuncs.com`. With no way to the internet, use
    `https://kms-vpc.REGION.aliyuncs.com`."""


class BootSettings(Section):
    install: str | None = None
    """Bash that an instance runs first, as root. It is part of the user data, so it must hold no secret."""
    closed_networks: list[IPvAnyNetwork] = []
    """Closed to sandboxes, as the private ranges always are. Each is such as `203.0.113.0/24`."""
    metadata_url: Origin = METADATA_URL
    """Where an instance finds its metadata service. A RAM role takes it only from MEGAFLOW_BOOT__METADATA_URL, which
    the user data sets."""
