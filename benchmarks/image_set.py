"""Thirty images, made as SWE-bench's are, from ten releases each of Django, SymPy and Sphinx.

The base has Debian, git and conda. Each five releases have an environment layer, with Python and their dependencies. An
instance layer has a clone that is reset to its release, stripped of later history, repacked and installed.
"""

import shutil
import subprocess
import sys
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tests.services.docker import DockerEngine

PREFIX = "opt/miniconda3"
PYTHON = f"/{PREFIX}/envs/testbed/bin/python"


class Family(NamedTuple):
    project: str
    python: str
    releases: str
    packages: str


_DJANGO = "asgiref sqlparse jinja2 numpy pillow pyyaml docutils pytz"
FAMILIES = [
    Family("django", "3.9", "4.1.1 4.1.3 4.1.5 4.1.7 4.1.9", _DJANGO),
    Family("django", "3.11", "4.2.1 4.2.3 4.2.5 4.2.7 4.2.9", _DJANGO),
    Family("sympy", "3.9", "1.6.2 1.7 1.7.1 1.8 1.9", "mpmath flake8"),
    Family("sympy", "3.9", "1.10 1.10.1 1.11 1.11.1 1.12", "mpmath flake8 flake8-comprehensions"),
    Family("sphinx", "3.9", "4.1.2 4.2.0 4.3.2 4.4.0 4.5.0", "sphinx==4.5.0 pytest html5lib"),
    Family("sphinx", "3.9", "7.1.0 7.1.2 7.2.2 7.2.4 7.2.6", "sphinx==7.2.6 pytest html5lib flit_core"),
]

_ENVIRONMENT = f"""
{PYTHON} -m pip install -q --no-index --find-links /downloads/wheels {{packages}}
{PYTHON} -m pip uninstall -qy {{project}}
"""
_INSTANCE = f"""
git config --global safe.directory '*'
git clone -q file:///downloads/history /testbed; cd /testbed
git reset -q --hard {{release}}; git remote remove origin
git tag --no-merged | xargs -r git tag -d; git reflog expire --expire=now --all; git gc -q --prune=now --aggressive
{PYTHON} -m pip install -q --no-index --no-deps --no-build-isolation -e .
"""


def names() -> list[tuple[Family, str]]:
    return [(it, f"{it.project}:{release}") for it in FAMILIES for release in it.releases.split()]


def build(engine: DockerEngine, scratch: Path) -> Iterator[tuple[str, Any]]:
    """Yield each image with its name."""
    base = _commit(engine, engine.image, "true", scratch, _conda(scratch, PREFIX, "python=3.11", "conda"))
    for family in FAMILIES:
        downloads = scratch / family.project
        if not downloads.exists():
            _history(family.project, downloads)
        python = _conda(scratch, f"{PREFIX}/envs/testbed", f"python={family.python}", "pip", "setuptools<70", "wheel")
        wheels = ["download", "-q", "--only-binary", ":all:", "--dest", downloads / "wheels"]
        _run(scratch / "prefix/bin/python", "-m", "pip", *wheels, *family.packages.split())
        environment = _commit(engine, base.id, _ENVIRONMENT.format(**family._asdict()), downloads, python)
        for release in family.releases.split():
            yield (
                f"{family.project}:{release}",
                _commit(engine, environment.id, _INSTANCE.format(release=release), downloads),
            )


def _history(project: str, folder: Path) -> None:
    """A repository with one commit for each release."""
    git = ["git", "--git-dir", folder / "history", "-c", "user.name=benchmark", "-c", "user.email=benchmark@invalid"]
    _run("git", "init", "-q", "--bare", folder / "history")
    _run(*git, "config", "gc.auto", "0")
    for release in (release for it in FAMILIES if it.project == project for release in it.releases.split()):
        download = ["download", "-q", "--no-deps", "--no-binary", project, "--dest", folder / "release"]
        _run(sys.executable, "-m", "pip", *download, f"{project}=={release}")
        _run("tar", "-xzf", *(folder / "release").glob("*.tar.gz"), "--strip-components=1", "-C", folder / "release")
        _run(*git, "--work-tree", folder / "release", "add", "-A", "--", ":/", ":(top,exclude,glob)*.tar.gz")
        _run(*git, "--work-tree", folder / "release", "commit", "-qm", release)
        _run(*git, "tag", release)
        shutil.rmtree(folder / "release")
    _run(*git, "gc", "-q")


def _conda(scratch: Path, target: str, *packages: str) -> Path:
    shutil.rmtree(scratch / "prefix", ignore_errors=True)
    _run("micromamba", "create", "-y", "-q", "-p", scratch / "prefix", "-c", "conda-forge", *packages)
    with tarfile.open(scratch / "prefix.tar", "w") as tar:
        tar.add(scratch / "prefix", target)
    return scratch / "prefix.tar"


def _commit(engine: DockerEngine, image: str, script: str, downloads: Path, tar: Path | None = None) -> Any:
    options = {"volumes": [f"{downloads}:/downloads:ro"], "network_mode": "none", "mem_limit": "2g"}
    container = engine.client.containers.create(image, ["bash", "-ec", script], **options)
    try:
        if tar:
            with tar.open("rb") as files:
                container.put_archive("/", files)
        container.start()
        assert container.wait()["StatusCode"] == 0, container.logs()
        return container.commit()
    finally:
        container.remove(force=True)


def _run(*command: object) -> None:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert not done.returncode, done.stderr[-2000:]
