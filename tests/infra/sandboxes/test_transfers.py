"""Registry errors in the words of Docker's containerd image store, which the engine in these tests does not use."""

from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import docker
import pytest

from megaflow.infra.images import retries, transfers
from megaflow.infra.sandboxes import ImageUnavailable


@pytest.mark.parametrize(
    ("message", "tries"),
    [
        ("You have reached your unauthenticated pull rate limit.", 9),
        ("service unavailable", 9),
        ("try later", retries.UNREACHABLE_TRIES),
        ("manifest unknown", 1),
        ("requested access to the resource is denied", 1),
    ],
)
async def test_an_error_without_its_code_is_tried_as_often_as_its_words_deserve(monkeypatch, message, tries):
    monkeypatch.setattr(retries, "FIRST_PAUSE", 0)
    request = Mock(return_value=[{"errorDetail": {"message": f"error from registry: {message}"}}])
    api = SimpleNamespace(client=lambda _: docker.APIClient("unix:///nowhere", version="1.44"))
    logins = SimpleNamespace(of=AsyncMock(return_value=[]), drop=Mock(return_value=False))

    with pytest.raises(ImageUnavailable, match=message):
        await transfers.Transfers(api, logins).run(retries.Transfer("pull", "registry", 60, tries=9), request)

    assert request.call_count == tries
    assert logins.drop.called  # The code that said "unauthorized" may be the one that was dropped.
