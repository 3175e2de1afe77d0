import openai
import pytest

from tests.http.scripted import scripted_api


@pytest.fixture
async def api():
    async with scripted_api() as api:
        yield api


@pytest.fixture
async def sdk(api):
    async with openai.AsyncOpenAI(base_url=f"{api.url}/v1", api_key="unused", max_retries=0) as client:
        yield client
