"""A system-call filter that refuses what Docker's does: the kernel's riskiest parts, which no task needs."""

import errno
import struct
from collections.abc import Callable
from functools import cache

_X86_64, _I386, _AARCH64 = 0xC000003E, 0x40000003, 0xC00000B7
_COLUMNS = {_X86_64: 0, _I386: 1, _AARCH64: 2}
_ARCHITECTURES = {"x86_64": (_X86_64, _I386), "aarch64": (_AARCH64,)}

_REFUSED: dict[str, tuple[int | None, ...]] = {
    "acct": (163, 51, 89),
    "add_key": (248, 286, 217),
    "bpf": (321, 357, 280),
    "delete_module": (176, 129, 106),
    "finit_module": (313, 350, 273),
    "init_module": (175, 128, 105),
    "kexec_file_load": (320, None, 294),
    "kexec_load": (246, 283, 104),
    "keyctl": (250, 288, 219),
    "mount": (165, 21, 40),
    "open_by_handle_at": (304, 342, 265),
    "perf_event_open": (298, 336, 241),
    "pivot_root": (155, 217, 41),
    "quotactl": (179, 131, 60),
    "reboot": (169, 88, 142),
    "request_key": (249, 287, 218),
    "setns": (308, 346, 268),
    "socketcall": (None, 102, None),  # A filter cannot read its arguments.
    "swapoff": (168, 115, 225),
    "swapon": (167, 87, 224),
    "syslog": (103, 103, 116),
    "umount2": (166, 52, 39),
    "unshare": (272, 310, 97),
    "userfaultfd": (323, 374, 282),
}
_CHOWNS = ((92, 93, 94, 260), (16, 95, 182, 198, 207, 212, 298), (54, 55))
_SETGROUPS = ((116,), (81, 206), (159,))
_CLONE, _SOCKET = (56, 120, 220), (41, 359, 198)

# From 425 on, numbers are the same everywhere. Programs fall back to older calls when these seem to be missing.
_MISSING = [*range(425, 434), 435, 442, 443]
"""io_uring, the new mount calls, and clone3, whose flags a filter cannot read."""
_NEWEST = 466
"""Later calls seem to be missing too, and so do those of x32."""

_NEW_NAMESPACES = 0x7E020000
_AF_ALG, _AF_VSOCK = 38, 40
"""The kernel's ciphers, and sockets to the hypervisor, which no network namespace holds back."""

_LOAD, _IF_EQUAL, _IF_GREATER, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x25, 0x45, 0x06
_NUMBER, _ARCHITECTURE, _FIRST_ARGUMENT = 0, 4, 16
_ALLOW, _FAIL_WITH = 0x7FFF0000, 0x00050000


@cache
def system_call_filter(machine: str, *, ignores_chown: bool = False) -> bytes:
    """Classic BPF for a machine as `uname -m` names it. It is empty for one whose numbers are not known here.

    Where root is the only user, a `chown` that does nothing lets package managers and tar work.
    """
    return _filter(machine, lambda column: _rules(column, ignores_chown))


def only_root_filter(machine: str) -> bytes:
    """For a build where root is the only user: `chown` and `setgroups` do nothing. Buildah adds a filter of its own."""

    def rules(column: int) -> bytes:
        ignored = (_when(_IF_EQUAL, number, _fail(0)) for number in (*_CHOWNS[column], *_SETGROUPS[column]))
        return b"".join([_instruction(_LOAD, _NUMBER), *ignored, _instruction(_RETURN, _ALLOW)])

    return _filter(machine, rules)


def _filter(machine: str, rules: Callable[[int], bytes]) -> bytes:
    if machine not in _ARCHITECTURES:
        return b""
    branches = [_when(_IF_EQUAL, each, rules(_COLUMNS[each])) for each in _ARCHITECTURES[machine]]
    return b"".join([_instruction(_LOAD, _ARCHITECTURE), *branches, _fail(errno.ENOSYS)])


def _rules(column: int, ignores_chown: bool) -> bytes:
    allow, refuse = _instruction(_RETURN, _ALLOW), _fail(errno.EPERM)
    argument = _instruction(_LOAD, _FIRST_ARGUMENT)
    families = b"".join(_when(_IF_EQUAL, family, _fail(errno.EAFNOSUPPORT)) for family in (_AF_ALG, _AF_VSOCK))
    return b"".join(
        [
            _instruction(_LOAD, _NUMBER),
            _when(_IF_GREATER, _NEWEST, _fail(errno.ENOSYS)),
            *(_when(_IF_EQUAL, number, _fail(errno.ENOSYS)) for number in _MISSING),
            *(_when(_IF_EQUAL, number, refuse) for numbers in _REFUSED.values() if (number := numbers[column])),
            *(_when(_IF_EQUAL, number, _fail(0)) for number in _CHOWNS[column] if ignores_chown),
            _when(_IF_EQUAL, _CLONE[column], argument + _when(_IF_ANY_BIT, _NEW_NAMESPACES, refuse) + allow),
            _when(_IF_EQUAL, _SOCKET[column], argument + families + allow),
            allow,
        ]
    )


def _when(test: int, value: int, then: bytes) -> bytes:
    return _instruction(test, value, skip_if_false=len(then) // 8) + then


def _fail(error: int) -> bytes:
    return _instruction(_RETURN, _FAIL_WITH | error)


def _instruction(code: int, value: int, skip_if_false: int = 0) -> bytes:
    return struct.pack("<HBBI", code, 0, skip_if_false, value)
