"""The makers' SDKs, pointed at a real gateway server."""

import anthropic
import openai
import pytest

from tests.infra.apis.rig import TOKEN, gateway  # noqa: F401


@pytest.fixture
async def gpt(gateway):  # noqa: F811
    async with openai.AsyncOpenAI(base_url=f"{gateway.url}/v1", api_key=TOKEN, max_retries=0) as client:
        yield client


@pytest.fixture
async def claude(gateway):  # noqa: F811
    async with anthropic.AsyncAnthropic(base_url=gateway.url, api_key=TOKEN, max_retries=0) as client:
        yield client
