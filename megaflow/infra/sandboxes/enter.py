"""A program that starts a command inside a running sandbox, with a /tests and a /logs/verifier of its own.

The command shares the sandbox's files, processes, network and limits. The two folders are mounts in a new mount
namespace. It also holds one harmless capability that the sandbox's own processes can never get, so the kernel refuses
them ptrace and its /proc/PID/{root,cwd,fd,mem,environ}, even if they are root's.

It starts outside the sandbox. Once inside it must load nothing, since the files there are the agent's.
Its input starts with a tar file for /tests, and the rest is the command's.
"""

# Importing pathlib would slow each start.
# ruff: noqa: PTH102, PTH112, PTH116, PTH123

import ctypes
import errno
import fcntl
import io
import json
import os
import shutil
import stat
import struct
import sys
import tarfile
from contextlib import suppress

PYTHON_OPTIONS = ("-I", "-S", "-X", "utf8")

ENDED = b"\x1eended\n"
"""Its last words, unless it failed for a reason that the sandbox had no part in."""

_NAMESPACES = ("ipc", "uts", "net", "pid", "mnt")
_NS_GET_USERNS = 0xB701
_CLONE_NEWNS = 0x20000
_MS_NOSUID, _MS_NODEV, _MS_BIND, _MS_REC, _MS_PRIVATE = 2, 4, 1 << 12, 1 << 14, 1 << 18
_SET_DUMPABLE, _SET_KEEPCAPS, _SET_SECCOMP, _CAPBSET_DROP, _SET_NO_NEW_PRIVS, _CAP_AMBIENT = 4, 8, 22, 24, 38, 47
_CAP_WAKE_ALARM = 35
_STORE = f"megaflow-{os.urandom(8).hex()}"

_libc = ctypes.CDLL(None, use_errno=True)


class _Refused(Exception):
    """The kernel or a security module does not allow a step."""


class _Request:
    pid: int
    """Of the sandbox's first process, which is a bash."""
    uid: int
    gid: int
    groups: list[int]
    filter: str
    """For system calls, in hexadecimal."""
    tar_bytes: int
    space_mb: int
    """For folders that are memory."""
    has_disk: bool
    """Whether the sandbox's own files are on a disk, with /sys mounted over one of its folders."""
    command: list[str]


class _Target:
    """What has to be read about the sandbox's first process while the machine's /proc is still in view."""

    def __init__(self, pid: int) -> None:
        self.proc = os.open("/proc", os.O_PATH)
        self.bash = os.open(f"/proc/{pid}/exe", os.O_PATH)  # By name, the agent could point us at our own program.
        self.status = dict(line.split(":\t", 1) for line in self.read(f"{pid}/status").splitlines() if ":\t" in line)
        self.variables = dict(it.split("=", 1) for it in self.read(f"{pid}/environ").split("\0") if it.find("=") > 0)
        cgroups = set(self.read(f"{pid}/cgroup").splitlines()) - set(self.read("self/cgroup").splitlines())
        self.cgroups = [os.open(_entrance_of(line), os.O_WRONLY) for line in cgroups]
        self.cgroup_namespace = os.open(f"/proc/{pid}/ns/cgroup", os.O_RDONLY)
        self.label = ""
        with suppress(OSError):
            if (label := self.read(f"{pid}/attr/current")) != self.read("self/attr/current"):
                self.label = label.strip("\0\n")

        opened = {name: os.open(f"/proc/{pid}/ns/{name}", os.O_RDONLY) for name in _NAMESPACES}
        opened = {"user": fcntl.ioctl(opened["mnt"], _NS_GET_USERNS), **opened}
        os.set_inheritable(opened["user"], False)
        own = {name: os.stat(f"/proc/self/ns/{name}") for name in opened}
        self.namespaces = [it for name, it in opened.items() if not os.path.samestat(os.fstat(it), own[name])]

    def read(self, path: str) -> str:
        with open(os.open(path, os.O_RDONLY, dir_fd=self.proc), "rb") as file:
            return os.fsdecode(file.read())

    def mount_of(self, descriptor: int) -> str:
        return self.read(f"self/fdinfo/{descriptor}").partition("mnt_id:")[2].split()[0]


class _Tar(io.RawIOBase):
    """The start of the input, and not a byte more."""

    def __init__(self, size: int) -> None:
        self._left = size

    def read(self, size: int = -1) -> bytes:
        data = os.read(0, min(size, self._left)) if self._left else b""
        self._left -= len(data)
        return data


def main(request: _Request) -> None:
    target = _Target(request.pid)
    sys.meta_path.clear()
    _join(target)
    with suppress(OSError):  # What the agent did to the sandbox can bring these about.
        covered = _mount_folders(target, request)
        _run(target, request)
        if covered is not None:
            with suppress(RecursionError):
                shutil.rmtree(_STORE, ignore_errors=True, dir_fd=covered)
    os.write(2, ENDED)


def _run(target: _Target, request: _Request) -> None:
    """This process stays outside the sandbox's limits and out of its sight, to tell how the command ended."""
    refusal, refusal_end = os.pipe()
    if not (child := os.fork()):
        try:
            _confine(target, request)
        except Exception as error:
            os.write(refusal_end, repr(error).encode())
        else:
            _unpack(_Tar(request.tar_bytes))
            os.execve(target.bash, request.command, target.variables)
        finally:
            os._exit(1)
    os.close(refusal_end)
    reason = os.read(refusal, 300)
    os.waitpid(child, 0)
    if reason:
        raise _Refused(reason.decode(errors="replace"))


def _entrance_of(cgroup: str) -> str:
    _, controllers, path = cgroup.split(":", 2)
    folder = controllers.removeprefix("name=") or ("unified" if os.path.isdir("/sys/fs/cgroup/unified") else "")
    return f"/sys/fs/cgroup/{folder}{path}/{'tasks' if controllers else 'cgroup.procs'}"


