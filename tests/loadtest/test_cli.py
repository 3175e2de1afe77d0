import asyncio
import json
import sys

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from strata.errors import StrataError
from strata.loadtest import Server, Workload, measure
from tests.http.scripted import END, VOCAB, scripted_api

TOKEN = 'data: {"choices":[{"text":"a","finish_reason":null}]}\r\n\r\n'
USAGE = 'data: {"choices":[{"text":"","finish_reason":"length"}],"usage":{"prompt_tokens":4,"completion_tokens":2}}\n\n'
DONE = "data: [DONE]\n\n"


async def loadtest(*args):
    pipes = {"stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.PIPE}
    process = await asyncio.create_subprocess_exec(sys.executable, "-m", "strata.loadtest", *map(str, args), **pipes)
    out, err = await process.communicate()
    return process.returncode, out.decode(), err.decode()


async def test_a_sweep(tmp_path):
    async with scripted_api() as api:
        api.engine.writes(*[[97, END, 0xE6]] * 4)
        args = ["--concurrency", 1, 3, "--prompt-tokens", 20, "--max-tokens", 12, "--json", tmp_path / "out.json"]
        status, out, err = await loadtest(api.url, *args)
    assert (status, err, len(out.splitlines())) == (0, "", 4)
    levels = json.loads((tmp_path / "out.json").read_text())["levels"]
    assert [(level["requests"], level["prompt_tokens"], level["output_tokens"]) for level in levels] == [
        (2, 40, 24),
        (6, 120, 72),
    ]
    assert [generation.request.max_tokens for generation in api.engine.generations] == [8, 12, 12] + [8] * 3 + [12] * 6


async def test_no_two_prompts_begin_alike_even_with_one_seed():
    async with scripted_api() as api:
        for _ in range(2):
            await measure(Server(api.url + "/v1/"), Workload(max_tokens=1), concurrency=4, requests=20)
    prompts = [generation.request.prompt for generation in api.engine.generations]
    assert len({tuple(prompt[:8]) for prompt in prompts}) == len(prompts) == 48
    assert max(map(max, prompts)) == VOCAB - 1


async def test_failed_requests_fail_the_run():
    async with scripted_api() as api:
        status, _, err = await loadtest(api.url, "--concurrency", 1, "--vocab", 10**6)
        assert status == 1 and err.startswith("strata-loadtest: 2 failed: HTTP 400")
        api.loading.service = None
        with pytest.raises(StrataError, match="503"):
            await measure(Server(api.url), Workload(), 1, 1)


@pytest.mark.parametrize(
    ("stream", "error"),
    [
        (": ping\n\n" + TOKEN + TOKEN + USAGE + DONE, None),
        (TOKEN + USAGE, "[DONE]"),
        (TOKEN + DONE, "usage"),
        (TOKEN + 'data: {"error":{"message":"gone"}}\n\n', "gone"),
        ("data: {\n\n", "truncated"),
    ],
)
async def test_another_servers_streams(stream, error):
    async def completions(request):
        assert (request.headers["Authorization"], (await request.json())["model"]) == ("Bearer key", "m")
        return web.Response(text=stream)

    app = web.Application()
    app.router.add_post("/v1/completions", completions)
    async with TestServer(app) as other:
        level = await measure(Server(str(other.make_url("")), "m", "key", 10), Workload(), 1, 1, warm_up=False)
    if error:
        assert error in level.errors[0] and level.output_tokens == 0
    else:
        assert (level.errors, level.output_tokens, level.inter_token_ms.p50) == ([], 2, 0)


@pytest.mark.parametrize("args", [["localhost"], ["http://127.0.0.1", "--concurrency", 0]])
async def test_a_bad_argument_is_one_line(args):
    status, _, err = await loadtest(*args)
    assert (status, len(err.splitlines())) == (2, 1)
