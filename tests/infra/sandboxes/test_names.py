"""Which mirror an image is pulled from, and which digest names it."""

import pytest

from megaflow.infra.images.names import mirrored, pinned

MIRRORS = {
    "": "hub.test",
    "docker.io/swebench/": "mine.test/swe-",
    "swebench/sweb.eval.arm64.": "arm.test/",
    "python": "mine.test/python",
    "ghcr.io": "mine.test/ghcr",
    "quay": "mine.test/quay",
}


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("debian:12", "hub.test/library/debian:12"),
        ("docker.io/debian", "hub.test/library/debian"),
        ("team/task@sha256:0", "hub.test/team/task@sha256:0"),
        ("swebench/sweb.eval.x86_64.a", "mine.test/swe-sweb.eval.x86_64.a"),
        ("index.docker.io/swebench/sweb.eval.arm64.a", "arm.test/a"),
        ("python:3.12", "mine.test/python:3.12"),
        ("docker.io/library/python:3.12", "mine.test/python:3.12"),
        ("ghcr.io/team/task", "mine.test/ghcr/team/task"),
        ("ghcr.io.test/task", "ghcr.io.test/task"),
        ("quay.io/team/task", "quay.io/team/task"),
        ("localhost/task", "localhost/task"),
        ("registry:5000/task", "registry:5000/task"),
    ],
)
def test_the_longest_start_wins_however_it_is_spelled(name, source):
    assert mirrored(name, MIRRORS) == source


def test_the_digest_is_that_of_the_images_own_repository():
    digests = ["other.test/python@sha256:1", "python@sha256:2"]
    assert pinned("docker.io/library/python:3", digests, "python:3") == "docker.io/library/python:3@sha256:2"
    assert pinned("retagged:3", digests, "retagged:3") is None
