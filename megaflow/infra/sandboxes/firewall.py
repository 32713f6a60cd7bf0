"""The nftables rules, inside a sandbox's own network namespace, that leave it the public internet and nothing else."""

import os
import re
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from ipaddress import IPv4Network, collapse_addresses
from pathlib import Path

from megaflow.schemas.networks import PRIVATE_NETWORKS, Destination

CLOSED = "private addresses and the host's own are closed, unless host.open_networks names them"

_METADATA = ("169.254.0.0/16", "100.100.100.200", "168.63.129.16", "192.0.0.0/24")
"""Most clouds', Alibaba's, Azure's and Oracle's."""
_NOT_UNICAST = ("0.0.0.0/8", "127.0.0.0/8", "224.0.0.0/3")

# A reset and an ICMP error differ in the sandbox's counters: many libraries look for a metadata service and do without.
_RULES = """
table inet megaflow {{
    chain output {{
        type filter hook output priority 0; policy accept;
        oifname "lo" accept
        {accepted}
        ip daddr {{ {metadata} }} meta l4proto tcp reject with tcp reset
        ip daddr {{ {closed} }} reject with icmp type admin-prohibited
        meta nfproto ipv6 meta l4proto tcp reject with tcp reset
        meta nfproto ipv6 drop
    }}
}}
"""


@dataclass(frozen=True)
class Firewall:
    opened: Sequence[Destination] = ()
    closed: Sequence[str] = ()
    """More IPv4 networks, beside the private ones."""

    @property
    def is_off(self) -> bool:
        return Destination(IPv4Network("0.0.0.0/0"), None) in self.opened

    def rules(self, resolv_conf: str, neighbours: Iterable[str]) -> str:
        """`neighbours` are the networks next to the sandbox. This machine's addresses are closed with them."""
        resolvers = re.findall(r"(?m)^nameserver\s+(\d+(?:\.\d+){3})\s*$", resolv_conf)
        accepted = [*(Destination(IPv4Network(address), 53) for address in resolvers), *self.opened]
        closed = [*PRIVATE_NETWORKS, *_METADATA, *_NOT_UNICAST, *self.closed, *neighbours, *_own_addresses()]
        return _RULES.format(
            accepted="\n".join(map(_accept, accepted)), metadata=_as_set(_METADATA), closed=_as_set(closed)
        )


def find_program(name: str) -> str | None:
    """Debian keeps nft off a user's path."""
    return shutil.which(name, path=f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin")


def addresses_in(fib_trie: str) -> list[str]:
    """A machine's own IPv4 addresses, from the text of its /proc/net/fib_trie."""
    return re.findall(r"-- ([\d.]+)\n(?:\s+/.*\n)*?\s+/32 host LOCAL", fib_trie)


def _own_addresses() -> list[str]:
    path = Path("/proc/net/fib_trie")
    return addresses_in(path.read_text()) if path.exists() else []


def _accept(destination: Destination) -> str:
    port = f"meta l4proto {{ tcp, udp }} th dport {destination.port} " if destination.port else ""
    return f"ip daddr {destination.network} {port}accept"


def _as_set(networks: Iterable[str]) -> str:
    return ", ".join(map(str, collapse_addresses(IPv4Network(network, strict=False) for network in networks)))
