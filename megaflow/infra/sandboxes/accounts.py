"""Who a user's name stands for in an image, by Docker's rules, and the commands by which root becomes that user."""

from dataclasses import dataclass
from functools import lru_cache


@dataclass(frozen=True)
class Account:
    uid: int = 0
    gid: int = 0
    groups: tuple[int, ...] = (0,)
    name: str = "root"
    home: str = "/root"

    @property
    def is_root(self) -> bool:
        return self.uid == self.gid == 0

    @property
    def owner(self) -> str:
        return f"{self.uid}:{self.gid}"

    def switches(self) -> dict[str, list[str]]:
        """Arguments for a program of util-linux, of coreutils and of BusyBox. Each then executes what follows."""
        groups = ",".join(map(str, self.groups))
        return {
            "setpriv": [f"--reuid={self.uid}", f"--regid={self.gid}", f"--groups={groups}"],
            "chroot": [f"--userspec={self.owner}", f"--groups={groups}", "--skip-chdir", "/"],
            "nsenter": ["-F", "-S", str(self.uid), "-G", str(self.gid)],
        }


ROOT = Account()


@dataclass(frozen=True)
class Accounts:
    """The text of /etc/passwd and /etc/group."""

    passwd: str = ""
    group: str = ""

    def find(self, user: str) -> Account | None:
        """A number need not be listed, and a user whose group is named has no others."""
        name, _, group = user.partition(":")
        users, groups = _rows(self.passwd, 6, numbers=(2, 3)), _rows(self.group, 4, numbers=(2,))
        name = name or "0"
        row = next((row for row in users if name in (row[0], row[2])), None)
        if row is None and name in ("root", "0"):
            row = ["root", "", "0", "0", "", "/root"]
        name, _, uid, gid, _, home, *_ = row or [name, "", name, "0", "", "/"]
        if group:
            gid = next((row[2] for row in groups if row[0] == group), group)
        if not (_is_id(uid) and _is_id(gid)):
            return None
        others = [] if group else [row[2] for row in groups if name in row[3].split(",")]
        return Account(int(uid), int(gid), tuple(map(int, dict.fromkeys([gid, *others]))), name, home or "/")

    def may_sudo(self, account: Account, sudoers: str) -> bool:
        groups = [f"%{row[0]}" for row in _rows(self.group, 4, numbers=(2,)) if int(row[2]) in account.groups]
        granted = {name for line in sudoers.splitlines() if "=" in line for name in line.split()[0].split(",")}
        return not granted.isdisjoint(["ALL", account.name, *groups])


@lru_cache(32)
def _rows(text: str, width: int, numbers: tuple[int, ...]) -> list[list[str]]:
    rows = (line.strip().split(":") for line in text.splitlines())
    return [row for row in rows if len(row) >= width and all(_is_id(row[column]) for column in numbers)]


def _is_id(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) <= 10 and int(text) < 2**31
