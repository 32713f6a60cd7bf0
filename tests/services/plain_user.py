"""Lets root run a command as a plain user, who exists only in that command's own mount namespace."""

import os
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.services import CACHE

UID = 61234

# Root's home may hold Python and the cache, so it gives way to a folder that shows only those.
AS_USER = """
set -e; home=$1 id=$2 ranges=$3 shown=$4; shift 4
{ cat /etc/passwd; echo "tester:x:$id:$id::$home:/bin/bash"; } >$home/passwd
printf %s "$ranges" >$home/ranges
mount --bind $home/passwd /etc/passwd; mount --bind $home/ranges /etc/subuid; mount --bind $home/ranges /etc/subgid
mkdir -p $home/root
for folder in $shown; do mkdir -p $home$folder; mount --bind $folder $home$folder; done
mount --rbind $home/root /root
cd "$PWD"; exec setpriv --reuid $id --regid $id --clear-groups env HOME=$home XDG_RUNTIME_DIR=$home "$@"
"""


@contextmanager
def plain_user(has_range=True):
    """Gives its home, and the words to put before a command."""
    needed = [sys.base_prefix, sys.prefix, Path(__file__).parents[2], CACHE]
    shown = " ".join(str(path) for path in needed if Path(path).is_relative_to("/root"))
    ranges = "tester:300000:65536\n" if has_range else ""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as home:
        os.chown(home, UID, UID)
        Path(home).chmod(0o755)
        yield Path(home), ["unshare", "--mount", "bash", "-c", AS_USER, "-", home, str(UID), ranges, shown]
