import pytest

from megaflow.domain.scheduling.needs import sandbox_request, unmet_need
from megaflow.domain.scheduling.placement import suits
from megaflow.schemas import events as e
from megaflow.schemas.sandbox_kinds import DOCKER, IMAGES, LOCAL, Kind
from tests.builders import request, task

HOSTS = [
    e.Heartbeat(kind="docker"),  # These two list no capabilities, as in stored heartbeats.
    e.Heartbeat(kind="local"),
    e.Heartbeat(kind="microvm", capabilities=["images"]),
]
IMAGED = {"environment": {"image": "some:image"}}


@pytest.mark.parametrize(
    ("fields", "named", "kinds"),
    [
        ({}, None, ["docker", "local", "microvm"]),
        ({}, "local", ["local"]),
        (IMAGED, None, ["docker", "microvm"]),
        (IMAGED, "microvm", ["microvm"]),
        (IMAGED, "local", ["docker", "microvm"]),
        ({"pushes_image": True}, None, ["docker"]),
        ({"pushes_image": True}, "microvm", []),
    ],
)
def test_a_sandbox_goes_to_the_kinds_that_meet_its_needs(fields, named, kinds):
    asked = request(task=task(**fields), sandbox=named)
    wanted = sandbox_request(asked, asked.task.environment)

    assert [host.kind for host in HOSTS if suits(host, wanted)] == kinds


def test_an_unmet_need_is_named_even_if_it_is_the_graders():
    microvm = Kind("microvm", frozenset({IMAGES}))
    graded_apart = task(verifier=IMAGED)

    assert "the local sandbox cannot run its image (some:image)" in unmet_need(graded_apart, [LOCAL])
    assert "the microvm sandbox cannot be pushed" in unmet_need(task(pushes_image=True), [microvm])
    assert [unmet_need(graded_apart, kinds) for kinds in ([], [DOCKER], [LOCAL, microvm])] == [None] * 3
