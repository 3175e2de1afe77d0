import openai
import pytest

from tests.chat import families
from tests.http.agents import ROUTES, Agent, engine_for_families
from tests.http.scripted import scripted_api


@pytest.fixture
async def api():
    async with scripted_api() as api:
        yield api


@pytest.fixture
async def sdk(api):
    async with openai.AsyncOpenAI(base_url=f"{api.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture
async def qwen():
    """A server whose model reasons and calls tools."""
    async with scripted_api(engine_for_families(), families.renderer("qwen")) as api:
        yield api


@pytest.fixture(params=ROUTES)
def route(request):
    return request.param


@pytest.fixture
def agent(qwen, route):
    return Agent(qwen, route)
