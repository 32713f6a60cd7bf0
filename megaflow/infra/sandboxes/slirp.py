"""A local sandbox's way to the network: slirp4netns carries the packets that its firewall lets out."""

import asyncio
import fcntl
import os
import re
import socket
import subprocess
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path

from megaflow.infra import stopwatch
from megaflow.infra.sandboxes import SandboxLost
from megaflow.infra.sandboxes.firewall import Firewall, find_program

_RESOLVER = "nameserver 10.0.2.3\n"
"""slirp4netns passes what comes to this address on to the machine's resolver."""
NS_GET_USERNS = 0xB701
_CAP_SYS_ADMIN = 21
_START_SECONDS = 60


def missing_programs(firewall: Firewall) -> list[str]:
    needed = ["slirp4netns"] if firewall.is_off else ["slirp4netns", "nft", "nsenter"]
    return [name for name in needed if not find_program(name)]


def resolv_conf() -> str:
    with suppress(OSError):
        searches = re.findall(r"(?m)^(?:search|domain)\s.*\n", Path("/etc/resolv.conf").read_text(errors="replace"))
        return _RESOLVER + "".join(searches)
    return _RESOLVER


class Slirp:
    """slirp4netns ends when the other end of `_line` closes, so it cannot outlive this process."""

    def __init__(self) -> None:
        self._line, self._far_end = socket.socketpair()
        self._line.setblocking(False)
        self._process: subprocess.Popen[bytes] | None = None
        self._loop = asyncio.get_running_loop()

    async def connect(self, pid: int, firewall: Firewall, when_ended: Callable[[], None]) -> None:
        """Give the network to the namespace of this process, in which no task's code may run until this returns."""
        try:
            with ExitStack() as stack:
                network = os.open(f"/proc/{pid}/ns/net", os.O_RDONLY)
                stack.callback(os.close, network)
                owner = fcntl.ioctl(network, NS_GET_USERNS)
                stack.callback(os.close, owner)
                await _until_loopback_is_up(pid)
                process = self._start(network, owner)
                if not firewall.is_off:
                    await asyncio.to_thread(_load, firewall.rules(_RESOLVER, []), network, owner)
                await self._until_ready(process)
        except (OSError, subprocess.SubprocessError) as error:
            await self.close()  # A build goes on without the network, and must not have one with no firewall.
            raise SandboxLost(str(error) or "slirp4netns did not answer in time") from error
        self._loop.add_reader(self._line, self._notice_end, when_ended)

    def _notice_end(self, when_ended: Callable[[], None]) -> None:
        self._loop.remove_reader(self._line)
        when_ended()

    async def close(self) -> None:
        if self._line.fileno() >= 0:
            self._loop.remove_reader(self._line)
        self._line.close()
        self._far_end.close()
        if self._process and self._process.returncode is None:
            self._process.kill()
            await asyncio.to_thread(self._process.communicate)

    def _start(self, network: int, owner: int) -> subprocess.Popen[bytes]:
        line, ready = self._far_end.fileno(), self._far_end.dup()  # It closes the one that it says `ready` on.
        command = [
            *(find_program("slirp4netns") or "slirp4netns", "--configure", "--mtu=65520", "--disable-host-loopback"),
            *("--enable-seccomp", f"--ready-fd={ready.fileno()}", f"--exit-fd={line}", "--netns-type=path"),
            *([] if os.geteuid() else ["--enable-sandbox"]),  # It gives up root's files and capabilities.
            *(f"--userns-path=/proc/self/fd/{owner}", f"/proc/self/fd/{network}", "eth0"),
        ]
        with self._far_end, ready:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                pass_fds=(line, ready.fileno(), network, owner),
                start_new_session=True,
                env={},
            )
        return self._process

    async def _until_ready(self, process: subprocess.Popen[bytes]) -> None:
        async with stopwatch.timeout(_START_SECONDS):
            if not await self._loop.sock_recv(self._line, 1):
                raise OSError(_first_line((await asyncio.to_thread(process.communicate))[1], "slirp4netns"))


async def _until_loopback_is_up(pid: int) -> None:
    """Bubblewrap fails if slirp4netns has brought it up first."""
    async with stopwatch.timeout(_START_SECONDS):
        while "127.0.0.0/8" not in Path(f"/proc/{pid}/net/fib_trie").read_text():
            await asyncio.sleep(0.001)


def _load(rules: str, network: int, owner: int) -> None:
    command = [
        *(find_program("nsenter") or "nsenter", f"--net=/proc/self/fd/{network}"),
        *([] if _is_admin() else [f"--user=/proc/self/fd/{owner}"]),
        *(["--preserve-credentials"] if os.geteuid() else []),
        *(find_program("nft") or "nft", "-f", "-"),
    ]
    done = subprocess.run(
        command, input=rules.encode(), capture_output=True, pass_fds=(network, owner), timeout=_START_SECONDS
    )
    if done.returncode:
        raise OSError(_first_line(done.stderr, "nft"))


@cache
def _is_admin() -> bool:
    """Root in a container is not, and has to join the sandbox's user namespace as a plain user does."""
    held = Path("/proc/self/status").read_text(errors="replace").partition("CapEff:")[2].split()[0]
    return bool(int(held, 16) >> _CAP_SYS_ADMIN & 1)


def _first_line(output: bytes, program: str) -> str:
    lines = [
        it for it in output.decode(errors="replace").splitlines() if not it.startswith(("WARNING", "sent", "received"))
    ]
    return f"{program} failed: {''.join(lines[:1])}"
