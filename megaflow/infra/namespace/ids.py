"""Which of the machine's user and group ids stand for those in a sandbox."""

import os
import pwd
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

COUNT = 65536
_UNUSED = 0x6FFF0000
"""The last block of the range that systemd sets aside for containers."""

Ranges = tuple[tuple[int, int, int], ...]
"""Each has its first id inside, its first id outside, and how many there are."""


@dataclass(frozen=True)
class IdMap:
    users: Ranges
    groups: Ranges

    @property
    def has_range(self) -> bool:
        """Otherwise root is the only user."""
        return sum(count for *_, count in self.users) > 1

    @property
    def root_outside(self) -> tuple[int, int]:
        return self.users[0][1], self.groups[0][1]

    @property
    def key(self) -> str:
        """Files that were written under one map have other owners under another."""
        return "-".join(str(outside) for _, outside, _ in self.users)

    def nested(self) -> "IdMap":
        """For a namespace inside this one, with the same ids."""
        return IdMap(*(tuple((inside, inside, count) for inside, _, count in it) for it in (self.users, self.groups)))

    def apply(self, pid: int) -> None:
        """To the new namespace of that process. A user's range is granted by the system's setuid programs."""
        if not self.has_range:
            Path(f"/proc/{pid}/setgroups").write_text("deny")
        for kind, ranges in (("uid", self.users), ("gid", self.groups)):
            if self.has_range and os.geteuid():
                words = [str(number) for each in ranges for number in each]
                subprocess.run([f"new{kind}map", str(pid), *words], check=True, capture_output=True)
            else:
                Path(f"/proc/{pid}/{kind}_map").write_text(map_text(ranges))


def map_text(ranges: Ranges) -> str:
    """As a process's uid_map or gid_map takes them."""
    return "".join("{} {} {}\n".format(*each) for each in ranges)


def id_maps() -> list[IdMap]:
    """Those that may work for this user, the best first."""
    uid, gid = os.geteuid(), os.getegid()
    if not uid:
        # In a pod with a user namespace of its own there are no higher ids. Root is then the last but two of them.
        high, low = ((0, _UNUSED, COUNT),), ((0, 65533, 1), (1, 1, 65532), (65534, 65534, 1))
        return [IdMap(high, high), IdMap(low, low)]
    alone = IdMap(((0, uid, 1),), ((0, gid, 1),))
    users, groups = _subordinate(Path("/etc/subuid"), uid), _subordinate(Path("/etc/subgid"), uid)
    return [IdMap(alone.users + users, alone.groups + groups), alone] if users and groups else [alone]


def _subordinate(path: Path, uid: int) -> Ranges:
    names = {str(uid)}
    with suppress(KeyError):
        names.add(pwd.getpwuid(uid).pw_name)
    with suppress(OSError, ValueError):
        for name, *numbers in (line.strip().split(":") for line in path.read_text(errors="replace").splitlines()):
            if name in names and len(numbers) == 2 and int(numbers[1]) >= COUNT - 1:
                return ((1, int(numbers[0]), COUNT - 1),)
    return ()
