"""The system calls that Python 3.11 has no function for."""

import ctypes
import os

CLONE_FS, CLONE_PARENT, CLONE_NEWNS, CLONE_NEWUSER = 0x200, 0x8000, 0x20000, 0x10000000
PR_SET_PDEATHSIG, PR_SET_DUMPABLE = 1, 4
CLONE = {"x86_64": 56, "aarch64": 220}
"""The number of `clone`, by `uname -m`."""

_libc = ctypes.PyDLL(None, use_errno=True)


def call(name: str, *arguments: int | bytes | None) -> int:
    result = int(getattr(_libc, name)(*(ctypes.c_ulong(it) if isinstance(it, int) else it for it in arguments)))
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{name}: {os.strerror(number)}")
    return result