def _join(target: _Target) -> None:
    with suppress(PermissionError):
        os.setgroups([])
    for namespace in target.namespaces:
        _call("setns", namespace, 0)
    os.setresgid(0, 0, 0)
    os.setresuid(0, 0, 0)
    _call("prctl", _SET_DUMPABLE, 0)


def _mount_folders(target: _Target, request: _Request) -> int | None:
    """Return the folder that holds `_STORE`, unless they are memory."""
    root = os.open("/", os.O_PATH)
    _pin(target, root, "tests")
    _pin(target, _pin(target, root, "logs"), "verifier")
    _call("unshare", _CLONE_NEWNS)
    _call("mount", None, b"/", None, _MS_REC | _MS_PRIVATE, None)
    os.chdir("/")
    if request.has_disk:
        with suppress(OSError, _Refused):
            return _mount_from_disk(request)
    options = f"mode=755,uid={request.uid},gid={request.gid},size={request.space_mb}m".encode()
    for folder in (b"/tests", b"/logs/verifier"):
        _call("mount", b"tmpfs", folder, b"tmpfs", _MS_NOSUID | _MS_NODEV, options)
    return None


def _mount_from_disk(request: _Request) -> int:
    """Keep both in the folder that /sys is mounted over, which the sandbox's own processes have never had in reach."""
    _call("mount", b"/", b"/tests", None, _MS_BIND, None)  # Without the mounts below it.
    covered = os.open("/tests/sys", os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    os.mkdir(_STORE, dir_fd=covered)
    for name, folder in (("verifier", b"/logs/verifier"), ("tests", b"/tests")):
        source = f"/tests/sys/{_STORE}/{name}"
        os.mkdir(source)
        os.chown(source, request.uid, request.gid)
        _call("mount", source.encode(), folder, None, _MS_BIND, None)
    return covered


def _pin(target: _Target, parent: int, name: str) -> int:
    """Make a folder a mount point for the agent too. Otherwise it could remove or rename it, and our mount with it."""
    flags = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW
    with suppress(FileNotFoundError):
        if not stat.S_ISDIR(os.lstat(name, dir_fd=parent).st_mode):
            os.unlink(name, dir_fd=parent)
    with suppress(FileExistsError):
        os.mkdir(name, dir_fd=parent)
    folder = os.open(name, flags, dir_fd=parent)
    if target.mount_of(folder) == target.mount_of(parent):
        os.fchdir(folder)  # A path could meanwhile become a link to anywhere.
        _call("mount", b".", b".", None, _MS_BIND | _MS_REC, None)
        folder = os.open(name, flags, dir_fd=parent)
    if target.mount_of(folder) == target.mount_of(parent):
        raise OSError(f"something keeps moving the folder {name}")
    return folder


def _confine(target: _Target, request: _Request) -> None:
    os.setsid()
    for entrance in target.cgroups:
        os.write(entrance, b"0")
    _call("setns", target.cgroup_namespace, 0)
    if target.label:  # AppArmor's has its mode in brackets, and SELinux's has none.
        profile, bracket, _ = target.label.partition(" (")
        attribute = os.open("self/attr/exec", os.O_WRONLY, dir_fd=target.proc)
        os.write(attribute, f"exec {profile}".encode() if bracket else profile.encode())
    if target.status.get("NoNewPrivs") == "1":
        _call("prctl", _SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    if code := bytes.fromhex(request.filter):
        buffer = ctypes.create_string_buffer(code)
        _call("prctl", _SET_SECCOMP, 2, struct.pack("HP", len(code) // 8, ctypes.addressof(buffer)))

    mark = 1 << _CAP_WAKE_ALARM
    bounds = int(target.status["CapBnd"], 16) | mark
    for capability in range(int(target.read("sys/kernel/cap_last_cap")) + 1):
        if not bounds >> capability & 1:
            _call("prctl", _CAPBSET_DROP, capability)
    _call("prctl", _SET_KEEPCAPS, 1)
    with suppress(PermissionError):  # A local sandbox has no groups.
        os.setgroups(request.groups)
    os.setresgid(request.gid, request.gid, request.gid)
    os.setresuid(request.uid, request.uid, request.uid)
    held = mark if request.uid else bounds
    halves = [word >> shift & 0xFFFFFFFF for shift in (0, 32) for word in (held, held, mark)]
    _call("capset", struct.pack("Ii", 0x20080522, 0), struct.pack("6I", *halves))
    _call("prctl", _CAP_AMBIENT, 2, _CAP_WAKE_ALARM, 0, 0)


def _unpack(stream: _Tar) -> None:
    with tarfile.open(fileobj=stream, mode="r|") as tar:
        tar.extraction_filter = lambda member, _: member  # The host has checked its paths.
        for member in tar:
            member.uid, member.gid = os.getuid(), os.getgid()
            tar.extract(member, "/tests", numeric_owner=True)
    while stream.read(2**16):
        pass


def _call(name: str, *arguments: int | bytes | None) -> None:
    words = (ctypes.c_ulong(it) if isinstance(it, int) else it for it in arguments)
    if getattr(_libc, name)(*words):
        number = ctypes.get_errno()
        is_refused = number in (errno.EPERM, errno.EACCES, errno.ENOSYS)
        raise (_Refused if is_refused else OSError)(f"{name}: {os.strerror(number)}")


if __name__ == "__main__":
    asked = _Request()
    vars(asked).update(json.loads(sys.argv[1]))
    os.umask(0o022)
    try:
        main(asked)
    except Exception as failure:
        os.write(2, f"{failure}\n".encode(errors="replace"))
    os._exit(0)
