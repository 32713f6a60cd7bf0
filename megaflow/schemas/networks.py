"""The networks that are closed to sandboxes, and how a setting names a part of one to open."""

from ipaddress import IPv4Network
from typing import Annotated, NamedTuple

from pydantic import AfterValidator

PRIVATE_NETWORKS = ("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10", "169.254.0.0/16")
"""The fourth holds Alibaba's metadata service and its other inner services, and the fifth other clouds'."""


class Destination(NamedTuple):
    network: IPv4Network
    port: int | None
    """None for every port."""

    @classmethod
    def parse(cls, text: str) -> "Destination":
        address, colon, port = text.strip().partition(":")
        try:
            destination = cls(IPv4Network(address, strict=False), int(port) if colon else None)
        except ValueError:
            raise ValueError(f"{text!r} is not like 10.1.2.3, 10.1.2.3:8080 or 10.1.0.0/16") from None
        if destination.port is not None and not 0 < destination.port < 2**16:
            raise ValueError(f"{text!r} has a port that is not from 1 to 65535")
        if destination.network.is_loopback:
            raise ValueError(f"{text!r} is a sandbox's own loopback: have the server listen on another address")
        return destination


def _checked(text: str) -> str:
    Destination.parse(text)
    return text


DestinationText = Annotated[str, AfterValidator(_checked)]
