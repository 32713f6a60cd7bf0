"""Confines work on untrusted files to their folder."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from megaflow.infra.namespace.system_calls import CLONE_FS, call


@contextmanager
def inside(folder: int) -> Iterator[None]:
    """Meanwhile that folder is this thread's root, so no link leads out of it.

    Nothing can be imported, since it would come from there. Nor may a user's name be looked up, which loads libraries.
    """
    call("unshare", CLONE_FS)
    root, finders = os.open("/", os.O_PATH), sys.meta_path[:]
    sys.meta_path.clear()
    try:
        os.fchdir(folder)
        os.chroot(".")
        yield
    finally:
        os.fchdir(root)
        os.chroot(".")
        os.close(root)
        sys.meta_path[:] = finders
