"""The script that keeps sandboxes from the bus, the metadata service and the private network."""

import shlex
from collections.abc import Iterable, Sequence
from importlib.resources import files
from urllib.parse import urlsplit

from megaflow.schemas.boot_settings import BootSettings
from megaflow.schemas.networks import PRIVATE_NETWORKS, Destination

WEB_PORTS = {80, 443}


def firewall_script(brokers: Sequence[str], settings: BootSettings, opened: Sequence[Destination] = ()) -> str:
    """Brokers are `host:port`. Their ports are closed at every address, since a cluster has more than are named."""
    addresses = [urlsplit(f"//{broker}") for broker in brokers]
    hosts = [url.hostname for url in (*addresses, urlsplit(settings.metadata_url))]
    networks = [network for network in settings.closed_networks if network.version == 4]
    arrays: dict[str, Iterable[object]] = {
        "opened": [f"{it.network}:{it.port or ''}" for it in opened],
        "closed_hosts": [host for host in hosts if host and ":" not in host],
        "closed_networks": [*PRIVATE_NETWORKS, *networks],
        "closed_ports": sorted({url.port for url in addresses if url.port} - WEB_PORTS),
    }
    lines = [f"{name}=({shlex.join(map(str, values))})" for name, values in arrays.items()]
    return "\n".join(["#!/bin/bash", *lines, files(__package__).joinpath("firewall.bash").read_text()])
