"""The sandboxes' own tests once more, as a user who is not root."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.services import CACHE, unavailable
from tests.services.docker import root_files
from tests.services.plain_user import plain_user

ALWAYS = ["test_contract.py", "test_checkpoints.py", "test_images.py::test_apt_installs_a_package_that_makes_a_user"]
WITH_USERS = [
    "test_users.py::test_an_agent_cannot_reach_a_verifier_that_is_root",
    "test_sidecars.py::test_sidecars_start_in_order_and_answer_to_their_names",
    "test_verifier.py",
]


@pytest.mark.images
@pytest.mark.timeout(900)
@pytest.mark.skipif(os.geteuid() != 0, reason="all tests are running without root")
@pytest.mark.parametrize("has_range", [True, False], ids=["with a range of ids", "with one id"])
def test_local_sandboxes_on_images_keep_the_contract(request, has_range):
    if not shutil.which("newuidmap"):
        unavailable("uidmap is not installed")
    root_files()
    tests = [f"{Path(__file__).parent}/{name}" for name in ALWAYS + WITH_USERS * has_range]
    variables = {name: os.environ[name] for name in ("PATH", "DOCKER_HOST")}
    variables |= {"XDG_CACHE_HOME": str(CACHE.parent), "CI": "true"}
    with plain_user(has_range) as (home, as_user):
        options = ["-q", "--tb=short", "-p", "no:cacheprovider", "--basetemp", home / "tests", "-m", "images"]
        command = [*as_user, sys.executable, "-B", "-m", "pytest", *options, *tests]
        done = subprocess.run(command, env=variables, capture_output=True, text=True, cwd=request.config.rootpath)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr
