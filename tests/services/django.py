"""SWE-bench's django__django-16255 and its image, made again from Python 3.9 and two releases of Django.

4.1.3 has the bug, and 4.1.4 has the fix and its test.
"""

import ast
import difflib
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import pytest

from tests.services import CACHE, installing, unavailable

NAME = "django__django-16255"
IMAGE = "swebench/sweb.eval.x86_64.django_1776_django-16255:latest"
FILES = CACHE / "django-4.1.3-4.1.4-python-3.9.tar"
PREFIX = "opt/miniconda3/envs/testbed"
SOURCE = "django/contrib/sitemaps/__init__.py"
TESTS, URLS = "tests/sitemaps_tests/test_http.py", "tests/sitemaps_tests/urls/http.py"

# The archive's commit stands in for the row's. The fix lies on a later branch, as it does in many published images.
BUILD = """
mkdir -p /opt/miniconda3/bin
echo 'conda() {{ PATH=/opt/miniconda3/envs/$2/bin:$PATH; }}' > /opt/miniconda3/bin/activate
echo 'export PYTHONTZPATH=/usr/share/zoneinfo' >> /opt/miniconda3/bin/activate
rm -rf /usr/share/zoneinfo; ln -s /{prefix}/share/zoneinfo /usr/share/zoneinfo
echo 'source /opt/miniconda3/bin/activate && conda activate testbed' > /root/.bashrc
echo /testbed > /{prefix}/lib/python3.9/site-packages/testbed.pth
tar -xzof /4.1.3.tar.gz -C /; mv /Django-4.1.3 /testbed; rm /4.1.?.tar.gz; cd /testbed
git config --global user.name tests; git config --global user.email tests@invalid; git config --global gc.auto 0
printf '%s\\n' __pycache__ '*.egg-info' > .gitignore
git init -qb main; git add -A; git commit -qm 4.1.3; git tag -am 4.1.3 4.1.3
git update-ref refs/replace/{commit} HEAD
git checkout -qb later; printf %s {patch} | git apply; git commit -qam later; git checkout -q main
git gc -q
"""


@installing("conda")
def django_files():
    if FILES.exists():
        return FILES
    if not shutil.which("micromamba"):
        unavailable("the Django task's image needs micromamba, for Python 3.9")
    with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        prefix, pip = Path(scratch, "python"), [sys.executable, "-m", "pip", "-q"]
        packages = prefix / "lib" / "python3.9" / "site-packages"
        download = [*pip, "download", "--no-deps", "--no-binary", "django", "--dest", scratch]
        for command in (
            ["micromamba", "create", "-y", "-q", "-p", prefix, "-c", "conda-forge", "python=3.9"],
            ["rm", "-r", packages, prefix / "include"],
            [*pip, "install", "--no-deps", "--no-compile", "--target", packages, "asgiref==3.5.2", "sqlparse==0.4.3"],
            [*download, "django==4.1.3"],
            [*download, "django==4.1.4"],
        ):
            done = subprocess.run(command, capture_output=True, text=True)
            if done.returncode:
                unavailable(f"the Django task's files could not be fetched: {done.stderr[-500:]}")
        with tarfile.open(Path(scratch, "files.tar"), "w") as tar:
            tar.add(prefix, PREFIX)
            for release in ("4.1.3", "4.1.4"):
                tar.add(Path(scratch, f"Django-{release}.tar.gz"), f"{release}.tar.gz")
        return Path(scratch, "files.tar").rename(FILES)


def _texts(release):
    wanted = {f"Django-{release}/{path}": path for path in (SOURCE, TESTS, URLS)}
    with tarfile.open(django_files()) as files, tarfile.open(fileobj=files.extractfile(f"{release}.tar.gz")) as tar:
        return {wanted[it.name]: tar.extractfile(it).read().decode() for it in tar if it.name in wanted}


def _test_names(source):
    """As unittest shows them."""
    return {
        (ast.get_docstring(test) or "").partition("\n")[0] or f"{test.name} (sitemaps_tests.test_http.{case.name})"
        for case in ast.parse(source).body
        if isinstance(case, ast.ClassDef)
        for test in case.body
        if isinstance(test, ast.FunctionDef) and test.name.startswith("test")
    }


def made_row():
    old, new = _texts("4.1.3"), _texts("4.1.4")

    def diff(path):
        lines = difflib.unified_diff(old[path].splitlines(True), new[path].splitlines(True), f"a/{path}", f"b/{path}")
        return f"diff --git a/{path} b/{path}\n{''.join(lines)}"

    return {
        "instance_id": NAME,
        "repo": "django/django",
        "version": "4.2",
        "base_commit": "444b6da7cc229a58a2c476a52e45233001dc7073",
        "problem_statement": "A sitemap with no items and a callable lastmod raises ValueError.",
        "patch": diff(SOURCE),
        "test_patch": diff(TESTS) + diff(URLS),
        "FAIL_TO_PASS": sorted(_test_names(new[TESTS]) - _test_names(old[TESTS])),
        "PASS_TO_PASS": sorted(_test_names(new[TESTS]) & _test_names(old[TESTS])),
    }


@pytest.fixture(scope="module")
def django_row(docker_engine):
    """The task's row, once the engine has an image of the name that it gives."""
    if not docker_engine.is_own:
        pytest.skip("NOT TESTED: a borrowed engine may have the published image, whose name this would take")
    row = made_row()
    script = BUILD.format(prefix=PREFIX, commit=row["base_commit"], patch=shlex.quote(row["patch"]))
    client = docker_engine.client
    container = client.containers.create(docker_engine.image, ["bash", "-ec", script], network_mode="none")
    try:
        with django_files().open("rb") as files:
            container.put_archive("/", files)
        container.start()
        assert container.wait()["StatusCode"] == 0, container.logs()
        container.commit(*IMAGE.split(":"))
    finally:
        container.remove(force=True)
    yield row
    client.images.remove(IMAGE, force=True)
