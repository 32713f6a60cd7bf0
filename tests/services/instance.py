"""A stand-in for an instance and its network: two private namespaces, joined to each other and to nothing else."""

import ctypes
import os
import shutil
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from socketserver import BaseRequestHandler, ThreadingTCPServer, ThreadingUDPServer

import pytest

from tests.services import unavailable
from tests.services.cli import wait_until
from tests.services.docker import IMAGE, root_files
from tests.services.fakes.ram_metadata import Metadata

# All are from the ranges that are set aside for documentation.
MACHINE, BUS, OTHER_BROKER, METADATA, RESOLVER, PRIVATE, OUTSIDE = (f"192.0.2.{n}" for n in (1, 9, 10, 65, 66, 67, 200))
PRIVATE_NETWORK = "192.0.2.66/31"
GATEWAY = "198.51.100.1"
MACHINE_6, NEIGHBOUR_6, GATEWAY_6 = "2001:db8:1::1", "2001:db8:1::2", "2001:db8:2::1"
BRIDGE = "sandboxes0"
CLONE_NEWNET = 0x40000000

MACHINE_SETUP = f"""
mount -t tmpfs run /run
mkdir /run/etc /run/work
mount -t overlay etc -o lowerdir=/etc,upperdir=/run/etc,workdir=/run/work /etc
rm -rf /etc/resolv.conf /etc/docker
echo 'nameserver {RESOLVER}' >/etc/resolv.conf
echo '{BUS} bus.test' >>/etc/hosts
echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad
echo 1 >/proc/sys/net/ipv6/conf/all/forwarding
ip link add {BRIDGE} type bridge
ip address add {GATEWAY}/24 dev {BRIDGE}
ip address add {GATEWAY_6}/64 dev {BRIDGE} nodad
"""

SYSTEMCTL = """#!/bin/bash
# Does what systemd does with a unit's commands, once. The service's output goes to /run/journal.
echo "$*" >>/run/systemctl.log
[[ $1 == start || " $* " == *" --now "* ]] || exit 0
commands=$(sed -n -E 's/^ExecStart(Pre)?=//p' "/etc/systemd/system/${!#}")
rm -f /run/status
setsid bash -c 'bash -ec "$1"; echo $? >/run/status' - "$commands" </dev/null >/run/journal 2>&1 &
"""


