"""A link to a server under test."""

import aiohttp
import pytest

from megaflow.infra.engines.http_client import HttpClient


@pytest.fixture
async def link_to():
    async with aiohttp.ClientSession() as session:
        yield lambda server, key=None, url=None: HttpClient(session, url or server.url, key or server.key or "")