class Instance:
    """It has a Docker engine with a bridge, and an /etc and a /run of its own. What it starts ends with it."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self._stack = ExitStack()

    def __enter__(self):
        if os.geteuid() or not all(map(shutil.which, ("dockerd", "docker", "iptables", "ip", "nsenter", "curl"))):
            unavailable("a stand-in for an instance needs root, docker.io, iptables, iproute2 and curl")
        try:
            self._pid = self._hold("--mount-proc", "--pid", "--fork", "--kill-child")
            self._world = self._hold()
            self.root = Path(f"/proc/{self._pid}/root")
            self._wire()
            self._serve()
            self._start_engine()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._stack.close()

    def run(self, script, check=True, text=""):
        variables = {
            "PATH": f"/run/bin:{Path(sys.executable).parent}:{os.environ['PATH']}",
            "HOME": "/run",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        command = ["nsenter", "-t", str(self._pid), "--net", "--mount", "--pid", "bash", "-ec", script]
        done = subprocess.run(command, input=text, capture_output=True, text=True, env=variables)
        assert not (check and done.returncode), done.stderr
        return done

    def put_command(self, name, text):
        self.run(f"mkdir -p /run/bin; cat >/run/bin/{name}; chmod +x /run/bin/{name}", text=text)

    def read(self, path):
        file = self.root / path.removeprefix("/")
        return file.read_text() if file.exists() else ""

    def forget_rules(self):
        """As a reboot does. Docker's own are in other tables."""
        self.run("for tool in iptables ip6tables; do $tool -t mangle -F; $tool -t mangle -X; done")
        self.run("for setting in /proc/sys/net/bridge/bridge-nf-call-ip*; do echo 0 >$setting; done")

    def relay(self, port):
        """Make a server on the test's loopback answer on the instance's too."""
        self._listen(self._pid, ThreadingTCPServer, ("127.0.0.1", port), _Relay)

    def add_neighbour(self, address):
        """Make the world's servers answer at one more address."""
        subprocess.run(
            ["nsenter", "-t", str(self._world), "--net", "ip", "address", "replace", address, "dev", "eth0"], check=True
        )
        self.run(f"ip route replace {address} dev eth0")

    def restart_engine(self):
        self.run("pid=$(cat /run/docker.pid); kill $pid; while [[ -e /run/docker.pid ]]; do sleep 0.05; done")
        self._start_engine()

    def _hold(self, *options):
        """The namespaces last until this process closes the holder's input, or dies."""
        holder = subprocess.Popen(
            ["unshare", "--net", *options, "bash", "-c", "echo; read -r"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        self._stack.enter_context(holder)
        if not holder.stdout.readline():
            unavailable("this machine makes no network namespaces")
        pid = int(Path(f"/proc/{holder.pid}/task/{holder.pid}/children").read_text()) if options else holder.pid
        assert Path(f"/proc/{pid}/ns/net").readlink() != Path("/proc/self/ns/net").readlink()
        return pid

    def _wire(self):
        def configure(pid, *lines):
            batch = "\n".join([*lines, ""])
            subprocess.run(["nsenter", "-t", str(pid), "--net", "ip", "-batch", "-"], input=batch.encode(), check=True)

        self.run(MACHINE_SETUP)
        up = ("link set lo up", "link set dev eth0 up")
        configure(self._pid, f"link add name eth0 type veth peer name eth0 netns {self._world}", *up)
        configure(self._pid, f"address add {MACHINE}/24 dev eth0", f"address add {MACHINE_6}/64 dev eth0 nodad")
        configure(
            self._world,
            *up,
            *(f"address add {each}/24 dev eth0" for each in (BUS, OTHER_BROKER, METADATA, RESOLVER, PRIVATE, OUTSIDE)),
            f"address add {NEIGHBOUR_6}/64 dev eth0 nodad",
            f"route add 2001:db8:2::/64 via {MACHINE_6}",
        )
        self.put_command("systemctl", SYSTEMCTL)

    def _serve(self):
        self.metadata = self._stack.enter_context(_within(self._world, lambda: Metadata(METADATA, 80)))
        for pid, port in ((self._world, 9092), (self._world, 8000), (self._pid, 8000)):
            self._listen(pid, _EveryAddress, ("::", port), BaseRequestHandler)
        self._listen(self._world, ThreadingUDPServer, (RESOLVER, 53), _Resolver)

    def _listen(self, pid, kind, address, handler):
        server = self._stack.enter_context(_within(pid, lambda: kind(address, handler)))
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        self._stack.callback(server.shutdown)

    def _start_engine(self):
        options = f"--data-root /run/data --bridge {BRIDGE} --ipv6 --fixed-cidr-v6 2001:db8:2::/64"
        self.run(f"setsid dockerd {options} </dev/null >{self.folder}/dockerd.log 2>&1 &")
        log = self.folder / "dockerd.log"
        wait_until(
            lambda: not self.run("docker version", check=False).returncode or "failed to start" in log.read_text()
        )
        assert "failed to start" not in log.read_text(), log.read_text()[-1000:]
        self.run(f"docker image inspect {IMAGE} || docker import {root_files()} {IMAGE}")


def _within(pid, make):
    """A socket stays in the namespace of the thread that made it."""

    def enter_and_make():
        with Path(f"/proc/{pid}/ns/net").open() as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), CLONE_NEWNET) == 0
        return make()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(enter_and_make).result()


class _EveryAddress(ThreadingTCPServer):
    address_family = socket.AF_INET6
    request_queue_size = 64


class _Resolver(BaseRequestHandler):
    """The name outside.test has an address, and no other has."""

    def handle(self):
        query, connection = self.request
        question = query[12 : query.index(0, 12) + 5]
        is_known = question == b"\x07outside\x04test\0\0\x01\0\x01"
        record = b"\xc0\x0c\0\x01\0\x01\0\0\0\0\0\x04" + socket.inet_aton(OUTSIDE)
        head = query[:2] + bytes([0x81, 0x80, 0, 1, 0, is_known, 0, 0, 0, 0])
        connection.sendto(head + question + record * is_known, self.client_address)


class _Relay(BaseRequestHandler):
    def handle(self):
        with socket.create_connection(self.server.server_address) as far:
            threading.Thread(target=_copy, args=(far, self.request), daemon=True).start()
            _copy(self.request, far)


def _copy(source, target):
    with suppress(OSError):
        while data := source.recv(2**16):
            target.sendall(data)
        target.shutdown(socket.SHUT_RDWR)


@pytest.fixture(scope="module")
def instance(tmp_path_factory):
    with Instance(tmp_path_factory.mktemp("instance")) as stand_in:
        yield stand_in
